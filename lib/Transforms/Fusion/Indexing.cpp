#include "Indexing.h"

using namespace mlir;
using namespace ampc;

std::optional<Grid> ampc::requiredGrid(Value root) {
  Operation *op = root.getDefiningOp();
  if (isa<ReduceOp, BlockSumOp, JoinOp>(op)) {
    ArrayRef<int64_t> matrix = shapeOf(op->getOperand(0));
    return Grid{matrix[0], matrix[1]};
  }
  if (auto scatter = dyn_cast<Scatter>(op)) {
    int64_t rows = shapeOf(scatter.getUpdates())[scatter.getDim()];
    return Grid{rows, sizeOf(scatter.getUpdates()) / rows};
  }
  return std::nullopt;
}

Value ampc::unpadded(Value root, Grid grid) {
  constexpr int64_t kMostPadding = 7;
  auto concat = root.getDefiningOp<ConcatOp>();
  if (!concat || concat.getPieces().size() != 2 ||
      int64_t(concat.getDim()) != typeOf(root).getRank() - 1)
    return {};
  Value rows = concat.getPieces()[0], padding = concat.getPieces()[1];
  // A grid of one column is left out: codegen recognises padding by another
  // write to the same buffer that depends on the column.
  bool fits = sizeOf(rows) == grid.points() && grid.columns > 1 &&
              shapeOf(rows).back() == grid.columns &&
              shapeOf(padding).back() <= kMostPadding &&
              isa<FloatType>(elementOf(root)) &&
              padding.getDefiningOp<arith::ConstantOp>();
  return fits ? rows : Value();
}

AffineExpr GridSpace::positionOf(Value root) const {
  if (unpadded(root, grid))
    return dim(0) * shapeOf(root).back() + dim(1);
  return sizeOf(root) == grid.points() ? flat() : dim(0);
}

SplitIndex GridSpace::scatterPoint(Scatter scatter) const {
  int64_t innerSize = llvm::product_of(
      shapeOf(scatter.getBase()).drop_front(scatter.getDim() + 1));
  auto [outer, inner] = divide(dim(1), innerSize);
  return {outer, dim(0), inner, innerSize};
}

AffineExpr GridSpace::startOf(Value root) const {
  if (auto scatter = root.getDefiningOp<Scatter>())
    return join(scatterPoint(scatter), dim(0), grid.rows);
  return requiredGrid(root) ? flat() : positionOf(root);
}

SmallVector<GridSpace::Piece>
GridSpace::piecesAt(ConcatOp concat, const SplitIndex &point) const {
  auto [low, high] = range(point.along);
  SmallVector<Piece> pieces;
  int64_t end = 0;
  for (Value value : concat.getPieces()) {
    int64_t start = end, length = shapeOf(value)[concat.getDim()];
    end += length;
    if (high < start || low >= end)
      continue;
    AffineExpr along = length == 1 ? point.along * 0 : point.along - start;
    Piece &piece = pieces.emplace_back(
        Piece{value, join(point, along, length), std::nullopt, std::nullopt});
    if (low < start)
      piece.from = start;
    if (high >= end)
      piece.below = end;
  }
  return pieces;
}

Footprint::Footprint(const StoredValues &stored, ArrayRef<Value> roots,
                     Grid grid)
    : space(roots.front().getContext(), grid), stored(stored) {
  for (Value root : roots) {
    if (Value rows = unpadded(root, grid)) {
      visit(rows, space.flat());
      visit(root.getDefiningOp()->getOperand(1), space.flat() * 0);
    } else {
      expand(root.getDefiningOp(), space.startOf(root));
    }
  }
}

void Footprint::visit(Value value, AffineExpr index) {
  if (sizeOf(value) == 1)
    index = index * 0;
  if (!visited.insert({value, index}).second)
    return;
  if (stored.contains(value))
    reads.emplace_back(value, index);
  else
    expand(value.getDefiningOp(), index);
}

void Footprint::expand(Operation *op, AffineExpr index) {
  ArrayRef<int64_t> shape = shapeOf(op->getResult(0));
  if (isa<TransposeOp, BroadcastOp, SliceOp, ConcatOp, GatherOp, IotaOp>(op))
    reindexed.push_back(op->getResult(0));

  if (isView(op)) {
    visit(op->getOperand(0), space.throughView(op, index));
  } else if (auto concat = dyn_cast<ConcatOp>(op)) {
    SplitIndex point = space.split(index, shape, concat.getDim());
    positions.push_back(point.along);
    for (const GridSpace::Piece &piece : space.piecesAt(concat, point))
      visit(piece.value, piece.index);
  } else if (auto gather = dyn_cast<GatherOp>(op)) {
    visit(gather.getIndices(), index);
    int64_t length = shapeOf(gather.getSource())[gather.getDim()];
    visit(gather.getSource(),
          space.join(space.split(index, shape, gather.getDim()),
                     space.addSymbol(length), length));
  } else if (auto iota = dyn_cast<IotaOp>(op)) {
    positions.push_back(space.split(index, shape, iota.getDim()).along);
  } else {
    // A scatter's base is an operand of the launch, and the kernel does not
    // read it.
    for (Value operand : op->getOperands().drop_front(isa<Scatter>(op)))
      visit(operand, index);
  }
}
