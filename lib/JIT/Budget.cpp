// The planner counts the bytes that are alive. The arena differs from that by
// its gaps, and by what later passes move. So this tries limits on copies of
// the module, and measures each one's plan.

#include "Budget.h"

#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/IR/Ops.h"

#include <numeric>

using namespace mlir;
using namespace ampc;

/// The arena, and what a region saves.
static int64_t plannedBytes(ModuleOp module) {
  int64_t saved = 0;
  if (auto forward = module.lookupSymbol<func::FuncOp>(names::kForward))
    for (OpOperand &result : forward.front().getTerminator()->getOpOperands())
      if (auto offset = forward.getResultAttrOfType<IntegerAttr>(
              result.getOperandNumber(), names::kSavedAt))
        saved = offset.getInt() + bytesOf(result.get());
  return saved +
         module->getAttrOfType<IntegerAttr>(names::kArenaBytes).getInt();
}

namespace {
class FitBudgetPass
    : public PassWrapper<FitBudgetPass, OperationPass<ModuleOp>> {
public:
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(FitBudgetPass)

  FitBudgetPass(int64_t budget, std::function<void(OpPassManager &)> addRest)
      : budget(budget), addRest(std::move(addRest)) {}

  StringRef getArgument() const override { return "amp-fit-budget"; }

  void runOnOperation() override {
    Trial best = attempt(INT64_MAX);
    if (best.bytes > budget)
      best = search(best);
    if (hasFailed)
      return signalPassFailure();
    if (best.bytes > budget) {
      emitError(UnknownLoc::get(&getContext()), "the memory budget of ")
          << budget << " bytes is too small: the least that would do is "
          << best.bytes;
      return signalPassFailure();
    }
    setLimit(getOperation(), best.limit);
  }

private:
  struct Trial {
    int64_t limit, bytes;
  };

  static void setLimit(ModuleOp module, int64_t limit) {
    if (limit < INT64_MAX)
      module->setAttr(names::kLiveLimit,
                      Builder(module).getI64IntegerAttr(limit));
  }

  Trial attempt(int64_t limit) {
    OwningOpRef<ModuleOp> copy = getOperation().clone();
    setLimit(*copy, limit);
    auto passes = PassManager::on<ModuleOp>(&getContext());
    addRest(passes);
    hasFailed = hasFailed || failed(passes.run(*copy));
    return {limit, hasFailed ? 0 : plannedBytes(*copy)};
  }

  /// A plan within the budget, or else the smallest.
  Trial search(Trial unlimited) {
    constexpr int kCorrections = 4, kHalvings = 8;
    for (int64_t limit = budget, tries = 0; tries < kCorrections; ++tries) {
      Trial trial = attempt(limit);
      if (trial.bytes <= budget)
        return trial;
      limit -= std::min(trial.bytes - budget, budget / 16) + budget / 128;
    }
    // These limits do not depend on the budget, so the least budget that an
    // error names is found again. A limit far below what can be met gives a
    // poor plan.
    Trial best = unlimited;
    int64_t low = 0, high = unlimited.bytes;
    for (int tries = 0; tries < kHalvings && best.bytes > budget; ++tries) {
      Trial trial = attempt(std::midpoint(low, high));
      bool isMet = trial.bytes <= trial.limit + trial.limit / 8;
      (isMet ? high : low) = trial.limit;
      if (trial.bytes < best.bytes)
        best = trial;
    }
    return best;
  }

  int64_t budget;
  bool hasFailed = false;
  std::function<void(OpPassManager &)> addRest;
};
} // namespace

std::unique_ptr<Pass>
ampc::createFitBudget(int64_t budget,
                      std::function<void(OpPassManager &)> addRest) {
  return std::make_unique<FitBudgetPass>(budget, std::move(addRest));
}
