// Attention as calls of cuDNN, with any mask in a form that it gets right.
//
// cuDNN keeps one f32 for each row, the log-sum-exp of its scores. Near
// `finfo.min` that has no digits left for the weights, and for a row of -inf it
// has no meaning. So each row of a mask is shifted until its maximum is zero,
// and the rows that see nothing are put right after the call.

#include "FlashCalls.h"
#include "ampc/ABI/Program.h"

using namespace mlir;
using namespace ampc;

/// Stands for -inf, which a running maximum need not survive. In cuDNN the
/// difference of two much lower numbers can be NaN; JAX passes this one too.
static constexpr double kLowestBias = -0x1p41;
/// A mask within this bound leaves a log-sum-exp 13 bits after the point.
static constexpr double kLargestUnshifted = 1024;

namespace {
class CudnnCall final : public Lowering {
public:
  using Lowering::Lowering;

  Tensor forward() override;
  Gradients backward(AttentionGradOp op) override;

private:
  Tensor positions(int64_t count, ArrayRef<int64_t> shape) {
    return b.iota({count}, 0, b.getI32Type()).reshape(shape);
  }
  Tensor inBand();
  Tensor prepareBias(FlashOperands &operands);
  Value prepareLengths(Tensor bias);
  Tensor findOffset(Tensor operand);
  std::pair<Tensor, Tensor> centerKeys();

  FlashAttentionOp call;
  /// As the backward call needs them.
  Tensor out, statistics;
  /// [batch, head, query, 1] with repeats left out, or null if no row can be.
  Tensor isBlind;
  /// As `isBlind`, for the rows whose scores count as zero.
  Tensor isFlat;
  /// Shaped as the mask, or null if there is none.
  Tensor isSeen;
  /// [batch], or null if no key is skipped.
  Tensor keyCounts;
};
} // namespace

Tensor CudnnCall::inBand() {
  int64_t queries = attention.queries(), keys = attention.keys();
  return attention.mask.band.contains(positions(queries, {queries, 1}),
                                      positions(keys, {keys}));
}

Tensor CudnnCall::prepareBias(FlashOperands &operands) {
  const MaskStructure &mask = attention.mask;
  Tensor bias = b(mask.rest);
  bool shifts = mask.facts.finiteLow < -kLargestUnshifted ||
                mask.facts.high > kLargestUnshifted;
  Tensor seen = mask.band.hasBounds() ? select(inBand(), bias, kHidden) : bias;
  Tensor top = seen.reduceRows(Combiner::Max);
  if (mask.mayBlind)
    isBlind = equal(top, kHidden);
  if (shifts)
    bias = select(equal(seen, kHidden), kHidden, seen - top);
  // Added to a huge mask, a score is rounded away. So such a row
  // weighs its highest keys evenly, though its scores still get a gradient.
  operands.hasFlatRows =
      mask.facts.finiteLow <= kNegligible || mask.facts.high >= -kNegligible;
  // A weight of e^-32 counts for nothing.
  constexpr double kLowestSeen = -32;
  isSeen = less(kLowestSeen, seen - top);
  if (operands.hasFlatRows) {
    isFlat = atLeast(top.apply<math::AbsFOp>(), -kNegligible);
    bias = select(isFlat & equal(bias, 0), runtime::Attention::kFlat, bias);
  }
  return maximum(bias, kLowestBias);
}

Value CudnnCall::prepareLengths(Tensor bias) {
  const MaskStructure &mask = attention.mask;
  int64_t batch = attention.batch(), keys = attention.keys();
  // With a window, some queries would be left with no block of keys at all.
  if (bias && mask.facts.low <= kLowestBias && mask.facts.varies[kBatchDim] &&
      !mask.band.back && !attention.hasLearnedMask)
    keyCounts = select(equal(bias, kLowestBias), 1, positions(keys, {keys}) + 1)
                    .reduce(Combiner::Max, {kHeadDim, kQueryDim, kKeyDim})
                    .broadcast({batch});
  // Without lengths, the backward pass on sm_90 gives weight to the 64 keys
  // beyond the last, and NaN for a row whose scores are all very low.
  bool isPlainCausal =
      !bias && mask.band.isCausal() && attention.queries() <= keys;
  bool endsMidTile = keys % 128 == 64 && !isPlainCausal;
  if (!keyCounts && !endsMidTile)
    return {};
  auto all = [&](int64_t count) {
    return b.constant(RankedTensorType::get({1, batch}, b.getI32Type()),
                      double(count));
  };
  return b.concat({all(attention.queries()),
                   keyCounts ? keyCounts.reshape({1, batch}) : all(keys)},
                  0);
}

