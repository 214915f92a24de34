#include "Blocking.h"
#include "Primitive.h"
#include "RegisterProduct.h"

#include <limits>

namespace ampc::runtime::cpu {
namespace {

/// The most that a block may take, if it is to be reread from the L2 cache.
constexpr int64_t kBlockBytes = 512 << 10;
/// The longest row of the left operand that is multiplied in one piece. Longer
/// ones are cut into pieces of half this size.
constexpr int64_t kMaxDepthBytes = 4096;
constexpr int64_t kRowUnit = 16, kMaxRows = 512;
constexpr int64_t kColumnUnit = PackedMatrix::kPanelColumns;
/// For register products: a panel stays in L1, and rows of the left in L2.
constexpr int64_t kPanelDepth = 256, kMaxRegisterRows = 264;

// Costs, counted in multiply-adds.
constexpr double kReadCost = 6, kStagingCost = 48, kTaskCost = 1e5;
constexpr double kMinParallelCost = 1e6;

/// Cuts `size` into nearly equal blocks of whole units.
Axis divide(int64_t size, int64_t parts, int64_t unit) {
  return {size, std::min(size, roundUp(ceilDiv(size, parts), unit))};
}

Axis chooseDepth(int64_t depth, int64_t elementBytes) {
  if (depth * elementBytes <= kMaxDepthBytes)
    return {depth, depth};
  return divide(depth, ceilDiv(depth * elementBytes, kMaxDepthBytes / 2), 32);
}

bool fitsCache(const Blocking &blocking, int64_t elementBytes) {
  int64_t rows = blocking.rows.block, columns = blocking.columns.block;
  int64_t depthBytes = blocking.depth.block * elementBytes;
  bool revisitsOut = !blocking.writesInPlace || !blocking.depth.isWhole();
  return rows * depthBytes <= kBlockBytes &&
         (blocking.sharesRhs || columns * depthBytes <= kBlockBytes) &&
         (!revisitsOut || rows * columns * 4 <= kBlockBytes);
}

/// The time of the busiest worker.
double estimateCost(const Blocking &blocking, int64_t batch) {
  double rows = blocking.rows.block, columns = blocking.columns.block;
  double task = kTaskCost + blocking.depth.size *
                                (rows * columns + kReadCost * (rows + columns));
  if (!blocking.writesInPlace)
    task += kStagingCost * rows * columns;
  int64_t tasks = batch * blocking.rows.blocks() * blocking.columns.blocks();
  return task * ceilDiv(tasks, blocking.workers);
}

/// A register product reads each operand so seldom that only the copies count.
/// Each task makes its own, which takes no more memory than its caches.
Blocking chooseForRegisters(const Matmul &matmul, int workers, bool keepsRhs) {
  constexpr double kCopyCost = 12, kSmallTaskCost = 1e4;
  constexpr int64_t kMaxColumns = 512;
  Blocking best{};
  double bestCost = std::numeric_limits<double>::infinity();
  int64_t fewestRows = ceilDiv(matmul.m, kMaxRegisterRows);
  int64_t fewestColumns = ceilDiv(matmul.n, kMaxColumns);
  for (int64_t down = fewestRows; down < fewestRows + workers; ++down) {
    for (int64_t along = fewestColumns; along < fewestColumns + workers;
         ++along) {
      Axis rows = divide(matmul.m, down, kRegisterRows);
      Axis columns = divide(matmul.n, along, kLanes);
      double copied = double(rows.block + (keepsRhs ? 0 : columns.block));
      double task = kSmallTaskCost +
                    double(matmul.k) * (double(rows.block * columns.block) +
                                        kCopyCost * copied);
      double cost =
          task * double(ceilDiv(matmul.batch * rows.blocks() * columns.blocks(),
                                workers));
      if (cost >= bestCost)
        continue;
      bestCost = cost;
      best = {.rows = rows,
              .columns = columns,
              .depth = divide(matmul.k, ceilDiv(matmul.k, kPanelDepth), kLanes),
              .workers = workers,
              .sharesRhs = keepsRhs,
              .writesInPlace = matmul.out.type == AMPC_F32};
    }
  }
  return best;
}

} // namespace

Blocking chooseBlocking(const Matmul &matmul, int workers, bool keepsRhs) {
  ampc_type type = computeType(matmul.lhs.type), outType = matmul.out.type;
  int64_t elementBytes = byteWidth(type);
  Axis depth = chooseDepth(matmul.k, elementBytes);
  bool oneRhs = matmul.batch > 1 && matmul.rhs.strides[0] == 0;
  bool writable = outType == AMPC_F32 || (outType == type && depth.isWhole());
  if (double(matmul.batch) * (matmul.m + kReadCost) * (matmul.n + kReadCost) *
          matmul.k <
      kMinParallelCost)
    workers = 1;
  if (usesRegisterProducts())
    return chooseForRegisters(matmul, workers, keepsRhs);

  Blocking best{};
  double bestCost = std::numeric_limits<double>::infinity();
  int64_t maxRows = std::min(kMaxRows, roundUp(matmul.m, kRowUnit));
  for (int64_t height = kRowUnit; height <= maxRows; height += kRowUnit) {
    Axis rows{matmul.m, std::min(height, matmul.m)};
    for (int64_t parts = 1; parts <= ceilDiv(matmul.n, kColumnUnit); ++parts) {
      Axis columns = divide(matmul.n, parts, kColumnUnit);
      Blocking blocking{.rows = rows,
                        .columns = columns,
                        .depth = depth,
                        .workers = workers,
                        .sharesRhs = keepsRhs || oneRhs || !rows.isWhole(),
                        .writesInPlace = writable && columns.isWhole()};
      double cost = estimateCost(blocking, matmul.batch);
      if (cost < bestCost && fitsCache(blocking, elementBytes)) {
        best = blocking;
        bestCost = cost;
      }
    }
  }
  return best;
}

} // namespace ampc::runtime::cpu
