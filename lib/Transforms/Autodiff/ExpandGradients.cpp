#include "Backpropagate.h"
#include "ModuleUtils.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/IR/Origin.h"
#include "ampc/Transforms/Passes.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_EXPANDGRADIENTS
#include "ampc/Transforms/Passes.h.inc"

/// The ops before `gradient` that depend on its inputs, in order. Adds their
/// results to `active`.
static SmallVector<Operation *> findDependents(GradientOp gradient,
                                               DenseSet<Value> &active) {
  SmallVector<Operation *> dependents;
  for (Operation &op : llvm::make_range(gradient->getBlock()->begin(),
                                        gradient->getIterator())) {
    if (isa<DetachOp>(op) || llvm::none_of(op.getOperands(), [&](Value value) {
          return active.contains(value);
        }))
      continue;
    dependents.push_back(&op);
    active.insert_range(llvm::make_filter_range(op.getResults(), isFloat));
  }
  return dependents;
}

/// Prepares the ops that the rule of `source` has built, from `first` up to
/// `end`, to be part of the forward pass.
static LogicalResult adopt(Operation *source, Operation *first,
                           Operation *end) {
  for (Operation *op = first; op != end; op = op->getNextNode()) {
    if (!isLegalIn(Phase::Input, op) && !isa<Differentiable>(op) &&
        !isa<SortPlacesOp>(op) && llvm::any_of(op->getOperands(), isFloat))
      return emitError(source->getLoc(), "ampc has no second derivative of ")
             << plainNameOf(source);
    if (isa<GatherOp, ScatterAddOp, ScatterReduceOp>(op))
      op->setAttr(names::kClamps, UnitAttr::get(op->getContext()));
    if (!isa<MatrixOp>(op))
      continue;
    op->setAttr(names::kUnscaled, UnitAttr::get(op->getContext()));
    if (Attribute pinned = source->getAttr("pinned"))
      op->setAttr("pinned", pinned);
  }
  return success();
}

static LogicalResult expand(GradientOp gradient) {
  DenseSet<Value> active(llvm::from_range, gradient.getInputs());
  auto isActive = [&](Value value) { return active.contains(value); };
  TensorBuilder b(gradient);
  Adjoints adjoints(b);
  for (auto [output, given] :
       llvm::zip(gradient.getOutputs(), gradient.getOutputGradients()))
    adjoints.add(output, given);
  SmallVector<Operation *> dependents = findDependents(gradient, active);
  for (Operation *op : llvm::reverse(dependents)) {
    if (!hasGradient(op, adjoints, isActive))
      continue;
    Operation *last = gradient->getPrevNode();
    if (failed(backpropagate(op, adjoints)) ||
        failed(adopt(op, last->getNextNode(), gradient)))
      return failure();
  }
  b.setLoc(gradient.getLoc());
  for (auto [input, result] :
       llvm::zip(gradient.getInputs(), gradient.getResults())) {
    Tensor total = adjoints.total(input);
    result.replaceAllUsesWith(total ? total : b.constant(typeOf(input), 0));
  }
  gradient.erase();
  return success();
}

namespace {
struct ExpandGradientsPass : impl::ExpandGradientsBase<ExpandGradientsPass> {
  void runOnOperation() override {
    // Expanding one op may bring in more, from a backward function.
    for (auto function : getOperation().getOps<func::FuncOp>())
      for (Block &body : function)
        while (auto gradient = findOp<GradientOp>(body))
          if (failed(expand(gradient)))
            return signalPassFailure();
  }
};
} // namespace
} // namespace ampc
