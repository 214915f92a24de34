// Each layer's decomposition and gradient. Where both need a row's statistics
// they build them alike, and CSE then leaves one copy for both passes to share.

#include "ampc/Dialect/Rules/Adjoints.h"

using namespace mlir;
using namespace ampc;

Value SigmoidOp::decompose(TensorBuilder &b) {
  return 1 / (1 + (-b(getSource())).apply<math::ExpOp>());
}

void SigmoidOp::backpropagate(Adjoints &adjoints, Value gradient) {
  Tensor y = adjoints.builder(getResult());
  adjoints.add(getSource(), adjoints.builder(gradient) * (1 - y) * y);
}

namespace {
/// The parts of a row's softmax. The maximum and the sum are never combined
/// into one log-sum-exp: next to a maximum of -1e9, from a mask, the sum would
/// be rounded away.
struct Exponentials {
  explicit Exponentials(Tensor x, arith::FastMathFlags accuracy = {})
      : largest(x.reduceRows(Combiner::Max)), shifted(x - largest),
        terms(x.getBuilder().make<math::ExpOp>(Value(shifted), accuracy)),
        sum(terms.reduceRows(Combiner::Sum)) {}

  Tensor softmax() const { return terms * (1 / sum); }

  Tensor largest, shifted, terms, sum;
};
} // namespace

Value SoftmaxOp::decompose(TensorBuilder &b) {
  return Exponentials(b(getSource())).softmax();
}

void SoftmaxOp::backpropagate(Adjoints &adjoints, Value gradient) {
  Tensor y = adjoints.builder(getResult()), g = adjoints.builder(gradient);
  adjoints.add(getSource(), y * (g - (g * y).reduceRows(Combiner::Sum)));
}

Value LogSoftmaxOp::decompose(TensorBuilder &b) {
  Exponentials row(b(getSource()));
  return row.shifted - row.sum.apply<math::LogOp>();
}

void LogSoftmaxOp::backpropagate(Adjoints &adjoints, Value gradient) {
  Tensor g = adjoints.builder(gradient);
  Tensor softmax = Exponentials(adjoints.builder(getSource())).softmax();
  adjoints.add(getSource(), g - softmax * g.reduceRows(Combiner::Sum));
}

static Tensor inverseDeviation(LayerNormOp op, TensorBuilder &b) {
  Tensor centered = b(op.getSource()) - b(op.getSource()).rowMean();
  Tensor variance = (centered * centered).rowMean();
  return (variance + op.getEps().convertToDouble()).apply<math::RsqrtOp>();
}

Value LayerNormOp::decompose(TensorBuilder &b) {
  Tensor centered = b(getSource()) - b(getSource()).rowMean();
  return centered * inverseDeviation(*this, b);
}

void LayerNormOp::backpropagate(Adjoints &adjoints, Value gradient) {
  TensorBuilder &b = adjoints.builder;
  Tensor y = b(getResult()), g = b(gradient);
  Tensor projected = g - g.rowMean() - y * (g * y).rowMean();
  adjoints.add(getSource(), projected * inverseDeviation(*this, b));
}

/// Cross-entropy uses the fast exp. It loses digits only in terms far below the
/// row's largest, which hardly count in the sum.
static constexpr auto kRoughExp = arith::FastMathFlags::afn;

/// Reshapes one number for each row so that it broadcasts against the logits.
static Tensor perRow(CrossEntropyOp op, Tensor numbers) {
  Shape shape(shapeOf(op.getLogits()));
  shape.back() = 1;
  return numbers.reshape(shape);
}

static Tensor isTarget(CrossEntropyOp op, TensorBuilder &b) {
  ArrayRef<int64_t> shape = shapeOf(op.getLogits());
  Tensor classes = b.iota(shape, int64_t(shape.size()) - 1, b.getI32Type());
  return equal(classes, perRow(op, b(op.getTargets()).to(b.getI32Type())));
}

static Tensor unlessIgnored(CrossEntropyOp op, Tensor numbers) {
  if (!op.getIgnore())
    return numbers;
  Tensor targets = numbers.getBuilder()(op.getTargets());
  return select(equal(targets, double(int64_t(*op.getIgnore()))), 0, numbers);
}

Value CrossEntropyOp::decompose(TensorBuilder &b) {
  Tensor logits = b(getLogits());
  Exponentials row(logits, kRoughExp);
  Tensor picked =
      select(isTarget(*this, b), logits, 0).reduceRows(Combiner::Sum);
  Tensor losses = row.sum.apply<math::LogOp>() + (row.largest - picked);
  return unlessIgnored(*this, losses.reshape(shapeOf(getResult())));
}

void CrossEntropyOp::backpropagate(Adjoints &adjoints, Value gradient) {
  TensorBuilder &b = adjoints.builder;
  Tensor softmax = Exponentials(b(getLogits()), kRoughExp).softmax();
  Tensor weight = perRow(*this, unlessIgnored(*this, b(gradient)));
  adjoints.add(getLogits(),
               select(isTarget(*this, b), softmax - 1, softmax) * weight);
}
