#include "StepStatus.h"

#include "ModuleUtils.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/IR/Origin.h"
#include "llvm/ADT/MapVector.h"

#include <limits>

using namespace mlir;
using namespace ampc;

static constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

static std::string describe(AssertOp assertion) {
  std::string source = sourceOf(assertion.getLoc());
  return (source + (source.empty() ? "" : ": ") + assertion.getMessage()).str();
}

Faults ampc::takeAssertions(TensorBuilder &b) {
  Tensor first = b.scalar(b.getF32Type(), 0);
  SmallVector<Attribute> messages;
  for (AssertOp assertion :
       llvm::make_early_inc_range(b.getBlock()->getOps<AssertOp>())) {
    messages.push_back(b.getStringAttr(describe(assertion)));
    Tensor number = select(b(assertion.getCondition()), 0,
                           first.filled(double(messages.size())));
    first = select(equal(first, 0), number.reduceAll(Combiner::Max), first);
    assertion.erase();
  }
  return {first, messages};
}

/// Sums the checked value. Its elements have f16's range, so the f32 sums are
/// finite exactly if all elements are.
static Tensor partialSumsFor(CheckOp check, TensorBuilder &b) {
  // A long row is likely a softmax's or a norm's, whose kernel can then sum it.
  constexpr int64_t kLongRow = 32;
  Tensor terms = b(check.getValue()).widened();
  Tensor sums = !shapeOf(terms).empty() && shapeOf(terms).back() >= kLongRow
                    ? terms.reduceRows(Combiner::Sum)
                    : terms.reduceAll(Combiner::Sum);
  return sums.reshape({sizeOf(sums)});
}

Tensor ampc::takeChecks(TensorBuilder &b) {
  SmallVector<CheckOp> checks(b.getBlock()->getOps<CheckOp>());
  if (checks.empty())
    return b.scalar(b.getI1Type(), 1);
  // Partial sums of one length are finished together, in one kernel.
  TensorBuilder atLast(checks.back());
  llvm::MapVector<int64_t, Tensor> byLength;
  for (CheckOp check : checks) {
    TensorBuilder atCheck(check);
    Tensor sums = atLast(partialSumsFor(check, atCheck));
    Tensor &earlier = byLength[sizeOf(sums)];
    earlier = earlier ? earlier + sums : sums;
  }
  Tensor total = b.scalar(b.getF32Type(), -0.0);
  for (auto [length, sums] : byLength)
    total = total + b(sums.reduceAll(Combiner::Sum));
  for (CheckOp check : checks)
    check.erase();
  return isFinite(total);
}

Tensor ampc::becomesNonFinite(Tensor old, Tensor next) {
  old = old.widened();
  next = next.widened();
  return (isFinite(old) & logicalNot(isFinite(next))) |
         (equal(old, old) & logicalNot(equal(next, next)));
}

void ampc::checkBuffers(UpdateOp update) {
  StateTable states(update->getParentOfType<ModuleOp>());
  TensorBuilder b(update);
  // Buffers of one size are checked together, in one kernel.
  llvm::MapVector<int64_t, Tensor> bySize;
  for (StoreOp store : update->getBlock()->getOps<StoreOp>()) {
    StateOp buffer = states.lookup(store.getState());
    Tensor next = b(store.getValue());
    if (buffer.getRole() != Role::Buffer || !isa<FloatType>(elementOf(next)))
      continue;
    Tensor failed =
        becomesNonFinite(b.load(buffer), next).reshape({sizeOf(next)});
    Tensor &earlier = bySize[sizeOf(next)];
    earlier = earlier ? earlier | failed : failed;
  }
  for (auto [size, failed] : bySize)
    CheckOp::create(b, select(failed, b.scalar(b.getF32Type(), kNaN), 0));
}

PublishOp
ampc::publishFields(TensorBuilder &b, const Faults &faults,
                    ArrayRef<std::pair<runtime::StatusField, Value>> fields) {
  using Field = runtime::StatusField;
  SmallVector<Value> numbers(size_t(Field::Size),
                             b.scalar(b.getF32Type(), 0).reshape({1}));
  numbers[size_t(Field::Fault)] = faults.first.reshape({1});
  for (auto [field, value] : fields)
    numbers[size_t(field)] = b(value).widened().reshape({1});
  return PublishOp::create(b, b.concat(numbers, 0),
                           b.getArrayAttr(faults.messages));
}

/// The gradient's elements in memory order, without a sparse gradient's zeros.
/// That changes no norm, and is faster to read: a convolution's gradient, for
/// one, is a transpose.
static Tensor asStored(Tensor gradient) {
  Operation *op = gradient.getDefiningOp();
  TensorBuilder &b = gradient.getBuilder();
  // --amp-simplify has a product write the transpose itself, so that the update
  // reads it in order. A second reader of the product would prevent that.
  if (auto transpose = dyn_cast_if_present<TransposeOp>(op);
      transpose && transpose.getSource().getDefiningOp<MatmulOp>())
    return gradient;
  if (isa_and_present<TransposeOp, ReshapeOp>(op) ||
      (op && op->hasAttr(names::kSparseGradient)))
    return asStored(b(op->getOperand(0)));
  if (isa_and_present<arith::ExtFOp>(op))
    return asStored(b(op->getOperand(0))).widened();
  auto unscaled = dyn_cast_if_present<arith::MulFOp>(op);
  auto factor =
      unscaled ? unscaled.getRhs().getDefiningOp<BroadcastOp>() : BroadcastOp();
  if (factor && shapeOf(factor.getSource()).empty())
    return asStored(b(unscaled.getLhs())) * b(factor.getSource());
  return gradient;
}

