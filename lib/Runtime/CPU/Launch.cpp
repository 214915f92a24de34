// Cuts a generated kernel's rows and columns into tiles for the threads.

#include "Operation.h"

#include <algorithm>
#include <numeric>
#include <pmmintrin.h>

namespace ampc::runtime::cpu {
namespace {

/// A smaller tile takes less time to compute than to hand to another thread.
constexpr int64_t kMinTilePoints = 4096;
/// Spare tiles let a fast thread relieve a slow one.
constexpr int64_t kTilesPerWorker = 8;
constexpr int64_t kColumnUnit = 64;
/// Narrower tiles defeat the prefetcher, so they are used only if threads would
/// otherwise be idle.
constexpr int64_t kStreamColumns = 4096;
/// Each column of a scatter may touch cache lines of its own, which its next
/// row needs again.
constexpr int64_t kScatterColumns = 256;

class LaunchOperation final : public Operation {
public:
  LaunchOperation(const Launch &launch, const CpuKernel &kernel)
      : launch(launch), kernel(kernel), arguments(launch.arguments.size()) {}

  bool isParallel() const override {
    Grid grid = chooseGrid(2);
    return grid.rows * grid.columns > 1;
  }

  void run(const Frame &frame) override {
    std::ranges::transform(launch.arguments, arguments.begin(),
                           [&](Address address) { return frame[address]; });
    if (launch.rows * launch.columns == 1)
      return runScalar();
    int workers = frame.team.size();
    Grid grid = chooseGrid(workers);
    frame.team.forEachTask(
        grid.rows * grid.columns, workers, [&](int64_t task, int) {
          int64_t row = task / grid.columns, column = task % grid.columns;
          Tile tile{cut(launch.rows, launch.blockRows, row, grid.rows),
                    cut(launch.rows, launch.blockRows, row + 1, grid.rows),
                    cut(launch.columns, kColumnUnit, column, grid.columns),
                    cut(launch.columns, kColumnUnit, column + 1, grid.columns),
                    launch.blockRows,
                    launch.scalars.data()};
          kernel.run(arguments.data(), &tile);
        });
  }

private:
  /// The number of tiles along each side.
  struct Grid {
    int64_t rows = 1, columns = 1;
  };

  /// Subnormal numbers are too slow for tensors, so the team flushes them.
  /// Scalars keep them, since an update rule's stand for Python's floats.
  void runScalar() {
    Tile tile{0, 1, 0, 1, launch.blockRows, launch.scalars.data()};
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode & ~(_MM_FLUSH_ZERO_MASK | _MM_DENORMALS_ZERO_MASK));
    kernel.run(arguments.data(), &tile);
    _mm_setcsr(mode);
  }

  /// Where part `index` starts, if `size` is cut into `parts` of whole units.
  static int64_t cut(int64_t size, int64_t unit, int64_t index, int64_t parts) {
    return std::min(size, ceilDiv(size, unit) * index / parts * unit);
  }

  Grid chooseGrid(int64_t workers) const {
    int64_t wanted = std::min(launch.rows * launch.columns / kMinTilePoints,
                              workers * kTilesPerWorker);
    Grid grid;
    if (workers == 1 || wanted <= 1)
      return grid;
    workers = std::min(workers, wanted);
    wanted -= wanted % workers;
    if (kernel.splitsRows)
      grid.rows = std::min(wanted, ceilDiv(launch.rows, launch.blockRows));
    if (!kernel.splitsColumns || 2 * grid.rows > wanted)
      return grid;
    int64_t spare = wanted / grid.rows;
    int64_t even = std::min(spare, workers / std::gcd(grid.rows, workers));
    int64_t wide =
        std::min(spare, launch.columns / (kernel.splitsRows ? kStreamColumns
                                                            : kScatterColumns));
    grid.columns = std::min(std::max(even, wide - wide % even),
                            ceilDiv(launch.columns, kColumnUnit));
    return grid;
  }

  const Launch &launch;
  const CpuKernel &kernel;
  std::vector<void *> arguments;
};

} // namespace

std::unique_ptr<Operation> prepareLaunch(const Launch &launch,
                                         const CpuKernel &kernel) {
  return std::make_unique<LaunchOperation>(launch, kernel);
}

} // namespace ampc::runtime::cpu
