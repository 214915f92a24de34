#include "ampc/JIT/Pipeline.h"
#include "ampc/Tools/Tools.h"
#include "ampc/Transforms/Input/Limits.h"
#include "ampc/Transforms/Input/SymbolicText.h"
#include "mlir/Bytecode/BytecodeReader.h"
#include "mlir/Support/FileUtilities.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/ToolOutputFile.h"

using namespace mlir;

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
  bool isBytecode = mlir::isBytecode(*input);
  if (MLIRContext scratch(MLIRContext::Threading::DISABLED);
      !isBytecode &&
      failed(ampc::checkTextLimits(input->getBuffer(),
                                   StringAttr::get(&scratch, inputName))))
    return failure();
  if (auto wrapped = ampc::wrapSymbolicText(input->getBuffer());
      wrapped && !isBytecode)
    input = llvm::MemoryBuffer::getMemBufferCopy(*wrapped,
                                                 input->getBufferIdentifier());
  if (failed(MlirOptMain(output->os(), std::move(input), registry, config)))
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
