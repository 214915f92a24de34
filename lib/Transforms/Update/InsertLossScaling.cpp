#include "ModuleUtils.h"
#include "ampc/Dialect/Builders/TensorBuilder.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Precision/Widths.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_INSERTLOSSSCALING
#include "ampc/Transforms/Passes.h.inc"

static bool usesF16(Block &body) {
  return llvm::any_of(body, [](Operation &op) {
    return llvm::any_of(op.getResults(), [](Value result) {
      return getElementTypeOrSelf(result).isF16();
    });
  });
}

/// The module's settings, with the default written out if it has none.
static LossScaleOp findSettings(ModuleOp module, Block &body) {
  if (auto settings = findOp<LossScaleOp>(*module.getBody()))
    return settings;
  LossScaleOp settings = addDefaultLossScale(module);
  if (!usesF16(body))
    settings.setFixed(APFloat(1.0));
  return settings;
}

/// Loads the scale at the insertion point of `b`, and stores the next scale
/// after the update.
static Tensor dynamicScale(TensorBuilder &b, LossScaleOp settings,
                           UpdateOp update) {
  double floor = settings.getMin().convertToDouble();
  double ceiling = settings.getMax().convertToDouble();
  double first =
      std::clamp(settings.getInit().convertToDouble(), floor, ceiling);
  StateTable states(update->getParentOfType<ModuleOp>());
  StateOp scaleState = states.declareScalar(Role::Control, control::kScale,
                                            b.getF32FloatAttr(float(first)));
  StateOp trackerState = states.declareCounter(control::kGrowthTracker);
  Tensor scale = b.load(scaleState);

  b.setInsertionPointAfter(update);
  Tensor applied = b(update.getApplied()),
         overflowed = b(update.getOverflowed());
  Tensor streak = b.load(trackerState) + applied.to(b.getI64Type());
  Tensor grows =
      applied & atLeast(streak, double(settings.getGrowthInterval()));
  Tensor larger =
      minimum(scale * settings.getGrowthFactor().convertToDouble(), ceiling);
  Tensor smaller =
      maximum(scale * settings.getBackoffFactor().convertToDouble(), floor);
  b.store(scaleState,
          select(overflowed, smaller, select(grows, larger, scale)));
  b.store(trackerState, select(overflowed | grows, 0, streak));
  return scale;
}

/// Takes the seed's boost out of the backward pass's sums over the ranks, and
/// puts it back afterwards. The boost may depend on the batch's size, so it may
/// differ between ranks.
static void sumWithoutBoost(SeedOp seed, double boost) {
  for (SumRanksOp sum :
       llvm::to_vector(seed->getBlock()->getOps<SumRanksOp>())) {
    if (boost == 1 || sum->isBeforeInBlock(seed))
      continue;
    TensorBuilder b(sum);
    sum.replaceAllUsesWith(
        Value(b.make<SumRanksOp>(b(sum.getSource()) / boost) * boost));
  }
}

namespace {
struct InsertLossScalingPass
    : impl::InsertLossScalingBase<InsertLossScalingPass> {
  void runOnOperation() override {
    if (findForward(getOperation()))
      return;
    UpdateOp update = findUpdate(getOperation());
    if (!update)
      return signalPassFailure();
    auto seed = update.getScale().getDefiningOp<SeedOp>();
    if (!seed)
      return;
    LossScaleOp settings = findSettings(getOperation(), *update->getBlock());

    TensorBuilder b(seed);
    std::optional<APFloat> fixed = settings.getFixed();
    Tensor scale = fixed ? b.scalar(b.getF32Type(), fixed->convertToDouble())
                         : dynamicScale(b, settings, update);
    update.getScaleMutable().assign(scale);
    b.setInsertionPoint(seed);
    scale = scale * seedBoostOf(getOperation());
    sumWithoutBoost(seed, seedBoostOf(getOperation()));
    seed.replaceAllUsesWith(scale);
    seed.erase();

    b.setInsertionPoint(update);
    Tensor inverse = 1 / scale;
    SmallVector<OpOperand *> gradients = argumentGradientsOf(update);
    for (OpOperand &gradient : update.getGradientsMutable())
      gradients.push_back(&gradient);
    for (OpOperand *gradient : gradients) {
      b.setLoc(gradient->get().getLoc());
      gradient->set(b(gradient->get()) * inverse);
    }
    eraseDeadOps(*update->getBlock());
  }
};
} // namespace
} // namespace ampc
