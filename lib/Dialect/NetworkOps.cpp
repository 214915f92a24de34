// Verifiers of matrix ops and layers.

#include "Detail.h"
#include "ampc/Dialect/TensorBuilder.h"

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

template <typename Op>
static LogicalResult verifyAttention(Op op, Value out) {
  ArrayRef<int64_t> q = shapeOf(op.getQuery()), v = shapeOf(op.getValue());
  if (q.size() != 4 || v.size() != 4)
    return op.emitOpError("expected [batch, position, head, feature] operands");
  return success(
      succeeded(
          expectShape(op, "a key", op.getKey(), {q[0], v[1], q[2], q[3]})) &&
      succeeded(expectShape(op, "a value", op.getValue(),
                            {q[0], v[1], q[2], v[3]})) &&
      succeeded(expectShape(op, "a result", out, {q[0], q[1], q[2], v[3]})) &&
      (!op.getMask() || succeeded(expectShape(op, "a mask", op.getMask(),
                                              {q[0], q[2], q[1], v[1]}))) &&
      succeeded(verifyMatrixResult(op, out)) &&
      succeeded(verifyRate(op, op.getDropout())));
}

template <typename Op>
static LogicalResult verifyFlashAttention(Op op) {
  if (failed(verifyAttention(op, op.getOut())))
    return failure();
  if (!op.getDropout().isZero() && !op.getRandomKey())
    return op.emitOpError("dropout needs a random key");
  ArrayRef<int64_t> q = shapeOf(op.getQuery());
  return expectShape(op, "statistics", op.getStatistics(),
                     {q[0], q[2], q[1], 2});
}

LogicalResult AttentionOp::verify() {
  return verifyAttention(*this, getResult());
}

LogicalResult FlashAttentionOp::verify() { return verifyFlashAttention(*this); }

LogicalResult FlashAttentionGradOp::verify() {
  for (auto [gradient, operand] : llvm::zip(getResults(), getOperands()))
    if (failed(expectShape(*this, "a gradient", gradient, shapeOf(operand))))
      return failure();
  return verifyFlashAttention(*this);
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
