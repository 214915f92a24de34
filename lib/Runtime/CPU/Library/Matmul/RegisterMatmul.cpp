// A matmul made of register products.
//
// A task keeps a block of the left operand in L2, and multiplies it by narrow
// strips of the right operand. Each strip is packed just before its product,
// and that product prefetches the next strip. So the copies seldom wait for
// memory, and need little scratch space.

#include "Blocking.h"
#include "MatmulOperand.h"
#include "RegisterProduct.h"

#include <limits>

namespace ampc::runtime::cpu {
namespace {

/// A panel of the right operand stays in L1, and a block of the left in L2.
constexpr int64_t kMostDepth = 256, kMostRows = 264;
constexpr int64_t kMostColumns = 1024, kStripColumns = 64;
constexpr int64_t kFloatBytes = sizeof(float);

/// Chooses the blocks that finish soonest. The cost counts multiply-adds and
/// copies, since the products themselves seldom read an operand from memory.
Blocking chooseBlocks(const Matmul &matmul, int workers, bool keepsRhs) {
  // Counted in multiply-adds.
  constexpr double kCopyCost = 12, kTaskCost = 1e4;
  Blocking best{.rows = {},
                .columns = {},
                .depth =
                    divide(matmul.k, ceilDiv(matmul.k, kMostDepth), kLanes),
                .workers = workers,
                .sharesRhs = keepsRhs,
                .writesInPlace = matmul.out.type == AMPC_F32};
  double bestCost = std::numeric_limits<double>::infinity();
  int64_t fewestRows = ceilDiv(matmul.m, kMostRows);
  int64_t fewestColumns = ceilDiv(matmul.n, kMostColumns);
  for (int64_t down = fewestRows; down < fewestRows + workers; ++down) {
    for (int64_t along = fewestColumns; along < fewestColumns + workers;
         ++along) {
      Axis rows = divide(matmul.m, down, kRegisterRows);
      Axis columns = divide(matmul.n, along, kLanes);
      auto copied = double(rows.block + (keepsRhs ? 0 : columns.block));
      double task =
          kTaskCost + double(matmul.k) * (double(rows.block * columns.block) +
                                          kCopyCost * copied);
      int64_t tasks = matmul.batch * rows.blocks() * columns.blocks();
      if (double cost = task * double(ceilDiv(tasks, workers));
          cost < bestCost) {
        bestCost = cost;
        best.rows = rows;
        best.columns = columns;
      }
    }
  }
  return best;
}

class RegisterMatmul final : public Operation {
public:
  RegisterMatmul(const Matmul &matmul, int workers, bool keepsRhs)
      : lhs(matmul.lhs, matmul.m, matmul.k),
        rhs(matmul.rhs, matmul.k, matmul.n, matmul.lhs.type),
        out(matmul.out, matmul.m, matmul.n), batch(matmul.batch),
        blocking(
            chooseBlocks(matmul, usefulWorkers(matmul, workers), keepsRhs)),
        readsInPlace(lhs.isDense() && matmul.lhs.type == AMPC_F32 &&
                     depth.isWhole()) {
    if (!readsInPlace)
      lhsOffset = scratch.add(rows.block * depth.block * kFloatBytes);
    if (!blocking.writesInPlace)
      sumsOffset = scratch.add(
          rows.block * kFloatBytes *
          roundUp(depth.isWhole() ? 1 : columns.block, kStripColumns));
    if (keepsRhs)
      keptBytes = batch * paddedColumns() * depth.size * kFloatBytes;
    else
      stripOffset = scratch.add(depth.block * kStripColumns * kFloatBytes);
  }

  size_t workspaceBytes() const override {
    return keptBytes + blocking.workers * scratch.bytes;
  }

  bool isParallel() const override { return blocking.workers > 1; }

  void enterLoop(const Frame &frame) override {
    if (!blocking.sharesRhs)
      return;
    frame.team.forEachTask(
        batch * columns.blocks(), blocking.workers, [&](int64_t task, int) {
          int64_t matrix = task / columns.blocks();
          int64_t block = task % columns.blocks(), left = columns.begin(block);
          for (int64_t step = 0; step < depth.blocks(); ++step)
            PackedMatrix(depth.length(step), columns.length(block), AMPC_F32)
                .pack(rhs.get(frame, matrix).from(depth.begin(step), left),
                      keptAt(frame, matrix, step, left));
        });
  }

