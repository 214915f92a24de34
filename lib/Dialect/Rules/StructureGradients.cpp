// Gradient rules for views, indexing and reductions.

#include "ampc/Dialect/Rules/Adjoints.h"

using namespace mlir;
using namespace ampc;

void ReshapeOp::backpropagate(Adjoints &adjoints, Value gradient) {
  adjoints.add(getSource(),
               adjoints.builder(gradient).reshape(shapeOf(getSource())));
}

void TransposeOp::backpropagate(Adjoints &adjoints, Value gradient) {
  Shape inverse(getPermutation().size());
  for (auto [to, from] : llvm::enumerate(getPermutation()))
    inverse[from] = int64_t(to);
  adjoints.add(getSource(), adjoints.builder(gradient).transpose(inverse));
}

void BroadcastOp::backpropagate(Adjoints &adjoints, Value gradient) {
  ArrayRef<int64_t> from = shapeOf(getSource()), to = shapeOf(getResult());
  size_t added = to.size() - from.size();
  Shape repeated;
  for (auto [dim, size] : llvm::enumerate(to))
    if (dim < added || from[dim - added] != size)
      repeated.push_back(int64_t(dim));
  Tensor wide = adjoints.builder(gradient).widened();
  adjoints.add(getSource(), wide.reduce(Combiner::Sum, repeated).reshape(from));
}

void SliceOp::backpropagate(Adjoints &adjoints, Value gradient) {
  int64_t dim = getDim(), before = getStart();
  int64_t after = shapeOf(getSource())[dim] - before - shapeOf(gradient)[dim];
  adjoints.add(getSource(), adjoints.builder(gradient).pad(dim, before, after));
}

void ConcatOp::backpropagate(Adjoints &adjoints, Value gradient) {
  int64_t dim = getDim(), start = 0;
  for (Value piece : getPieces()) {
    int64_t length = shapeOf(piece)[dim];
    adjoints.add(piece, adjoints.builder(gradient).slice(dim, start, length));
    start += length;
  }
}

void GatherOp::backpropagate(Adjoints &adjoints, Value gradient) {
  TensorBuilder &b = adjoints.builder;
  Tensor updates = b(gradient).widened();
  Tensor zeros = b.constant(typeOf(getSource()).clone(b.getF32Type()), 0);
  adjoints.add(getSource(),
               b.make<ScatterAddOp>(zeros, getIndices(), updates, getDim()));
}

void ScatterAddOp::backpropagate(Adjoints &adjoints, Value gradient) {
  adjoints.add(getBase(), gradient);
  adjoints.add(getUpdates(),
               adjoints.builder.make<GatherOp>(getUpdates().getType(), gradient,
                                               getIndices(), getDim()));
}

void ReduceOp::backpropagate(Adjoints &adjoints, Value gradient) {
  TensorBuilder &b = adjoints.builder;
  Shape kept(shapeOf(getSource()));
  for (int64_t dim : getDims())
    kept[dim] = 1;
  if (getCombiner() == Combiner::Sum) {
    adjoints.add(getSource(),
                 b(gradient).reshape(kept).broadcast(shapeOf(getSource())));
    return;
  }
  Tensor wins = equal(b(getSource()), b(getResult()).reshape(kept)).widened();
  Tensor contribution = b(gradient) / wins.reduce(Combiner::Sum, getDims());
  adjoints.add(getSource(), wins * contribution.reshape(kept));
}

/// Reached only by a second derivative, through a norm's gradient.
void BlockSumOp::backpropagate(Adjoints &adjoints, Value gradient) {
  int64_t blocks = shapeOf(gradient)[0], columns = shapeOf(gradient)[1];
  auto rows = int64_t(getBlockRows());
  adjoints.add(getSource(), adjoints.builder(gradient)
                                .reshape({blocks, 1, columns})
                                .broadcast({blocks, rows, columns})
                                .reshape({blocks * rows, columns})
                                .slice(0, 0, shapeOf(getSource())[0]));
}
