// Finds attention whose keys and values were repeated for each head of a group,
// as in grouped-query attention, and removes the repetition.

#include "Patterns.h"
#include "ampc/Analysis/IndexSpace.h"

using namespace mlir;
using namespace ampc;

namespace {
/// A dense tensor that holds each element of a key or a value once.
struct Shared {
  Tensor build(TensorBuilder &b) const {
    Shape stored, permutation(order.size());
    for (auto [place, dim] : llvm::enumerate(order)) {
      stored.push_back(shape[dim]);
      permutation[dim] = int64_t(place);
    }
    return b(source).reshape(stored).transpose(permutation);
  }

  Value source;
  /// [batch, position, head, feature], and the order of those in the source.
  Shape shape, order;
};
} // namespace

static std::optional<Shared> findShared(Value operand) {
  SmallVector<Operation *> views;
  Value source = operand;
  while (isa_and_present<ReshapeOp, TransposeOp, BroadcastOp>(
             source.getDefiningOp()) &&
         sizeOf(source) == sizeOf(operand)) {
    views.push_back(source.getDefiningOp());
    source = views.back()->getOperand(0);
  }
  Shape shape(shapeOf(operand));
  int64_t groupSize = sizeOf(operand) / sizeOf(source);
  if (groupSize == 1 || shape[2] % groupSize != 0)
    return std::nullopt;
  shape[2] /= groupSize;

  IndexSpace space(operand.getContext(),
                   {shape[0], shape[1], shape[2], groupSize, shape[3]});
  AffineExpr index = space.flat();
  for (Operation *view : views)
    index = space.throughView(view, index);
  LinearForm form(index);
  Shape strides, order{0, 1, 2, 3};
  for (unsigned dim : {0, 1, 2, 4})
    strides.push_back(form.factorOf(space.dim(dim)));
  llvm::sort(order, [&](int64_t lhs, int64_t rhs) {
    return strides[lhs] > strides[rhs];
  });
  // Every dimension must step densely through the source, and nothing else may.
  int64_t dense = 1;
  for (int64_t dim : llvm::reverse(order)) {
    if (shape[dim] > 1 && strides[dim] != dense)
      return std::nullopt;
    dense *= shape[dim];
  }
  if (int64_t(form.terms.size()) != 4 - llvm::count(shape, 1))
    return std::nullopt;
  return Shared{source, shape, order};
}

LogicalResult ampc::shareHeads(AttentionOp op, PatternRewriter &rewriter) {
  std::optional<Shared> key = findShared(op.getKey());
  std::optional<Shared> value = findShared(op.getValue());
  if (!key || !value || key->shape[2] != value->shape[2])
    return failure();
  PatternBuilder b(op, rewriter);
  Value sharedKey = key->build(b), sharedValue = value->build(b);
  rewriter.modifyOpInPlace(op, [&] {
    op.getKeyMutable().assign(sharedKey);
    op.getValueMutable().assign(sharedValue);
  });
  return success();
}
