// Verifiers of recurrent layers and of loops.

#include "Detail.h"
#include "ampc/Dialect/Builders/TensorBuilder.h"

using namespace mlir;
using namespace ampc;

static LogicalResult verifyOperandKinds(RnnOp op) {
  if (shapeOf(op.getInput()).size() != 3)
    return op.emitOpError("expected an input of [time, batch, feature]");
  size_t states = op.getCell() == Cell::LSTM ? 2 : 1;
  if (op.getInitialStates().size() != states)
    return op.emitOpError("expected ") << states << " initial states, found "
                                       << op.getInitialStates().size();
  if (!llvm::equal(op.getInitialStates().getTypes(),
                   op.getFinalStates().getTypes()))
    return op.emitOpError("expected a final state like each initial one");
  for (Value state : op.getInitialStates())
    if (shapeOf(state).size() != 2)
      return op.emitOpError("expected states of [batch, feature]");

  Type operands = elementOf(op.getInput());
  if (Value projection = op.getProjection();
      projection &&
      (op.getCell() != Cell::LSTM || elementOf(projection) != operands))
    return op.emitOpError("expected a projection only in an LSTM, and of ")
           << operands;
  if (Type output = elementOf(op.getOutput());
      output != operands && !output.isF32())
    return op.emitOpError("expected an output of f32 or ")
           << operands << ", found " << output;
  return success();
}

LogicalResult RnnOp::verify() {
  if (failed(verifyOperandKinds(*this)))
    return failure();
  ArrayRef<int64_t> input = shapeOf(getInput());
  Value hidden = getInitialStates().front(), cell = getInitialStates().back();
  int64_t units = shapeOf(cell)[1], rows = getNumGates() * units;
  int64_t width = getProjection() ? shapeOf(hidden)[1] : units;
  auto fits = [&](StringRef what, Value value, ArrayRef<int64_t> shape) {
    return !value || succeeded(expectShape(*this, what, value, shape));
  };
  return success(fits("a hidden state", hidden, {input[1], width}) &&
                 fits("a cell state", cell, {input[1], units}) &&
                 fits("an input weight", getInputWeight(), {rows, input[2]}) &&
                 fits("a hidden weight", getHiddenWeight(), {rows, width}) &&
                 fits("a projection", getProjection(), {width, units}) &&
                 fits("an input bias", getInputBias(), {rows}) &&
                 fits("a hidden bias", getHiddenBias(), {rows}) &&
                 fits("lengths", getLengths(), {input[1]}) &&
                 fits("an output", getOutput(), {input[0], input[1], width}));
}

static LogicalResult expectType(LoopOp op, StringRef what, Value value,
                                Type expected) {
  if (value.getType() == expected)
    return success();
  return op.emitOpError("expected ")
         << what << " of " << expected << ", found " << value.getType();
}

static LogicalResult expectStack(LoopOp op, StringRef what, Value stack,
                                 Value position, int64_t count) {
  Shape shape{count};
  llvm::append_range(shape, shapeOf(position));
  if (failed(expectType(op, what, stack, typeOf(position).clone(shape))))
    return failure();
  if (bytesOf(position) % LoopOp::kAlignment == 0)
    return success();
  return op.emitOpError("expected positions of a multiple of ")
         << LoopOp::kAlignment << " bytes, found " << bytesOf(position);
}

LogicalResult LoopOp::verifyRegions() {
  Block &body = *getBody();
  auto yield = dyn_cast<YieldOp>(body.back());
  size_t carried = getInitial().size();
  if (body.getNumArguments() != getNumOperands() ||
      !llvm::all_of(body.getArgumentTypes(), llvm::IsaPred<RankedTensorType>))
    return emitOpError("expected a body with a tensor for each operand");
  if (!yield || yield.getNumOperands() != getNumResults() ||
      getNumResults() < carried)
    return emitOpError("expected a result for each carried value, and an "
                       "amp.yield of a value for each result");

  auto count = int64_t(getCount());
  for (auto [i, operand, argument] :
       llvm::enumerate(getOperands(), body.getArguments())) {
    bool isSequence = i >= carried && i < carried + getSequences().size();
    if (failed(isSequence
                   ? expectStack(*this, "a sequence", operand, argument, count)
                   : expectType(*this, "an argument", argument,
                                operand.getType())))
      return failure();
  }
  for (auto [i, result, value] :
       llvm::enumerate(getResults(), yield.getValues())) {
    if (i < carried && failed(expectType(*this, "a next value", value,
                                         getInitial()[i].getType())))
      return failure();
    if (!isOverwritten(i) && failed(expectStack(*this, "a result", result,
                                                value, count + (i < carried))))
      return failure();
  }
  return success();
}

LogicalResult JoinOp::verify() {
  if (getPieces().empty() || shapeOf(getPieces().front()).size() != 2)
    return emitOpError("expected matrices to join");
  // No point of its kernel holds just one element for another root to read.
  if (!llvm::all_of(getResult().getUsers(), llvm::IsaPred<YieldOp>))
    return emitOpError("may only be yielded");
  ArrayRef<int64_t> piece = shapeOf(getPieces().front());
  return expectShape(*this, "a result", getResult(),
                     {piece[0], piece[1] * int64_t(getPieces().size())});
}
