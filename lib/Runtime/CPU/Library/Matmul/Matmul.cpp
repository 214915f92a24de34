// A matmul as single-threaded oneDNN products over cache-sized blocks.
//
// A product is fast only on dense operands of a type that the CPU multiplies,
// and fastest on a packed right operand. So one copy of each block does
// whatever transposing, widening and packing it needs.

#include "Blocking.h"
#include "IntegerProduct.h"
#include "Library/PrimitiveCache.h"
#include "MatmulOperand.h"

namespace ampc::runtime::cpu {
namespace {

/// A block's position along the batch and each `Axis`.
struct Block {
  int64_t batch = 0, row = 0, column = 0, depth = 0;
};

class MatmulOperation final : public Operation {
public:
  MatmulOperation(const Matmul &matmul, PrimitiveCache &cache, bool keepsRhs)
      : lhs(matmul.lhs, matmul.m, matmul.k),
        rhs(matmul.rhs, matmul.k, matmul.n, matmul.lhs.type),
        out(matmul.out, matmul.m, matmul.n), batch(matmul.batch),
        rhsBatch(matmul.rhs.strides[0] == 0 ? 1 : batch),
        type(computeType(matmul.lhs.type)),
        blocking(chooseBlocking(matmul, cache.workers(), keepsRhs)),
        keepsRhs(keepsRhs), accumulates(matmul.accumulates),
        readsInPlace(lhs.isDense() && matmul.lhs.type == type &&
                     depth.isWhole()),
        packedBytes(roundUp(packedShape({}).bytes(), 64)) {
    prepareProducts(cache, blocking.writesInPlace ? matmul.out.type : AMPC_F32);
    if (!readsInPlace)
      lhsOffset = scratch.add(rows.block * depth.block * byteWidth(type));
    if (!blocking.writesInPlace)
      outOffset = scratch.add(rows.block * columns.block * sizeof(float));
    if (blocking.sharesRhs)
      sharedBytes = rhsBlocks() * packedBytes;
    else
      rhsOffset = scratch.add(packedBytes);
    libraryOffset = scratch.add(cache.scratchBytes());
  }

  size_t workspaceBytes() const override {
    return sharedBytes + blocking.workers * scratch.bytes;
  }

  bool isParallel() const override { return blocking.workers > 1; }

  void enterLoop(const Frame &frame) override {
    if (keepsRhs)
      packSharedRhs(frame);
  }

  void run(const Frame &frame) override {
    if (blocking.sharesRhs && !keepsRhs)
      packSharedRhs(frame);
    int64_t perMatrix = rows.blocks() * columns.blocks();
    frame.team.forEachTask(
        batch * perMatrix, blocking.workers, [&](int64_t task, int worker) {
          Block block{task / perMatrix, task % perMatrix / columns.blocks(),
                      task % columns.blocks()};
          computeBlock(frame, block, worker);
        });
  }

private:
  /// The product for a block. Blocks differ only in which of their sides are
  /// the last, and so may be shorter, and in whether they add to earlier ones.
  const Product *&productOf(Block block) {
    auto isLast = [](Axis axis, int64_t i) { return i + 1 == axis.blocks(); };
    return products[isLast(rows, block.row)][isLast(columns, block.column)]
                   [isLast(depth, block.depth)][block.depth > 0];
  }

  void prepareProducts(PrimitiveCache &cache, ampc_type outType) {
    for (int64_t row : {int64_t(0), rows.blocks() - 1})
      for (int64_t column : {int64_t(0), columns.blocks() - 1})
        for (int64_t step = 0; step < depth.blocks(); ++step)
          productOf({0, row, column, step}) =
              &cache.get({.m = rows.length(row),
                          .n = columns.length(column),
                          .k = depth.length(step),
                          .type = type,
                          .outType = outType,
                          .rhs = Layout::Packed,
                          .accumulates = accumulates || step > 0});
  }

  int64_t rhsBlocks() const {
    return rhsBatch * columns.blocks() * depth.blocks();
  }

