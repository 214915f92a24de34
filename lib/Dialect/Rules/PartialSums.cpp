#include "ampc/Dialect/Rules/PartialSums.h"

using namespace mlir;
using namespace ampc;

static constexpr int64_t kFewestBlockRows = 32, kMostBlocks = 512;

Run::Run(ArrayRef<int64_t> shape, ArrayRef<int64_t> dims) : shape(shape) {
  auto rank = int64_t(shape.size());
  auto isAmong = [&](int64_t dim) { return llvm::is_contained(dims, dim); };
  for (; begin < rank && !(isAmong(begin) && shape[begin] > 1); ++begin)
    outer *= shape[begin];
  for (end = begin; end < rank && (isAmong(end) || shape[end] == 1); ++end)
    length *= shape[end];
  inner = llvm::product_of(shape.drop_front(end));
}

Shape Run::resized(int64_t count) const {
  Shape result = shape;
  for (int64_t dim : llvm::seq(begin, end))
    result[dim] = dim == begin ? count : 1;
  return result;
}

static Tensor sumBlocksOf(Tensor source, const Run &run, int64_t blockRows) {
  int64_t blocks = llvm::divideCeilSigned(run.length, blockRows);
  // Only the very last block of an amp.block_sum may be short. With several
  // runs, each is therefore padded to whole blocks.
  if (int64_t missing = blocks * blockRows - run.length;
      missing && run.outer > 1)
    source =
        source.reshape({run.outer, run.length, run.inner}).pad(1, 0, missing);
  Tensor matrix = source.reshape({sizeOf(source) / run.inner, run.inner});
  return source.getBuilder()
      .make<BlockSumOp>(typeOf(matrix).clone({run.outer * blocks, run.inner}),
                        matrix, blockRows)
      .reshape(run.resized(blocks));
}

Tensor ampc::sumBlocks(Tensor source, const Run &run) {
  // Several runs already give several cores work, so their blocks can be
  // larger.
  constexpr int64_t kFewestRowsOfSeveral = 256, kMostExcess = 8;
  int64_t wanted =
      std::max(run.outer > 1 ? kFewestRowsOfSeveral : kFewestBlockRows,
               llvm::divideCeilSigned(run.outer * run.length, kMostBlocks));
  if (run.length <= wanted)
    return sumBlocksOf(source, run, run.length);
  if (run.outer > 1)
    for (int64_t rows : llvm::seq(wanted, wanted * kMostExcess))
      if (run.length % rows == 0)
        return sumBlocksOf(source, run, rows);
  return sumBlocksOf(source, run, wanted);
}

Tensor ampc::sumRun(Tensor source, const Run &run) {
  Tensor partial = sumBlocks(source, run);
  Run rest(shapeOf(partial), run.begin);
  return rest.length == 1 ? partial : sumBlocksOf(partial, rest, rest.length);
}
