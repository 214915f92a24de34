#include "ampc/Dialect/Rules/Adjoints.h"

using namespace mlir;
using namespace ampc;

Value SumRanksOp::decompose(TensorBuilder &b) {
  auto start = StartSumOp::create(b, ValueRange(getSource()));
  return FinishSumOp::create(b, start.getSums()).getResult(0);
}

void SumRanksOp::backpropagate(Adjoints &adjoints, Value gradient) {
  adjoints.add(getSource(), adjoints.builder.make<SumRanksOp>(gradient));
}

StartSumOp FinishSumOp::getStart() {
  return getPieces().front().getDefiningOp<StartSumOp>();
}

LogicalResult FinishSumOp::verify() {
  if (getPieces().empty() || !getStart() ||
      !llvm::equal(getPieces(), getStart().getSums()) ||
      !llvm::all_of(getPieces(), [](Value piece) { return piece.hasOneUse(); }))
    return emitOpError("expected to be the only user of all the results of "
                       "one amp.start_sum, in order");
  return success();
}

LogicalResult StartExchangeOp::verify() {
  bool gathers = getKind() == Exchange::All_Gather;
  auto fit = [&](Value source, Value pending) {
    Value whole = gathers ? pending : source, part = gathers ? source : pending;
    return shapeOf(whole).size() == 2 &&
           shapeOf(whole).drop_front() == shapeOf(part) &&
           elementOf(whole) == elementOf(part) &&
           (gathers || elementOf(part).isF32());
  };
  if (getSources().empty() || !llvm::equal(getSources(), getPending(), fit))
    return emitOpError("expected each part to be a row of its whole, and what "
                       "is summed to be f32");
  return success();
}

StartExchangeOp FinishExchangeOp::getStart() {
  return getPending().front().getDefiningOp<StartExchangeOp>();
}

LogicalResult FinishExchangeOp::verify() {
  if (getPending().empty() || !getStart() ||
      !llvm::equal(getPending(), getStart().getPending()) ||
      getPending().getTypes() != getReceived().getTypes() ||
      !llvm::all_of(getPending(), [](Value each) { return each.hasOneUse(); }))
    return emitOpError("expected to be the only user of all the results of "
                       "one amp.start_exchange, in order");
  return success();
}
