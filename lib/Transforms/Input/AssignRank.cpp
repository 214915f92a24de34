#include "ModuleUtils.h"
#include "ampc/Transforms/Passes.h"
#include "llvm/ADT/TypeSwitch.h"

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
    // The seed is the same on all ranks, which must round their weights alike.
    getOperation().walk([&](Operation *op) {
      TypeSwitch<Operation *>(op)
          .Case<RandomOp, DropoutOp, AttentionOp>([&](auto random) {
            if (rank > 0)
              random.setStream(random.getStream() ^ uint64_t(rank) << 32);
          })
          .Case([&](SumRanksOp sum) {
            if (!alone)
              return;
            sum.replaceAllUsesWith(sum.getSource());
            sum.erase();
          });
    });
  }
};
} // namespace
} // namespace ampc
