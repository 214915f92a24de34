#include "RowWise.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace ampc;

size_t Rows::leadingDims(Value value) const {
  int64_t product = 1;
  for (auto [dim, size] : llvm::enumerate(shapeOf(value))) {
    product *= size;
    if (product == count)
      return dim + 1;
  }
  return 0;
}

bool Rows::isLong(Value value) const {
  constexpr int64_t kShortestShare = 8;
  int64_t length = sizeOf(value) / count;
  return length > 1 && length * kShortestShare >= classes;
}

bool Rows::isMap(Operation *op) const {
  size_t leading = leadingDims(op->getResult(0));
  if (leading == 0)
    return false;
  return llvm::TypeSwitch<Operation *, bool>(op)
      .Case<arith::ConstantOp>(
          [](auto known) { return isa<SplatElementsAttr>(known.getValue()); })
      .Case<BroadcastOp, IotaOp, DetachOp, CrossEntropyOp, SigmoidOp>(
          [](auto) { return true; })
      .Case<SoftmaxOp, LogSoftmaxOp, LayerNormOp>(
          [&](auto known) { return !shapeOfRow(known).empty(); })
      .Case<SliceOp, ConcatOp, GatherOp, ScatterAddOp>(
          [&](auto known) { return known.getDim() >= leading; })
      .Case([&](ReshapeOp view) { return leadingDims(view.getSource()) > 0; })
      .Case([&](MatmulOp product) { return shapeOf(product).size() == 2; })
      .Default([](Operation *other) {
        return other->hasTrait<OpTrait::Elementwise>();
      });
}

Rows::Kind Rows::kindOfReduction(ReduceOp op) const {
  size_t leading = leadingDims(op.getSource());
  if (leading == 0)
    return Kind::Whole;
  // Indexed by whether the dimension lies within a row.
  bool keeps[2] = {}, reduces[2] = {};
  for (auto [dim, size] : llvm::enumerate(shapeOf(op.getSource())))
    if (size > 1)
      (llvm::is_contained(op.getDims(), int64_t(dim)) ? reduces
                                                      : keeps)[dim >= leading] =
          true;
  if (!reduces[0])
    return Kind::Map;
  if (!keeps[1])
    return Kind::Total;
  bool sumsColumns =
      !keeps[0] && !reduces[1] && op.getCombiner() == Combiner::Sum;
  return sumsColumns ? Kind::Sum : Kind::Whole;
}

bool Rows::sumsOverRows(Operation *op) const {
  auto product = dyn_cast<MatmulOp>(op);
  auto transpose =
      product ? product.getLhs().getDefiningOp<TransposeOp>() : nullptr;
  return transpose && transpose.getPermutation() == ArrayRef<int64_t>{1, 0} &&
         shapeOf(product.getRhs())[0] == count &&
         !product.getRhs().getDefiningOp<TransposeOp>();
}

Rows::Kind Rows::kindOf(Operation *op) const {
  if (op->getNumResults() != 1)
    return Kind::Whole;
  if (auto reduction = dyn_cast<ReduceOp>(op))
    return kindOfReduction(reduction);
  if (sumsOverRows(op))
    return Kind::Sum;
  if (isa<TransposeOp>(op) &&
      llvm::all_of(op->getUsers(),
                   [&](Operation *user) { return sumsOverRows(user); }))
    return Kind::Transpose;
  bool isColumn = isa<MatmulOp>(op) && leadingDims(op->getResult(0)) != 1;
  return !isColumn && isMap(op) ? Kind::Map : Kind::Whole;
}

bool Rows::readsInChunks(OpOperand &operand) const {
  Operation *op = operand.getOwner();
  Kind kind = kindOf(op);
  if (kind != Kind::Map)
    return kind != Kind::Whole;
  if (isa<MatmulOp>(op))
    return operand.getOperandNumber() == 0;
  if (!isa<BroadcastOp>(op))
    return true;
  Value result = op->getResult(0);
  ArrayRef<int64_t> source = shapeOf(operand.get());
  size_t within = std::min(source.size(), shapeOfRow(result).size());
  return llvm::product_of(source.drop_back(within)) == count;
}
