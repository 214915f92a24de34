// The launches and loops that run at once, and the code that they need.

#ifndef AMPC_ANALYSIS_LAUNCHBATCHES_H
#define AMPC_ANALYSIS_LAUNCHBATCHES_H

#include "ampc/Dialect/IR/Ops.h"
#include "mlir/IR/BuiltinOps.h"

namespace ampc {

/// The launches of the batch that starts at `op`, or none.
llvm::SmallVector<LaunchOp> batchAt(mlir::Operation *op);

/// The loop that runs beside `op` and follows it, or null.
LoopOp loopBeside(mlir::Operation *op);

/// The distinct kernels of a batch, in order of name.
mlir::ArrayAttr kernelsOf(llvm::ArrayRef<LaunchOp> batch);

/// What needs a function of machine code: the symbol of each kernel but those
/// launched only in batches, and then each distinct `kernelsOf` a batch.
llvm::SmallVector<mlir::Attribute> listEntries(mlir::ModuleOp module);

} // namespace ampc

#endif // AMPC_ANALYSIS_LAUNCHBATCHES_H
