// A matmul made of register products, in f32 or in integers.
//
// A task keeps a block of the left operand in L2, and multiplies it by narrow
// strips of the right operand. Each strip is packed just before its product,
// and that product prefetches the next strip. So the copies seldom wait for
// memory, and need little scratch space.

#include "Blocking.h"
#include "IntegerProduct.h"
#include "MatmulOperand.h"

#include <limits>
#include <optional>

namespace ampc::runtime::cpu {
namespace {

/// A panel of the right operand stays in L1, and a block of the left in L2.
constexpr int64_t kMostDepth = QuantizedLines::kMostDepth, kMostRows = 264;
constexpr int64_t kMostColumns = 1024, kStripColumns = 64;
constexpr int64_t kFloatBytes = sizeof(float);

/// Chooses the blocks that finish soonest. The cost counts multiply-adds and
/// copies, since the products themselves seldom read an operand from memory.
Blocking chooseBlocks(const Matmul &matmul, int workers, bool keepsRhs,
                      bool inIntegers) {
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
  int64_t fewestRows =
      ceilDiv(matmul.m, inIntegers ? IntegerProduct::kMostRows : kMostRows);
  int64_t fewestColumns = ceilDiv(matmul.n, kMostColumns);
  for (int64_t down = fewestRows; down < fewestRows + workers; ++down) {
    for (int64_t along = fewestColumns; along < fewestColumns + workers;
         ++along) {
      Axis rows = divide(matmul.m, down, inIntegers ? kLanes : kRegisterRows);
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
        accumulates(matmul.accumulates),
        inIntegers(
            gainsFromIntegers(matmul.lhs.type, sizesOf(matmul), keepsRhs)),
        blocking(chooseBlocks(matmul, usefulWorkers(matmul, workers), keepsRhs,
                              inIntegers)),
        readsInPlace(lhs.isDense() && matmul.lhs.type == AMPC_F32 &&
                     depth.isWhole()) {
    if (inIntegers)
      lhsOffset =
          scratch.add(IntegerProduct::scratchBytes(rows.block, depth.block));
    else if (!readsInPlace)
      lhsOffset = scratch.add(rows.block * depth.block * kFloatBytes);
    if (!blocking.writesInPlace)
      sumsOffset = scratch.add(
          rows.block * kFloatBytes *
          roundUp(depth.isWhole() ? 1 : columns.block, kStripColumns));
    if (keepsRhs)
      keptBytes = batch * depth.blocks() * packedBytes(columns.size);
    else
      stripOffset = scratch.add(packedBytes(kStripColumns));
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
          Axis strips{columns.length(block), kStripColumns};
          for (int64_t step = 0; step < depth.blocks(); ++step) {
            for (int64_t strip = 0; strip < strips.blocks(); ++strip) {
              int64_t first = left + strips.begin(strip);
              pack(rhs.get(frame, matrix).from(depth.begin(step), first),
                   depth.length(step), strips.length(strip),
                   keptAt(frame, matrix, step, first));
            }
          }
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
  /// The most that so many columns of one block of the depth take.
  int64_t packedBytes(int64_t width) const {
    return inIntegers ? QuantizedLines::bytes(depth.block, width)
                      : roundUp(width, kLanes) * depth.block * kFloatBytes;
  }

  std::byte *keptAt(const Frame &frame, int64_t matrix, int64_t step,
                    int64_t column) const {
    return frame.workspace +
           (matrix * depth.blocks() + step) * packedBytes(columns.size) +
           packedBytes(column);
  }

  void pack(Matrix strip, int64_t length, int64_t width, std::byte *to) const {
    if (inIntegers)
      QuantizedLines(strip, length, width, to).quantize();
    else
      PackedMatrix(length, width, AMPC_F32).pack(strip, to);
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
      std::optional<IntegerProduct> integers;
      if (inIntegers)
        integers.emplace(factors.from(0, depth.begin(step)), height, length,
                         own + lhsOffset);
      else if (!readsInPlace)
        copyMatrix(factors.from(0, depth.begin(step)), dense, height, length);
      for (int64_t strip = 0; strip < strips.blocks(); ++strip) {
        int64_t first = strips.begin(strip), width = strips.length(strip);
        Matrix source = terms.from(depth.begin(step), first);
        std::byte *packed = own + stripOffset;
        if (blocking.sharesRhs)
          packed = keptAt(frame, matrix, step, left + first);
        else
          pack(source, length, width, packed);

        Matrix sums = result.from(0, first);
        if (!blocking.writesInPlace)
          sums = Matrix{own + sumsOffset, AMPC_F32, kStripColumns}.from(
              depth.isWhole() ? 0 : strip * height);
        bool narrows = !blocking.writesInPlace && step + 1 == depth.blocks();
        std::array ahead{
            Lookahead(result.from(0, first), narrows ? height : 0, width),
            nextCopyAfter(step, strip)};
        if (integers)
          integers->multiply({source, length, width, packed}, sums,
                             accumulates || step > 0, ahead);
        else
          multiplyInRegisters(
              dense,
              {reinterpret_cast<float *>(packed), kLanes, length * kLanes},
              sums, {height, width, length}, accumulates || step > 0, ahead);
        if (narrows)
          copyMatrix(sums, result.from(0, first), height, width);
      }
    }
  }

  MatmulOperand lhs, rhs, out;
  int64_t batch;
  bool accumulates, inIntegers;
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
