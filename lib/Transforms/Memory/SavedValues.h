// Chooses what a forward pass keeps for a backward pass that runs apart.

#ifndef AMPC_LIB_TRANSFORMS_MEMORY_SAVEDVALUES_H
#define AMPC_LIB_TRANSFORMS_MEMORY_SAVEDVALUES_H

#include "ampc/Dialect/IR/Ops.h"

namespace ampc {

/// `joint` holds both passes, and the first `outputs` of its results are those
/// of the forward one. From the values returned, the backward pass can compute
/// all else that it needs, given the inputs and state that do not change.
llvm::SmallVector<mlir::Value> chooseSavedValues(mlir::func::FuncOp joint,
                                                 unsigned outputs,
                                                 bool savesWeightCopies);

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_MEMORY_SAVEDVALUES_H
