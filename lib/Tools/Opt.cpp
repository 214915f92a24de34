#include "SourceText.h"
#include "ampc/JIT/Pipeline.h"
#include "ampc/Tools/Tools.h"
#include "ampc/Transforms/Input/SymbolicText.h"
#include "mlir/Support/FileUtilities.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/ToolOutputFile.h"

using namespace mlir;

namespace {
/// Ends a pipeline. Without --amp-specialize, the verifier and the passes have
/// seen only the empty module that carries the symbolic text.
struct VerifySymbolicText
    : PassWrapper<VerifySymbolicText, OperationPass<ModuleOp>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(VerifySymbolicText)

  explicit VerifySymbolicText(bool followsPasses)
      : followsPasses(followsPasses) {}

  void getDependentDialects(DialectRegistry &registry) const override {
    ampc::registerDialects(registry);
  }

  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (!module->hasAttr(ampc::kSymbolicText))
      return;
    if (followsPasses)
      emitError(module.getLoc(), "the module has symbolic sizes, so its first "
                                 "pass must be --amp-specialize");
    if (followsPasses || !ampc::parseSymbolicText(module, ""))
      signalPassFailure();
  }

  bool followsPasses;
};
} // namespace

/// As mlir-opt, but the input may name symbolic sizes.
static LogicalResult processFile(StringRef inputName, StringRef outputName,
                                 DialectRegistry &registry,
                                 const MlirOptMainConfig &config) {
  std::string problem;
  auto input = openInputFile(inputName, &problem);
  auto output = input ? openOutputFile(outputName, &problem) : nullptr;
  if (!output) {
    llvm::errs() << problem << '\n';
    return failure();
  }
  input = ampc::prepareSource(*input);
  if (!input)
    return failure();
  MlirOptMainConfig checked = config;
  if (input->getBuffer().contains(ampc::kSymbolicText))
    checked.setPassPipelineSetupFn([&](PassManager &passes) {
      if (failed(config.setupPassPipeline(passes)))
        return failure();
      passes.addPass(std::make_unique<VerifySymbolicText>(!passes.empty()));
      return success();
    });
  if (failed(MlirOptMain(output->os(), std::move(input), registry, checked)))
    return failure();
  output->keep();
  return success();
}

int ampc_opt_main(int argc, char **argv) {
  DialectRegistry registry;
  ampc::registerDialects(registry);
  ampc::registerPasses();
  auto [input, output] = registerAndParseCLIOptions(
      argc, argv, "Runs ampc's passes on a training step\n", registry);
  MlirOptMainConfig config = MlirOptMainConfig::createFromCLOptions();
  if (config.shouldShowDialects() || config.shouldListPasses())
    return asMainReturnCode(MlirOptMain(argc, argv, input, output, registry));
  llvm::InitLLVM process(argc, argv);
  return asMainReturnCode(processFile(input, output, registry, config));
}
