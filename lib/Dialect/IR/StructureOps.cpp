// Verifiers and folders of views, indexing and reductions.

#include "Detail.h"
#include "Rules/Picking.h"

using namespace mlir;
using namespace ampc;

LogicalResult ampc::expectShape(Operation *op, StringRef what, Value value,
                                ArrayRef<int64_t> expected) {
  if (shapeOf(value) == expected)
    return success();
  return op->emitOpError("expected ") << what << " of shape [" << expected
                                      << "], found [" << shapeOf(value) << "]";
}

LogicalResult ampc::verifyDim(Operation *op, int64_t dim, Value tensor) {
  if (dim >= 0 && dim < typeOf(tensor).getRank())
    return success();
  return op->emitOpError("dimension ")
         << dim << " is out of range for " << tensor.getType();
}

LogicalResult ampc::expectAlike(Operation *op, StringRef what, Value value,
                                Value like, int64_t dim) {
  if (failed(verifyDim(op, dim, like)) || failed(verifyDim(op, dim, value)))
    return failure();
  Shape expected(shapeOf(like));
  expected[dim] = shapeOf(value)[dim];
  return expectShape(op, what, value, expected);
}

/// Any view of a splat is a splat.
static OpFoldResult foldSplat(Attribute source, RankedTensorType type) {
  if (auto splat = dyn_cast_if_present<SplatElementsAttr>(source))
    return splat.resizeSplat(type);
  return {};
}

/// For a view that its result type alone describes, and that so absorbs another
/// of its kind.
template <typename Op>
static OpFoldResult foldChain(Op op, Attribute source) {
  if (op.getSource().getType() == op.getType())
    return op.getSource();
  auto inner = op.getSource().template getDefiningOp<Op>();
  if (!inner)
    return foldSplat(source, op.getType());
  if (inner.getSource().getType() == op.getType())
    return inner.getSource();
  op.getSourceMutable().assign(inner.getSource());
  return op.getResult();
}

LogicalResult ReshapeOp::verify() {
  if (sizeOf(getSource()) == sizeOf(getResult()))
    return success();
  return emitOpError("expected a result of ")
         << sizeOf(getSource()) << " elements, found " << sizeOf(getResult());
}

OpFoldResult ReshapeOp::fold(FoldAdaptor adaptor) {
  return foldChain(*this, adaptor.getSource());
}

LogicalResult TransposeOp::verify() {
  ArrayRef<int64_t> source = shapeOf(getSource());
  if (!llvm::equal(llvm::seq<int64_t>(source.size()), [&] {
        Shape sorted(getPermutation());
        llvm::sort(sorted);
        return sorted;
      }()))
    return emitOpError("expected a permutation of ")
           << source.size() << " dimensions, found [" << getPermutation()
           << "]";
  Shape expected;
  for (int64_t dim : getPermutation())
    expected.push_back(source[dim]);
  return expectShape(*this, "a result", getResult(), expected);
}

OpFoldResult TransposeOp::fold(FoldAdaptor adaptor) {
  if (llvm::is_sorted(getPermutation()))
    return getSource();
  auto inner = getSource().getDefiningOp<TransposeOp>();
  if (!inner)
    return foldSplat(adaptor.getSource(), getType());
  Shape composed;
  for (int64_t dim : getPermutation())
    composed.push_back(inner.getPermutation()[dim]);
  if (llvm::is_sorted(composed))
    return inner.getSource();
  setPermutation(composed);
  getSourceMutable().assign(inner.getSource());
  return getResult();
}

LogicalResult BroadcastOp::verify() {
  ArrayRef<int64_t> from = shapeOf(getSource()), to = shapeOf(getResult());
  auto stretches = [](int64_t from, int64_t to) {
    return from == to || from == 1;
  };
  if (from.size() <= to.size() &&
      std::equal(from.rbegin(), from.rend(), to.rbegin(), stretches))
    return success();
  return emitOpError("cannot broadcast [") << from << "] to [" << to << "]";
}

OpFoldResult BroadcastOp::fold(FoldAdaptor adaptor) {
  return foldChain(*this, adaptor.getSource());
}

LogicalResult SliceOp::verify() {
  if (failed(
          expectAlike(*this, "a result", getResult(), getSource(), getDim())))
    return failure();
  int64_t start = getStart(), length = shapeOf(getResult())[getDim()];
  int64_t available = shapeOf(getSource())[getDim()];
  if (start >= 0 && start <= available - length)
    return success();
  return emitOpError() << length << " positions from " << start
                       << " do not fit in " << available;
}

OpFoldResult SliceOp::fold(FoldAdaptor adaptor) {
  if (getSource().getType() == getType())
    return getSource();
  auto concat = getSource().getDefiningOp<ConcatOp>();
  if (!concat || concat.getDim() != getDim())
    return foldSplat(adaptor.getSource(), getType());
  uint64_t start = 0;
  for (Value piece : concat.getPieces()) {
    if (start == getStart() && piece.getType() == getType())
      return piece;
    start += shapeOf(piece)[getDim()];
  }
  return {};
}

LogicalResult ConcatOp::verify() {
  int64_t length = 0;
  for (Value piece : getPieces()) {
    if (failed(expectAlike(*this, "a piece", piece, getResult(), getDim())))
      return failure();
    length += shapeOf(piece)[getDim()];
  }
  Shape expected(shapeOf(getResult()));
  expected[getDim()] = length;
  return expectShape(*this, "a result", getResult(), expected);
}

OpFoldResult ConcatOp::fold(FoldAdaptor) {
  if (getPieces().size() == 1)
    return getPieces().front();
  return {};
}

LogicalResult IotaOp::verify() {
  return verifyDim(*this, getDim(), getResult());
}

LogicalResult GatherOp::verify() {
  return expectAlike(*this, "indices", getIndices(), getSource(), getDim());
}

LogicalResult ScatterAddOp::verify() {
  return expectAlike(*this, "indices", getIndices(), getBase(), getDim());
}

LogicalResult ScatterReduceOp::verify() {
  return expectAlike(*this, "indices", getIndices(), getBase(), getDim());
}

LogicalResult ScatterCombineOp::verify() {
  return expectAlike(*this, "indices", getIndices(), getBase(), getDim());
}

LogicalResult ReduceOp::verify() {
  ArrayRef<int64_t> dims = getDims();
  if (std::ranges::adjacent_find(dims, std::greater_equal()) != dims.end())
    return emitOpError("expected ascending dimensions, found [") << dims << "]";
  Shape expected(shapeOf(getSource()));
  for (int64_t dim : llvm::reverse(dims)) {
    if (failed(verifyDim(*this, dim, getSource())))
      return failure();
    expected.erase(expected.begin() + dim);
  }
  return expectShape(*this, "a result", getResult(), expected);
}

OpFoldResult ReduceOp::fold(FoldAdaptor) {
  if (getDims().empty())
    return getSource();
  return {};
}

LogicalResult BlockSumOp::verify() {
  ArrayRef<int64_t> source = shapeOf(getSource());
  if (source.size() != 2)
    return emitOpError("expected a matrix, found ") << getSource().getType();
  return expectShape(
      *this, "a result", getResult(),
      {llvm::divideCeilSigned(source[0], int64_t(getBlockRows())), source[1]});
}