Tensor ampc::sumOfSquares(TensorBuilder &b, ArrayRef<Tensor> gradients) {
  Location loc = b.getLoc();
  Tensor squares = b.scalar(b.getF32Type(), -0.0);
  for (Tensor gradient : gradients) {
    b.setLoc(gradient.getLoc());
    Tensor elements = asStored(gradient);
    squares = squares + (elements * elements).reduceAll(Combiner::Sum);
  }
  b.setLoc(loc);
  return squares;
}

StepStatus::StepStatus(TensorBuilder &b, UpdateOp update)
    : b(b), update(update) {
  if (auto seed = update.getScale().getDefiningOp<SeedOp>()) {
    TensorBuilder atSeed(seed);
    seed.replaceAllUsesWith(atSeed.scalar(b.getF32Type(), 1));
  }
  applied = skipped = overflowed = hasBadGradient = b.scalar(b.getI1Type(), 0);
  norm = b.scalar(b.getF32Type(), kNaN);

  faults = takeAssertions(b);
  isForwardFinite = takeChecks(b);
  isLossSuspect = logicalNot(isFinite(b(update.getLoss())));
  sound = isForwardFinite & equal(faults.first, 0);

  SmallVector<Tensor> ofArguments =
      llvm::map_to_vector(argumentGradientsOf(update),
                          [&](OpOperand *result) { return b(result->get()); });
  areGradientsFinite = ofArguments.empty()
                           ? sound.filled(1)
                           : isFinite(sumOfSquares(b, ofArguments));
}

Tensor StepStatus::inspect(Tensor squares) {
  Tensor length = squares.apply<math::SqrtOp>();
  areGradientsFinite = areGradientsFinite & isFinite(length);
  isForwardFinite =
      isForwardFinite & (areGradientsFinite | logicalNot(isLossSuspect));
  isLossSuspect = isLossSuspect.filled(0);
  sound = sound & isForwardFinite;
  hasBadGradient = sound & logicalNot(areGradientsFinite);
  return length;
}

Tensor StepStatus::failureCounts() {
  auto count = [](Tensor flag) { return flag.widened().reshape({1}); };
  return b.concat({count(logicalNot(isForwardFinite)),
                   count(less(0, faults.first)),
                   count(logicalNot(areGradientsFinite)), count(isLossSuspect)},
                  0);
}

void StepStatus::agree(Tensor summed) {
  auto noneHas = [&](int64_t failure) {
    return equal(summed.slice(0, failure, 1).reshape({}), 0);
  };
  isForwardFinite = noneHas(0);
  sound = sound & isForwardFinite & noneHas(1);
  areGradientsFinite = noneHas(2);
  isLossSuspect = logicalNot(noneHas(3));
  hasBadGradient = sound & logicalNot(areGradientsFinite);
  faults.messages.push_back(
      b.getStringAttr("the step was skipped for a fault in another rank's "
                      "batch. That rank's error names it"));
  faults.first = select(noneHas(1) | less(0, faults.first), faults.first,
                        double(faults.messages.size()));
}

void StepStatus::judge(Tensor squares) {
  norm = inspect(squares);
  overflowed = hasBadGradient;
  applied = sound & logicalNot(overflowed);
  skipped = logicalNot(applied);
}

void StepStatus::takeUpdateAssertions() {
  if (b.getBlock()->getOps<AssertOp>().empty())
    return;
  Faults own = takeAssertions(b);
  Tensor fails = applied & less(0, own.first);
  faults.first =
      select(fails, own.first + double(faults.messages.size()), faults.first);
  faults.messages.append(own.messages);
  applied = applied & logicalNot(fails);
  skipped = logicalNot(applied);
}

Tensor StepStatus::isHealthy() const {
  return isForwardFinite & equal(faults.first, 0) & areGradientsFinite;
}

void StepStatus::publish() {
  using enum runtime::StatusField;
  Tensor symptom =
      select(isForwardFinite,
             select(hasBadGradient, norm.filled(AMPC_GRADIENT_NOT_FINITE),
                    AMPC_HEALTHY),
             AMPC_FORWARD_NOT_FINITE);
  StateOp tracker = StateTable(update->getParentOfType<ModuleOp>())
                        .lookup(control::kGrowthTracker);
  publishFields(b, faults,
                {{Loss, update.getLoss()},
                 {Scale, update.getScale()},
                 {GradNorm, norm},
                 {Applied, applied},
                 {Skipped, skipped},
                 {Symptom, symptom},
                 {Streak, tracker ? b.load(tracker) : norm.filled(0)}});
  update->replaceAllUsesWith(ValueRange{applied, overflowed});
}
