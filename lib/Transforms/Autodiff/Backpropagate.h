// The reverse sweep that a step's backward pass and `amp.gradient` share.

#ifndef AMPC_LIB_TRANSFORMS_AUTODIFF_BACKPROPAGATE_H
#define AMPC_LIB_TRANSFORMS_AUTODIFF_BACKPROPAGATE_H

#include "ampc/Dialect/Rules/Adjoints.h"

namespace ampc {

/// Whether a gradient has reached a result that can pass it on.
template <typename IsActive>
bool hasGradient(mlir::Operation *op, const Adjoints &adjoints,
                 IsActive isActive) {
  return llvm::any_of(op->getResults(), [&](mlir::Value result) {
    return isActive(result) && adjoints.contains(result);
  });
}

/// Hands the gradients of an op's results on to its operands.
inline mlir::LogicalResult backpropagate(mlir::Operation *op,
                                         Adjoints &adjoints) {
  auto rule = llvm::dyn_cast<Differentiable>(op);
  if (!rule)
    return emitError(op->getLoc()) << op->getName() << " has no gradient rule";
  // Backward ops answer to the source line of their forward op.
  adjoints.builder.setLoc(op->getLoc());
  rule.backpropagate(adjoints, adjoints.total(op->getResult(0)));
  return mlir::success();
}

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_AUTODIFF_BACKPROPAGATE_H
