#include "Shards.h"

#include "Buckets.h"

using namespace mlir;
using namespace ampc;

static Shape withSize(Type type, int64_t dim, int64_t size) {
  Shape shape(cast<ShapedType>(type).getShape());
  shape[dim] = size;
  return shape;
}

/// Swaps the first two dimensions of the tensor, seen as `first` by `second` by
/// the rest.
static Tensor swapped(Tensor tensor, int64_t first, int64_t second) {
  if (first == 1 || second == 1)
    return tensor;
  return tensor.reshape({first, second, sizeOf(tensor) / (first * second)})
      .transpose({1, 0, 2});
}

std::optional<Shards::Cut> Shards::cutOf(Type whole) const {
  int64_t outer = 1;
  for (auto [dim, size] : llvm::enumerate(cast<ShapedType>(whole).getShape())) {
    int64_t chunk = llvm::divideCeilSigned(size, ranks);
    if (isSharded() && (ranks - 1) * chunk < size)
      return Cut{int64_t(dim), outer, size, chunk,
                 std::min(chunk, size - rank * chunk)};
    outer *= size;
  }
  return std::nullopt;
}

Shards::Cut Shards::requireCut(Type whole) const {
  std::optional<Cut> cut = cutOf(whole);
  assertThat(cut.has_value(), "ranks exchange only what they split");
  return cut.value_or(Cut{});
}

RankedTensorType Shards::partOf(Type whole) const {
  auto type = cast<RankedTensorType>(whole);
  std::optional<Cut> cut = cutOf(whole);
  return cut ? type.clone(withSize(whole, cut->dim, cut->own)) : type;
}

Tensor Shards::partOf(Tensor whole) const {
  std::optional<Cut> cut = cutOf(whole.getType());
  return cut ? whole.slice(cut->dim, rank * cut->chunk, cut->own) : whole;
}

SmallVector<Tensor> Shards::reduceScatter(TensorBuilder &b,
                                          ArrayRef<Tensor> wholes) const {
  SmallVector<Tensor> sources;
  for (Tensor whole : wholes) {
    Cut cut = requireCut(whole.getType());
    Tensor even = whole.pad(cut.dim, 0, ranks * cut.chunk - cut.size);
    sources.push_back(
        swapped(even, cut.outer, ranks).reshape({ranks, sizeOf(even) / ranks}));
  }
  SmallVector<Tensor> parts = exchangeInBuckets(b, Exchange::Reduce_Scatter,
                                                sources, ranks, bucketBytes);
  for (auto [part, whole] : llvm::zip(parts, wholes)) {
    Cut cut = requireCut(whole.getType());
    part = part.reshape(withSize(whole.getType(), cut.dim, cut.chunk))
               .slice(cut.dim, 0, cut.own);
  }
  return parts;
}

SmallVector<Tensor> Shards::allGather(TensorBuilder &b, ArrayRef<Tensor> parts,
                                      TypeRange wholes,
                                      Operation *earliest) const {
  SmallVector<Tensor> sources;
  for (auto [part, whole] : llvm::zip_equal(parts, wholes)) {
    Cut cut = requireCut(whole);
    Tensor even = part.pad(cut.dim, 0, cut.chunk - cut.own);
    sources.push_back(even.reshape({sizeOf(even)}));
  }
  SmallVector<Tensor> gathered = exchangeInBuckets(
      b, Exchange::All_Gather, sources, ranks, bucketBytes, earliest);
  for (auto [tensor, whole] : llvm::zip(gathered, wholes)) {
    Cut cut = requireCut(whole);
    tensor = swapped(tensor, ranks, cut.outer)
                 .reshape(withSize(whole, cut.dim, ranks * cut.chunk))
                 .slice(cut.dim, 0, cut.size);
  }
  return gathered;
}
