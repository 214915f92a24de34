#include "ampc/Analysis/Activity.h"
#include "ampc/Dialect/Adjoints.h"
#include "ampc/Transforms/Widths.h"

#include <limits>

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_EXPANDATTENTION
#include "ampc/Transforms/Passes.h.inc"

static Value expand(AttentionOp op) {
  constexpr double kHidden = -std::numeric_limits<double>::infinity();
  const int64_t swapHeads[] = {0, 2, 1, 3};
  TensorBuilder b(op);
  auto multiply = [&](Tensor lhs, Tensor rhs) {
    Tensor product = b.matmul(lhs, rhs.widened(), b.getF32Type());
    product.getDefiningOp()->setDiscardableAttrs(
        op->getDiscardableAttrDictionary());
    product.getDefiningOp<MatmulOp>().setPinned(op.getPinned());
    return product;
  };

  // Scaled first, the scores fit in 16 bits whenever the scaled ones do.
  Tensor query = b(op.getQuery()).widened().transpose(swapHeads) *
                 op.getScale().convertToDouble();
  Tensor scores = multiply(query, b(op.getKey()).transpose({0, 2, 3, 1}));
  ArrayRef<int64_t> shape = shapeOf(scores);
  if (op.getMask())
    scores = scores + b(op.getMask());
  if (op.getCausal()) {
    Tensor queries = b.iota({shape[2], 1}, 0, b.getI32Type());
    Tensor keys = b.iota({shape[3]}, 0, b.getI32Type());
    scores = select(less(queries, keys), kHidden, scores);
  }

  Tensor weights;
  if (op.getMask()) {
    Tensor blind = equal(scores.reduceRows(Combiner::Max), kHidden);
    weights = select(blind, 0, select(blind, 0, scores).apply<SoftmaxOp>());
  } else {
    weights = scores.apply<SoftmaxOp>();
  }
  if (!op.getDropout().isZero())
    weights = b.make<DropoutOp>(weights, op.getDropout(), op.getStream());
  Tensor out = multiply(weights, b(op.getValue()).transpose(swapHeads));
  return out.transpose(swapHeads).to(elementOf(op));
}

/// Whether all that the op reads and writes, in both directions, will be 16-bit
/// once precision is assigned.
static bool staysNarrow(AttentionOp op, OptLevel level) {
  if (llvm::any_of(op->getOperands().take_front(op.getNumMatrixOperands()),
                   Adjoints::isWeight))
    return false;
  if (!elementOf(op.getQuery()).isF32())
    return !elementOf(op).isF32();
  return !op.getPinned() && level >= OptLevel::O2 &&
         widthOf(op).value_or(Width::Narrow) == Width::Narrow;
}

/// Whether cuDNN computes the same function. It has its own random numbers, and
/// keeps one f32 sum of a row's maximum and logarithm, in which a mask such as
/// the lowest float leaves no digits for the weights.
static bool suitsCudnn(AttentionOp op, StringRef target) {
  if (op.getMask() || !op.getDropout().isZero() ||
      !(op.getScale().convertToDouble() > 0))
    return false;
  ArrayRef<int64_t> query = shapeOf(op.getQuery());
  ArrayRef<int64_t> value = shapeOf(op.getValue());
  // The limits of the backward pass, which are the tighter ones.
  auto fits = [](int64_t width) { return width % 8 == 0 && width <= 128; };
  // cuDNN builds other wide heads too, but neither PyTorch nor Transformer
  // Engine trusts those.
  bool isKnownWide =
      target != "sm_80" && ((query[3] == 192 && value[3] == 128) ||
                            (query[3] == 256 && value[3] == 256));
  return query[1] > 1 && value[1] > 1 &&
         ((fits(query[3]) && fits(value[3])) || isKnownWide);
}

namespace {
struct ExpandAttentionPass : impl::ExpandAttentionBase<ExpandAttentionPass> {
  using Base::Base;

  void runOnOperation() override {
    Activity activity(getOperation());
    SmallVector<AttentionOp> chosen;
    getOperation().walk([&](AttentionOp op) {
      bool runsWhole = target == "cpu"
                           ? !op.getMask() || !activity.isActive(op.getMask())
                           : suitsCudnn(op, target) && staysNarrow(op, level);
      if (all || !runsWhole)
        chosen.push_back(op);
    });
    for (AttentionOp op : chosen) {
      op.replaceAllUsesWith(expand(op));
      op.erase();
    }
  }
};
} // namespace
} // namespace ampc
