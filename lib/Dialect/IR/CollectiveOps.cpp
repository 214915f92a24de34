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