/// [batch, 1, head, feature]: the mean of the keys or values that some query
/// sees. It is zero where it is under half their deviation, so that a few huge
/// ones cannot pull it away from all the others.
Tensor CudnnCall::findOffset(Tensor operand) {
  Tensor x = operand.widened();
  Tensor count = b.scalar(b.getF32Type(), double(attention.keys()));
  if (isSeen) {
    Tensor seen =
        b(isSeen).widened().reduce(Combiner::Max, {kHeadDim, kQueryDim});
    int64_t batch = shapeOf(seen)[0], keys = attention.keys();
    seen = seen.broadcast({batch, keys});
    x = select(equal(seen, 1).reshape({batch, keys, 1, 1}), x, 0);
    count = maximum(seen.reduceRows(Combiner::Sum), 1).reshape({batch, 1, 1});
  }
  Tensor mean = x.reduce(Combiner::Sum, {1}) / count;
  Tensor variance = (x * x).reduce(Combiner::Sum, {1}) / count - mean * mean;
  Shape shape(shapeOf(x));
  shape[1] = 1;
  return select(less(variance, mean * mean * 4), mean, 0).reshape(shape);
}

Tensor CudnnCall::forward() {
  FlashOperands operands{aligned(attention.query, 3),
                         aligned(attention.key, 3),
                         aligned(attention.value, 3),
                         {}};
  Tensor bias;
  if (attention.mask.rest) {
    bias = prepareBias(operands);
    const Facts &facts = attention.mask.facts;
    bool fitsBf16 = facts.finiteLow >= 0 && facts.high <= 0 &&
                    attention.resultElement.isBF16();
    operands.mask =
        aligned(fitsBf16 ? bias.to(b.getBF16Type()) : bias, kKeyDim);
  }
  operands.lengths = prepareLengths(bias);
  // A soft cap rules out `centerKeys`, so the result's rounding is made small
  // instead: the weights sum to one, and so pass an offset of the values on.
  Tensor valueOffset;
  if (attention.softCap != 0) {
    Tensor value = b(operands.value);
    valueOffset = findOffset(value);
    operands.value = (value.widened() - valueOffset).to(elementOf(value));
  }
  call = callForward(attention, operands, /*statisticsOfRow=*/1);
  out = b(call.getOut());
  statistics = b(call.getStatistics());
  if (isBlind) {
    // Against a log-sum-exp of zero, every weight of the row is zero.
    statistics = select(isBlind, 0, statistics);
    out = select(isBlind.transpose({0, 2, 1, 3}), 0, out.widened())
              .to(attention.resultElement);
  }
  Tensor result = out;
  if (valueOffset) {
    Tensor offset =
        repeatHeads(valueOffset, attention.heads() / shapeOf(valueOffset)[2]);
    if (isBlind)
      offset = select(isBlind.transpose({0, 2, 1, 3}), 0, offset);
    result = (out.widened() + offset).to(attention.resultElement);
  }
  return result.slice(3, 0, shapeOf(attention.value)[3]);
}

/// The keys and the statistics for the backward call.
///
/// A row of score gradients sums to zero, so an offset that all keys share
/// drops out of the query's gradient. But cuDNN takes that sum from the 16-bit
/// result, and the offset multiplies what rounding leaves. Softmax ignores a
/// shift of the keys, so the backward call gets them without it. A soft cap
/// does not.
std::pair<Tensor, Tensor> CudnnCall::centerKeys() {
  Tensor key = b(call.getKey());
  if (attention.softCap != 0)
    return {key, statistics};
  Tensor offset = findOffset(key);
  Tensor byHead = repeatHeads(offset, attention.heads() / shapeOf(offset)[2]);
  Tensor products = b(call.getQuery()).widened() * byHead;
  Tensor shift = products.transpose({0, 2, 1, 3}).reduceRows(Combiner::Sum) *
                 attention.scale;
  if (isFlat)
    shift = select(isFlat, 0, shift);
  return {(key.widened() - offset).to(elementOf(key)), statistics - shift};
}

Gradients CudnnCall::backward(AttentionGradOp op) {
  SmallVector<Type> types(call->getOperands().take_front(3).getTypes());
  bool wantsMask = wantsMaskGradient(op) && call.getMask();
  if (wantsMask)
    types.push_back(typeOf(out).clone(attention.scores()));
  auto [key, shifted] = centerKeys();
  FlashAttentionGradOp gradients = callBackward(
      call, types, key, out, shifted, aligned(b(op.getOutGradient()), 3));

  auto trimmed = [&](Value gradient, Tensor operand) {
    return b(gradient).slice(3, 0, shapeOf(operand)[3]);
  };
  // cuDNN need not write what it skips.
  auto ofCountedKeys = [&](Tensor gradient) {
    if (!keyCounts)
      return gradient;
    int64_t keys = attention.keys();
    return select(less(positions(keys, {keys, 1, 1}),
                       keyCounts.reshape({attention.batch(), 1, 1, 1})),
                  gradient.widened(), 0);
  };
  Tensor ofMask;
  if (wantsMask) {
    ofMask = b(gradients.getMaskGradient()).widened();
    if (attention.mask.band.hasBounds())
      ofMask = select(inBand(), ofMask, 0);
  }
  return {trimmed(gradients.getQueryGradient(), attention.query),
          ofCountedKeys(trimmed(gradients.getKeyGradient(), attention.key)),
          ofCountedKeys(trimmed(gradients.getValueGradient(), attention.value)),
          ofMask};
}

std::unique_ptr<Lowering> ampc::lowerToCudnn(const Attention &attention) {
  return std::make_unique<CudnnCall>(attention);
}
