#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Passes.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_PAIRLOOPS
#include "ampc/Transforms/Passes.h.inc"

/// Loops with like weights take equally long, so no thread idles. Looking no
/// further than a layer's two directions also keeps a recomputed block in its
/// place.
static bool areMirrored(LoopOp first, LoopOp second) {
  return first.getReverse() != second.getReverse() &&
         first.getCount() == second.getCount() &&
         first.getInvariants().getTypes() == second.getInvariants().getTypes();
}

/// Moves `first` down to `second`, and all that must follow it behind both.
/// Fails, and changes nothing, if `second` must follow it too.
static LogicalResult pair(LoopOp first, LoopOp second) {
  SetVector<Operation *> followers;
  followers.insert(first);
  auto follows = [&](Operation *op) {
    return llvm::any_of(op->getOperands(), [&](Value operand) {
      return followers.contains(operand.getDefiningOp());
    });
  };
  // Sums over the ranks and the status keep their order.
  bool movesEffect = false;
  for (Operation *op = first->getNextNode(); op != second;
       op = op->getNextNode()) {
    bool hasEffect =
        isa<Command>(op) && !isa<LoopOp>(op) && !isMemoryEffectFree(op);
    if (follows(op) || (hasEffect && movesEffect)) {
      followers.insert(op);
      movesEffect |= hasEffect;
    }
  }
  if (follows(second))
    return failure();
  for (Operation *op : llvm::reverse(followers))
    op->moveAfter(second);
  first->moveBefore(second);
  first->setAttr(names::kBatchSize, Builder(first).getI64IntegerAttr(2));
  return success();
}

namespace {
struct PairLoopsPass : impl::PairLoopsBase<PairLoopsPass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      for (Block &body : function) {
        auto loops = llvm::to_vector(body.getOps<LoopOp>());
        for (size_t i = 0; i + 1 < loops.size(); ++i)
          if (areMirrored(loops[i], loops[i + 1]) &&
              succeeded(pair(loops[i], loops[i + 1])))
            ++i;
      }
    }
  }
};
} // namespace
} // namespace ampc