  void run(const Frame &frame) override {
    int64_t perMatrix = rows.blocks() * columns.blocks();
    frame.team.forEachTask(
        batch * perMatrix, blocking.workers, [&](int64_t task, int worker) {
          computeBlock(frame, task / perMatrix,
                       task % perMatrix / columns.blocks(),
                       task % columns.blocks(),
                       frame.workspace + keptBytes + worker * scratch.bytes);
        });
  }

private:
  int64_t paddedColumns() const { return roundUp(columns.size, kLanes); }

  std::byte *keptAt(const Frame &frame, int64_t matrix, int64_t step,
                    int64_t column) const {
    int64_t top = matrix * depth.size + depth.begin(step);
    return frame.workspace +
           (top * paddedColumns() + column * depth.length(step)) * kFloatBytes;
  }

  void computeBlock(const Frame &frame, int64_t matrix, int64_t rowBlock,
                    int64_t columnBlock, std::byte *own) const {
    int64_t top = rows.begin(rowBlock), height = rows.length(rowBlock);
    int64_t left = columns.begin(columnBlock);
    Matrix factors = lhs.get(frame, matrix).from(top);
    Matrix terms = rhs.get(frame, matrix).from(0, left);
    Matrix result = out.get(frame, matrix).from(top, left);
    Axis strips{columns.length(columnBlock), kStripColumns};

    auto nextCopyAfter = [&](int64_t step, int64_t strip) -> Lookahead {
      if (++strip < strips.blocks() && !blocking.sharesRhs)
        return {terms.from(depth.begin(step), strips.begin(strip)),
                depth.length(step), strips.length(strip)};
      if (strip == strips.blocks() && ++step < depth.blocks())
        return {factors.from(0, depth.begin(step)), height, depth.length(step)};
      return {};
    };

    for (int64_t step = 0; step < depth.blocks(); ++step) {
      int64_t length = depth.length(step);
      Matrix dense{readsInPlace ? factors.data : own + lhsOffset, AMPC_F32,
                   length};
      if (!readsInPlace)
        copyMatrix(factors.from(0, depth.begin(step)), dense, height, length);
      for (int64_t strip = 0; strip < strips.blocks(); ++strip) {
        int64_t first = strips.begin(strip), width = strips.length(strip);
        std::byte *packed = own + stripOffset;
        if (blocking.sharesRhs)
          packed = keptAt(frame, matrix, step, left + first);
        else
          PackedMatrix(length, width, AMPC_F32)
              .pack(terms.from(depth.begin(step), first), packed);

        Matrix sums = result.from(0, first);
        if (!blocking.writesInPlace)
          sums = Matrix{own + sumsOffset, AMPC_F32, kStripColumns}.from(
              depth.isWhole() ? 0 : strip * height);
        bool narrows = !blocking.writesInPlace && step + 1 == depth.blocks();
        multiplyInRegisters(
            dense, {reinterpret_cast<float *>(packed), kLanes, length * kLanes},
            sums, {height, width, length}, /*accumulates=*/step > 0,
            {Lookahead(result.from(0, first), narrows ? height : 0, width),
             nextCopyAfter(step, strip)});
        if (narrows)
          copyMatrix(sums, result.from(0, first), height, width);
      }
    }
  }

  MatmulOperand lhs, rhs, out;
  int64_t batch;
  Blocking blocking;
  const Axis &rows = blocking.rows, &columns = blocking.columns,
             &depth = blocking.depth;
  bool readsInPlace;

  // The workspace holds a loop's right operand, then each worker's scratch.
  int64_t keptBytes = 0;
  ScratchLayout scratch;
  int64_t lhsOffset = 0, stripOffset = 0, sumsOffset = 0;
};

} // namespace

std::unique_ptr<Operation> prepareRegisterMatmul(const Matmul &matmul,
                                                 int workers, bool keepsRhs) {
  return std::make_unique<RegisterMatmul>(matmul, workers, keepsRhs);
}

} // namespace ampc::runtime::cpu
