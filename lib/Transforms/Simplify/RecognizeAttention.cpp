// Finds attention that was written out as `softmax(q @ kT * scale + mask) @ v`.

#include "Patterns.h"
#include "ampc/Analysis/MaskStructure.h"

using namespace mlir;
using namespace ampc;

namespace {
/// A tensor added to the scores, or a condition that hides some of them.
struct Mask {
  Value tensor;
  double factor;
  std::optional<bool> hidesWhere;
  /// What hidden scores become, if that is a low number rather than -inf.
  std::optional<float> fill = {};
};

struct Scores {
  MatmulOp product;
  double scale = 1, softCap = 0;
  /// From the softmax inwards.
  SmallVector<Mask> masks;
};
} // namespace

/// Whether a finite fill shows only in a row that is all fill. Another mask
/// could lower every other score of a row, and so bring it into view.
static bool keepsFillsHidden(ArrayRef<Mask> masks) {
  if (llvm::none_of(masks,
                    [](const Mask &mask) { return mask.fill.has_value(); }))
    return true;
  std::optional<float> fill = masks.front().fill;
  auto inner =
      masks.drop_while([&](const Mask &mask) { return mask.fill == fill; });
  return fill && llvm::all_of(inner, [&](const Mask &mask) {
           Facts facts = MaskFacts(mask.tensor).overall();
           double magnitude = std::max(-facts.low, facts.high);
           return !mask.hidesWhere &&
                  magnitude * std::abs(mask.factor) * double(2 * inner.size()) <
                      -*fill;
         });
}

/// The scores, if `shifted` is they less the maximum of each row.
static Value withoutRowMaximum(Value shifted) {
  auto difference = dyn_cast_if_present<arith::SubFOp>(soleProducer(shifted));
  auto repeated = difference ? difference.getRhs().getDefiningOp<BroadcastOp>()
                             : BroadcastOp();
  if (!repeated ||
      shapeOf(repeated.getSource()).take_back() != ArrayRef<int64_t>(1) ||
      sizeOf(repeated.getSource()) * shapeOf(repeated).back() !=
          sizeOf(repeated))
    return {};
  Value top = repeated.getSource();
  while (isa_and_present<ReshapeOp, DetachOp>(top.getDefiningOp()))
    top = top.getDefiningOp()->getOperand(0);
  auto maximum = top.getDefiningOp<ReduceOp>();
  bool isOfRows =
      maximum && maximum.getCombiner() == Combiner::Max &&
      maximum.getSource() == difference.getLhs() &&
      maximum.getDims() == ArrayRef<int64_t>(typeOf(repeated).getRank() - 1);
  return isOfRows ? difference.getLhs() : Value();
}

LogicalResult ampc::dropRowMaximum(SoftmaxOp op, PatternRewriter &rewriter) {
  Value scores = withoutRowMaximum(op.getSource());
  if (!scores)
    return failure();
  Value reshaped = PatternBuilder(op, rewriter)(scores).reshape(shapeOf(op));
  rewriter.modifyOpInPlace(op, [&] { op.getSourceMutable().assign(reshaped); });
  return success();
}

/// `scores` holds what is applied to `value` on its way to the softmax.
static std::optional<Scores> matchScores(Value value, Scores scores) {
  constexpr size_t kMostMasks = 4;
  Operation *op = soleProducer(value);
  if (!op || scores.masks.size() > kMostMasks)
    return std::nullopt;
  scores.product = dyn_cast<MatmulOp>(op);
  if (scores.product)
    return keepsFillsHidden(scores.masks) ? std::optional(scores)
                                          : std::nullopt;
  // `cap * tanh(x)` caps `cap * x`, so the scale so far carries on inwards.
  if (isa<math::TanhOp>(op) && scores.softCap == 0) {
    scores.softCap = scores.scale;
    return matchScores(op->getOperand(0), scores);
  }
  if (!isa<arith::MulFOp, arith::DivFOp>(op) &&
      (scores.softCap != 0 ||
       !isa<arith::AddFOp, arith::SubFOp, arith::SelectOp>(op)))
    return std::nullopt;

  OperandRange sides = op->getOperands().take_back(2);
  for (unsigned side : {0, 1}) {
    Value other = sides[1 - side];
    std::optional<double> number = matchSplat(other);
    bool positive = number && *number > 0 && std::isfinite(*number);
    Scores next = scores;
    if (isa<arith::AddFOp>(op))
      next.masks.push_back({other, scores.scale, std::nullopt});
    else if (isa<arith::SubFOp>(op) && side == 0)
      next.masks.push_back({other, -scores.scale, std::nullopt});
    else if (isa<arith::SelectOp>(op) && number &&
             *number * scores.scale <= kNegligible)
      next.masks.push_back(
          {op->getOperand(0), 1, side == 1,
           number == kHidden ? std::nullopt
                             : std::optional<float>(*number * scores.scale)});
    else if (isa<arith::MulFOp>(op) && positive)
      next.scale *= *number;
    else if (isa<arith::DivFOp>(op) && positive && side == 0)
      next.scale /= *number;
    else
      continue;
    if (std::optional<Scores> found = matchScores(sides[side], next))
      return found;
  }
  return std::nullopt;
}

