#include "ModuleUtils.h"
#include "ampc/Transforms/Passes.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_ASSIGNRANK
#include "ampc/Transforms/Passes.h.inc"

namespace {
struct AssignRankPass : impl::AssignRankBase<AssignRankPass> {
  using Base::Base;

  void runOnOperation() override {
    if (func::FuncOp forward = findForward(getOperation()); forward && !alone) {
      emitError(forward.getLoc(),
                "the option ranks needs a whole step, @train");
      return signalPassFailure();
    }
    // The seed is the same on all ranks, which must update their weights alike.
    SetVector<Operation *> rules = findUpdateRules(getOperation());
    getOperation().walk([&](Operation *op) {
      if (!rules.contains(op->getParentOp()))
        changeStream(op, uint64_t(rank) << 32);
      if (auto sum = dyn_cast<SumRanksOp>(op); sum && alone) {
        sum.replaceAllUsesWith(sum.getSource());
        sum.erase();
      }
    });
  }
};
} // namespace
} // namespace ampc
