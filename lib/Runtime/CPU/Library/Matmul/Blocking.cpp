#include "Blocking.h"
#include "Library/Matrix.h"
#include "Library/Primitive.h"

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

// Costs, counted in multiply-adds.
constexpr double kReadCost = 6, kStagingCost = 48, kTaskCost = 1e5;
constexpr double kMinParallelCost = 1e6;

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

} // namespace

int usefulWorkers(const Matmul &matmul, int workers) {
  double cost = double(matmul.batch) * (matmul.m + kReadCost) *
                (matmul.n + kReadCost) * matmul.k;
  return cost < kMinParallelCost ? 1 : workers;
}

Blocking chooseBlocking(const Matmul &matmul, int workers, bool keepsRhs) {
  ampc_type type = computeType(matmul.lhs.type), outType = matmul.out.type;
  int64_t elementBytes = byteWidth(type);
  Axis depth = chooseDepth(matmul.k, elementBytes);
  bool oneRhs = matmul.batch > 1 && matmul.rhs.strides[0] == 0;
  bool writable = outType == AMPC_F32 || (outType == type && depth.isWhole());
  workers = usefulWorkers(matmul, workers);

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
