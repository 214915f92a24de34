// From amp.kernel ops to machine code.

#ifndef AMPC_CODEGEN_CODEGEN_H
#define AMPC_CODEGEN_CODEGEN_H

#include "ampc/ABI/Program.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/PassManager.h"

namespace ampc {

/// Adds the dialects and translations that kernel lowering needs.
void registerCodegenDialects(mlir::DialectRegistry &registry);
void registerCodegenPasses();

/// Adds the passes that lower every amp.kernel for the target.
/// The lowered code goes into a nested module; all other ops stay as they are.
void addKernelLowering(mlir::OpPassManager &passes, Target target);

/// Fills the program's list of kernels for `program.target`, in the order of
/// `listEntries`. It lowers and compiles those of the planned module that are
/// cached neither in this process nor on disk.
mlir::LogicalResult emitKernels(mlir::ModuleOp module,
                                runtime::Program &program);

/// The PTX of all the kernels in a module that is lowered for CUDA.
mlir::FailureOr<std::string> printPTX(mlir::ModuleOp module);

} // namespace ampc

#endif // AMPC_CODEGEN_CODEGEN_H