LogicalResult ampc::recognizeAttention(MatmulOp mix,
                                       PatternRewriter &rewriter) {
  Operation *weights = soleProducer(mix.getLhs());
  auto dropout = dyn_cast_if_present<DropoutOp>(weights);
  auto softmax = dyn_cast_if_present<SoftmaxOp>(
      dropout ? soleProducer(dropout.getSource()) : weights);
  if (!softmax)
    return failure();
  std::optional<Scores> scores = matchScores(softmax.getSource(), {});
  if (!scores || scores->product.getPinned() != mix.getPinned() ||
      !elementOf(scores->product.getLhs()).isF32())
    return failure();

  ArrayRef<int64_t> shape = shapeOf(softmax);
  int64_t heads = shape.size() > 3 ? shape.end()[-3] : 1;
  int64_t batch = llvm::product_of(shape.drop_back(2)) / heads;
  PatternBuilder b(mix, rewriter);
  auto byHead = [&](Tensor matrices) {
    ArrayRef<int64_t> matrix = shapeOf(matrices).take_back(2);
    return matrices.reshape({batch, heads, matrix[0], matrix[1]});
  };
  const int64_t swapHeads[] = {0, 2, 1, 3};
  Tensor queries = byHead(b(scores->product.getLhs()));
  Value key = byHead(b(scores->product.getRhs())).transpose({0, 3, 1, 2});
  Value value = byHead(b(mix.getRhs())).transpose(swapHeads);

  Tensor added, hidden;
  for (const Mask &mask : scores->masks) {
    if (mask.hidesWhere) {
      Tensor condition = byHead(b(mask.tensor));
      Tensor more = *mask.hidesWhere ? condition : logicalNot(condition);
      hidden = hidden ? hidden | more : more;
    } else {
      Tensor term = byHead(b(mask.tensor) * mask.factor);
      added = added ? added + term : term;
    }
  }
  if (hidden) {
    if (scores->masks.front().fill && !sparesDiagonal(hidden)) {
      // A row that is all fill weighs its keys evenly and passes its scores no
      // gradient, just as a query of zeros would.
      Tensor filled =
          equal(withoutRepeats(hidden).widened().reduceRows(Combiner::Min), 1);
      queries = select(filled, 0, queries);
      hidden = hidden & logicalNot(filled);
      if (added)
        added = select(filled, 0, added);
    }
    Tensor term = select(hidden, b.scalar(b.getF32Type(), kHidden), 0);
    added = added ? added + term : term;
  }

  Value query = queries.transpose(swapHeads);
  Shape result(shapeOf(query));
  result.back() = shapeOf(value).back();
  Value out = AttentionOp::create(
      b, mix.getType().clone(result), query, key, value, added,
      APFloat(scores->scale), /*causal=*/false, APFloat(scores->softCap),
      dropout ? dropout.getRate() : APFloat(0.0),
      dropout ? dropout.getStream() : 0, mix.getPinned());
  Tensor mixed = b(out).transpose(swapHeads);
  // A softmax of nothing but -inf is NaN, as is its gradient. The op gives
  // zeros.
  if (added && !scores->masks.front().fill && mayHideWholeRow(added)) {
    Tensor top = withoutRepeats(added).reduceRows(Combiner::Max);
    Tensor factor = select(equal(top, kHidden), std::nan(""), top.filled(1));
    mixed = (mixed.widened() * factor).to(elementOf(mix));
  }
  rewriter.replaceOp(mix, mixed.reshape(shapeOf(mix)));
  return success();
}
