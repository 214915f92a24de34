// Verifiers of matrix ops and layers.

#include "Detail.h"
#include "ampc/Dialect/Builders/TensorBuilder.h"

using namespace mlir;
using namespace ampc;

LogicalResult ampc::verifyMatrixResult(Operation *op, Value result) {
  Type operands = elementOf(op->getOperand(0));
  if (elementOf(result) == operands || elementOf(result).isF32())
    return success();
  return op->emitOpError("expected a result of f32 or ")
         << operands << ", found " << elementOf(result);
}

static LogicalResult verifyRate(Operation *op, const APFloat &rate) {
  double number = rate.convertToDouble();
  if (number >= 0 && number <= 1)
    return success();
  return op->emitOpError("expected a dropout rate in [0, 1], found ") << number;
}

LogicalResult MatmulOp::verify() {
  ArrayRef<int64_t> lhs = shapeOf(getLhs()), rhs = shapeOf(getRhs());
  if (lhs.size() < 2 || rhs.size() < 2)
    return emitOpError("expected operands of at least two dimensions");
  Shape shape(lhs.drop_back(2));
  shape.append({lhs.back(), rhs.back()});
  if (failed(expectShape(*this, "a right operand", getRhs(), shape)))
    return failure();
  shape.end()[-2] = lhs.end()[-2];
  if (failed(expectShape(*this, "a result", getResult(), shape)))
    return failure();
  return verifyMatrixResult(*this, getResult());
}

LogicalResult LinearOp::verify() {
  ArrayRef<int64_t> lhs = shapeOf(getLhs()), rhs = shapeOf(getRhs());
  if (lhs.size() != 3 || rhs.size() != 3 || lhs.front() != 1)
    return emitOpError("expected operands that are a batch of one matrix");
  if (getBeforeGelu() && getBeforeGelu().getType() != getOut().getType())
    return emitOpError("expected both results to have one type");
  if (failed(expectShape(*this, "a right operand", getRhs(),
                         {1, lhs[2], rhs[2]})) ||
      failed(expectShape(*this, "a bias", getBias(), {rhs[2]})))
    return failure();
  return expectShape(*this, "a result", getOut(), {1, lhs[1], rhs[2]});
}

LogicalResult AddProductOp::verify() {
  ArrayRef<int64_t> lhs = shapeOf(getLhs()), rhs = shapeOf(getRhs());
  if (lhs.size() != 3 || rhs.size() != 3 || lhs.front() != 1)
    return emitOpError("expected operands that are a batch of one matrix");
  if (failed(
          expectShape(*this, "a right operand", getRhs(), {1, lhs[2], rhs[2]})))
    return failure();
  return expectShape(*this, "a base", getBase(), {1, lhs[1], rhs[2]});
}

LogicalResult ScaledMatmulOp::verify() {
  ArrayRef<int64_t> lhs = shapeOf(getLhs()), rhs = shapeOf(getRhs());
  if (lhs.size() != 2 || rhs.size() != 2)
    return emitOpError("expected operands that are matrices");
  if (isa<Float8E5M2Type>(elementOf(getLhs())) &&
      isa<Float8E5M2Type>(elementOf(getRhs())))
    return emitOpError("expected at most one operand of E5M2");
  if (failed(expectShape(*this, "a right operand", getRhs(), {rhs[0], lhs[1]})))
    return failure();
  return expectShape(*this, "a result", getResult(), {lhs[0], rhs[0]});
}

static Shape scoresOf(Value query, Value key) {
  ArrayRef<int64_t> q = shapeOf(query);
  return {q[0], q[2], q[1], shapeOf(key)[1]};
}

