#include "SourceText.h"
#include "ampc/Codegen/Codegen.h"
#include "ampc/JIT/Pipeline.h"
#include "ampc/Tools/Tools.h"
#include "ampc/Transforms/Input/SymbolicText.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Tools/mlir-translate/MlirTranslateMain.h"
#include "mlir/Tools/mlir-translate/Translation.h"
#include "llvm/Support/SourceMgr.h"

using namespace mlir;

static LogicalResult printPTX(const std::shared_ptr<llvm::SourceMgr> &sources,
                              raw_ostream &output, MLIRContext *context) {
  auto source =
      ampc::prepareSource(*sources->getMemoryBuffer(sources->getMainFileID()));
  if (!source)
    return failure();
  DialectRegistry registry;
  ampc::registerDialects(registry);
  context->appendDialectRegistry(registry);
  auto module = parseSourceString<ModuleOp>(source->getBuffer(), context,
                                            source->getBufferIdentifier());
  if (!module)
    return failure();
  if ((*module)->hasAttr(ampc::kSymbolicText))
    return emitError(module->getLoc(), "the module has symbolic sizes, so run "
                                       "amp-opt --amp-pipeline on it first");
  FailureOr<std::string> ptx = ampc::printPTX(*module);
  output << ptx.value_or("");
  return ptx;
}

int ampc_translate_main(int argc, char **argv) {
  TranslateRegistration toPTX("to-ptx", "Print the CUDA kernels as PTX",
                              printPTX);
  return failed(
      mlirTranslateMain(argc, argv, "Prints the machine code of a step\n"));
}