  PackedMatrix packedShape(Block block) const {
    return {depth.length(block.depth), columns.length(block.column), type};
  }

  Matrix rhsSource(const Frame &frame, Block block) const {
    return rhs.get(frame, block.batch)
        .from(depth.begin(block.depth), columns.begin(block.column));
  }

  void packSharedRhs(const Frame &frame) const {
    int64_t slabs = packedShape({}).slabs(rhs.isRowMajor());
    frame.team.forEachTask(
        rhsBlocks() * slabs, blocking.workers, [&](int64_t task, int) {
          int64_t index = task / slabs, slab = task % slabs;
          Block block{.batch = index / depth.blocks() / columns.blocks(),
                      .column = index / depth.blocks() % columns.blocks(),
                      .depth = index % depth.blocks()};
          PackedMatrix shape = packedShape(block);
          if (slab < shape.slabs(rhs.isRowMajor()))
            shape.packSlab(rhsSource(frame, block),
                           frame.workspace + index * packedBytes, slab);
        });
  }

  const std::byte *packedRhs(const Frame &frame, Block block,
                             std::byte *buffer) const {
    if (blocking.sharesRhs) {
      int64_t strip = block.batch % rhsBatch * columns.blocks() + block.column;
      return frame.workspace +
             (strip * depth.blocks() + block.depth) * packedBytes;
    }
    packedShape(block).pack(rhsSource(frame, block), buffer);
    return buffer;
  }

  const std::byte *denseLhs(const Frame &frame, Block block,
                            std::byte *buffer) const {
    Matrix source = lhs.get(frame, block.batch)
                        .from(rows.begin(block.row), depth.begin(block.depth));
    if (readsInPlace)
      return source.data;
    int64_t length = depth.length(block.depth);
    copyMatrix(source, {buffer, type, length}, rows.length(block.row), length);
    return buffer;
  }

  void computeBlock(const Frame &frame, Block block, int worker) {
    std::byte *own = frame.workspace + sharedBytes + worker * scratch.bytes;
    Matrix result =
        out.get(frame, block.batch)
            .from(rows.begin(block.row), columns.begin(block.column));
    std::byte *sums = blocking.writesInPlace ? result.data : own + outOffset;
    int64_t height = rows.length(block.row),
            width = columns.length(block.column);
    if (accumulates && !blocking.writesInPlace)
      copyMatrix(result, {sums, AMPC_F32, width}, height, width);
    for (; block.depth < depth.blocks(); ++block.depth)
      productOf(block)->run({worker, own + libraryOffset},
                            denseLhs(frame, block, own + lhsOffset),
                            packedRhs(frame, block, own + rhsOffset), sums);
    if (!blocking.writesInPlace)
      copyMatrix({sums, AMPC_F32, width}, result, height, width);
  }

  MatmulOperand lhs, rhs, out;
  int64_t batch, rhsBatch;
  ampc_type type;
  Blocking blocking;
  const Axis &rows = blocking.rows, &columns = blocking.columns,
             &depth = blocking.depth;
  bool keepsRhs, accumulates, readsInPlace;
  const Product *products[2][2][2][2] = {};

  // The workspace holds the shared right operand, then each worker's scratch.
  int64_t packedBytes, sharedBytes = 0;
  ScratchLayout scratch;
  int64_t lhsOffset = 0, rhsOffset = 0, outOffset = 0, libraryOffset = 0;
};

} // namespace

std::unique_ptr<Operation> prepareMatmul(const Matmul &matmul,
                                         PrimitiveCache &cache, bool keepsRhs) {
  if (matmul.bias || matmul.beforeGelu)
    throw Error("a matmul on the CPU cannot have an epilogue");
  if (usesRegisterProducts() ||
      gainsFromIntegers(matmul.lhs.type, sizesOf(matmul), keepsRhs))
    return prepareRegisterMatmul(matmul, cache.workers(), keepsRhs);
  return std::make_unique<MatmulOperation>(matmul, cache, keepsRhs);
}

} // namespace ampc::runtime::cpu