/// All but the mask.
template <typename Op>
static LogicalResult verifyAttention(Op op, Value out) {
  ArrayRef<int64_t> q = shapeOf(op.getQuery()), v = shapeOf(op.getValue());
  if (q.size() != 4 || v.size() != 4)
    return op.emitOpError("expected [batch, position, head, feature] operands");
  if (v[2] < 1 || q[2] % v[2] != 0)
    return op.emitOpError("expected the value's heads to divide the query's ")
           << q[2] << ", found " << v[2];
  if (double cap = op.getSoftCap().convertToDouble();
      cap < 0 || !std::isfinite(cap))
    return op.emitOpError("expected a positive soft cap, found ") << cap;
  return success(
      succeeded(
          expectShape(op, "a key", op.getKey(), {q[0], v[1], v[2], q[3]})) &&
      succeeded(expectShape(op, "a value", op.getValue(),
                            {q[0], v[1], v[2], v[3]})) &&
      succeeded(expectShape(op, "a result", out, {q[0], q[1], q[2], v[3]})) &&
      succeeded(verifyMatrixResult(op, out)) &&
      succeeded(verifyRate(op, op.getDropout())));
}

template <typename Op>
static LogicalResult verifyFlashAttention(Op op) {
  if (failed(verifyAttention(op, op.getOut())))
    return failure();
  if (!op.getDropout().isZero() && !op.getRandomKey())
    return op.emitOpError("dropout needs a random key");
  Shape scores = scoresOf(op.getQuery(), op.getKey()), statistics = scores;
  statistics[3] =
      shapeOf(op.getStatistics()).take_back() == ArrayRef<int64_t>(1) ? 1 : 2;
  if (failed(expectShape(op, "statistics", op.getStatistics(), statistics)))
    return failure();
  if (op.getLengths() &&
      failed(expectShape(op, "lengths", op.getLengths(), {2, scores[0]})))
    return failure();
  if (!op.getMask())
    return success();
  if (op.isForCudnn())
    for (auto [dim, found, expected] : llvm::zip(
             llvm::seq(4), shapeOf(op.getMask()), MutableArrayRef(scores)))
      if (dim < 3 ? found == 1 : found > expected)
        expected = found;
  return expectShape(op, "a mask", op.getMask(), scores);
}

/// `inputs` begin with the query, the key and the value.
static LogicalResult verifyGradients(Operation *op, ValueRange inputs) {
  Shape scores = scoresOf(inputs[0], inputs[1]);
  for (auto [index, gradient] : llvm::enumerate(op->getResults()))
    if (failed(expectShape(op, "a gradient", gradient,
                           index < 3 ? shapeOf(inputs[index]) : scores)))
      return failure();
  return success();
}

LogicalResult AttentionOp::verify() {
  if (failed(verifyAttention(*this, getResult())))
    return failure();
  return getMask() ? expectShape(*this, "a mask", getMask(),
                                 scoresOf(getQuery(), getKey()))
                   : success();
}

LogicalResult AttentionGradOp::verify() {
  auto forward = getOut().getDefiningOp<AttentionOp>();
  if (!forward || forward.getNumOperands() != getNumResults())
    return emitOpError("expected the result of an amp.attention, and a "
                       "gradient for each of its operands");
  if (failed(expectShape(*this, "a result's gradient", getOutGradient(),
                         shapeOf(getOut()))))
    return failure();
  return verifyGradients(*this, forward.getOperands());
}

LogicalResult FlashAttentionOp::verify() { return verifyFlashAttention(*this); }

LogicalResult FlashAttentionGradOp::verify() {
  if (failed(verifyFlashAttention(*this)))
    return failure();
  return verifyGradients(*this, getOperands());
}

LogicalResult DropoutOp::verify() { return verifyRate(*this, getRate()); }

LogicalResult CrossEntropyOp::verify() {
  if (shapeOf(getLogits()).empty())
    return emitOpError("expected logits whose last dimension is the classes");
  if (int64_t classes = shapeOf(getLogits()).back(); classes > INT32_MAX)
    return emitOpError("expected fewer than 2^31 classes, found ") << classes;
  ArrayRef<int64_t> rows = shapeOf(getLogits()).drop_back();
  if (failed(expectShape(*this, "targets", getTargets(), rows)))
    return failure();
  return expectShape(*this, "a result", getResult(), rows);
}
