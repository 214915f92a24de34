#include "ampc/Codegen/Codegen.h"

#include "CUDA/PTX.h"
#include "Common/Lowered.h"
#include "ampc/Codegen/Passes.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"

using namespace mlir;

namespace ampc {

#define GEN_PASS_REGISTRATION
#include "ampc/Codegen/Passes.h.inc"

void registerCodegenDialects(DialectRegistry &registry) {
  registry
      .insert<cf::ControlFlowDialect, gpu::GPUDialect, memref::MemRefDialect,
              scf::SCFDialect, vector::VectorDialect>();
  registerBuiltinDialectTranslation(registry);
  registerLLVMDialectTranslation(registry);
  registerNVVMDialectTranslation(registry);
}

void registerCodegenPasses() { registerKernelLoweringPasses(); }

void addKernelLowering(OpPassManager &passes, Target target) {
  bool isCPU = !target.isGPU();
  passes.addPass(isCPU ? createLowerToVector() : createLowerToGPU({target}));
  passes.addPass(createLowerMath());
  passes.addPass(isCPU ? createLowerToLLVM() : createLowerToNVVM());
}

FailureOr<std::string> printPTX(ModuleOp module) {
  Target target = codegen::targetOf(module);
  if (!target.isGPU())
    return emitError(module.getLoc(),
                     "expected the output of amp-opt --amp-pipeline with "
                     "target=sm_80 or target=sm_90");
  auto code = codegen::findCode<ModuleOp>(module, "--amp-pipeline");
  if (!code)
    return failure();
  return codegen::compileToPTX(code, target);
}

} // namespace ampc
