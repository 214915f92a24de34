// What a region's forward pass saves for its backward pass.

#ifndef AMPC_LIB_TRANSFORMS_MEMORY_SAVEDVALUES_H
#define AMPC_LIB_TRANSFORMS_MEMORY_SAVEDVALUES_H

#include "ampc/ABI/Target.h"
#include "ampc/Dialect/IR/Ops.h"

namespace ampc {

struct SavingOptions {
  Target target;
  /// The part of the usual bytes that may be saved.
  double share;
  /// See `names::kLiveLimit`.
  std::optional<int64_t> liveLimit;
};

/// `joint` holds both passes. It returns the forward pass's `outputs`, and then
/// the gradients. The backward pass recomputes all else that it needs.
llvm::SmallVector<mlir::Value> chooseSavedValues(mlir::func::FuncOp joint,
                                                 unsigned outputs,
                                                 const SavingOptions &options);

/// The ops of such a function that its forward pass runs.
llvm::DenseSet<mlir::Operation *> findForwardOps(mlir::Block &body,
                                                 unsigned outputs);

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_MEMORY_SAVEDVALUES_H
