// From the NVVM dialect to PTX.

#ifndef AMPC_CODEGEN_CUDA_PTX_H
#define AMPC_CODEGEN_CUDA_PTX_H

#include "Common/MachineCode.h"
#include "ampc/ABI/Program.h"

namespace ampc::codegen {

mlir::FailureOr<std::string> compileToPTX(mlir::ModuleOp code, Target target);

/// Takes modules that each end in their one function.
mlir::FailureOr<std::vector<MachineCode>>
compileForCUDA(llvm::ArrayRef<mlir::ModuleOp> modules, Target target);
runtime::CudaKernel toCudaKernel(const MachineCode &code);

} // namespace ampc::codegen

#endif // AMPC_CODEGEN_CUDA_PTX_H
