// Launches, copies and statuses.

#include "Harness.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <xmmintrin.h>

extern "C" int omp_get_max_threads();

namespace ampc::test {
namespace {

template <typename Action>
std::string errorOf(Action action) {
  try {
    action();
  } catch (const Error &error) {
    return error.what();
  }
  return "";
}

struct Coverage {
  const Launch &launch;
  CpuKernel kernel;
  std::vector<std::atomic<int>> visits;
  std::atomic<int> tiles = 0;
  std::atomic<bool> legal = true;
};

void recordTile(void *const *arguments, const Tile *tile) {
  Coverage &coverage = **static_cast<Coverage **>(arguments[0]);
  const Launch &launch = coverage.launch;
  bool allRows = tile->rowEnd - tile->rowBegin == launch.rows;
  bool allColumns = tile->columnEnd - tile->columnBegin == launch.columns;
  if (tile->blockRows != launch.blockRows ||
      tile->rowBegin % launch.blockRows != 0 || tile->columnBegin % 64 != 0 ||
      tile->rowBegin >= tile->rowEnd || tile->columnBegin >= tile->columnEnd ||
      !(allRows || coverage.kernel.splitsRows) ||
      !(allColumns || coverage.kernel.splitsColumns))
    coverage.legal = false;
  ++coverage.tiles;
  for (int64_t row = tile->rowBegin; row < tile->rowEnd; ++row)
    for (int64_t column = tile->columnBegin; column < tile->columnEnd; ++column)
      ++coverage.visits[row * launch.columns + column];
}

/// Returns the number of tiles.
int checkCoverage(Launch launch, bool splitsRows, bool splitsColumns) {
  Harness harness;
  Coverage coverage{
      launch,
      {recordTile, splitsRows, splitsColumns},
      std::vector<std::atomic<int>>(launch.rows * launch.columns)};
  launch.arguments = {harness.allocate(sizeof(void *))};
  *reinterpret_cast<Coverage **>(harness[launch.arguments[0]]) = &coverage;
  harness.program.cpuKernels = {coverage.kernel};
  harness.prepare({launch});
  harness.run();
  expect(coverage.legal, "a tile breaks the kernel's rules");
  expect(std::ranges::all_of(coverage.visits, [](int n) { return n == 1; }),
         "the tiles do not cover each point once");
  return coverage.tiles;
}

void testTiles() {
  Generator random(1);
  for (int trial = 0; trial < 100; ++trial) {
    omp_set_num_threads(random.between(1, 5));
    int64_t rows = random.between(1, random.coin() ? 4 : 300);
    checkCoverage({0,
                   rows,
                   random.between(1, 100000 / rows),
                   random.coin() ? 1 : random.between(1, 64),
                   {}},
                  random.coin(), random.coin());
  }
  omp_set_num_threads(2);
  expect(checkCoverage({0, 8, 8, 1, {}}, true, true) == 1,
         "a small launch was split");
  expect(checkCoverage({0, 1, 100000, 1, {}}, true, true) > 1,
         "a long row was not split");
  expect(checkCoverage({0, 500, 200, 1, {}}, false, true) == 2,
         "columns were not split once per thread");
}

/// Each launch reads what the far end of the previous one wrote.
void testOrder() {
  static constexpr int64_t kColumns = 20000, kLaunches = 1000;
  Harness harness;
  std::array buffers{harness.allocate(kColumns * 4),
                     harness.allocate(kColumns * 4)};
  harness.program.cpuKernels = {{[](void *const *arguments, const Tile *tile) {
    for (int64_t i = tile->columnBegin; i < tile->columnEnd; ++i)
      static_cast<int32_t *>(arguments[1])[i] =
          static_cast<int32_t *>(arguments[0])[kColumns - 1 - i] + 1;
  }}};
  std::vector<Command> commands(kLaunches);
  for (int64_t i = 0; i < kLaunches; ++i)
    commands[i] =
        Launch{0, 1, kColumns, 1, {buffers[i % 2], buffers[1 - i % 2]}};
  harness.prepare(commands);
  std::span counts(reinterpret_cast<int32_t *>(harness[buffers[0]]), kColumns);
  for (int threads : {2, 4}) {
    omp_set_num_threads(threads);
    std::ranges::fill(counts, 0);
    harness.run();
    expect(std::ranges::count(counts, kLaunches) == kColumns,
           "launches overlapped");
    expect(omp_get_max_threads() == threads, "the host's thread count changed");
  }
}

void testFailingTask() {
  Harness harness;
  harness.program.cpuKernels = {{[](void *const *, const Tile *tile) {
    if (tile->rowEnd == 1000)
      throw Error("last tile");
  }}};
  harness.prepare({Launch{0, 1000, 1000, 1, {}}});
  expect(errorOf([&] { harness.run(); }) == "last tile", "an error was lost");
}

/// Each loop counts its iterations in its own memory, in tiles that its half of
/// the threads share.
void testLoopPair() {
  constexpr int64_t kColumns = 50'000;
  Harness harness;
  harness.program.cpuKernels = {
      {[](void *const *arguments, const Tile *tile) {
        auto *counts = static_cast<int *>(arguments[0]);
        for (int64_t i = tile->columnBegin; i < tile->columnEnd; ++i)
          ++counts[i];
      }},
      {[](void *const *, const Tile *) { throw Error("in a loop"); }}};
  auto loopOf = [&](uint32_t kernel, int64_t count, Address counts) {
    return Loop{count, {{Launch{kernel, 1, kColumns, 1, {counts}}, {0}}}};
  };
  for (int threads : {1, 2, 3, 6}) {
    omp_set_num_threads(threads);
    Address first = harness.allocate(kColumns * sizeof(int)),
            second = harness.allocate(kColumns * sizeof(int));
    harness.prepare({LoopPair{{loopOf(0, 30, first), loopOf(0, 50, second)}}});
    harness.run();
    for (auto [counts, last] : {std::pair(first, 29), {second, 49}})
      expect(std::ranges::count(
                 std::span(reinterpret_cast<int *>(harness[counts]), kColumns),
                 last) == kColumns,
             "a loop of a pair lost an iteration");
    harness.prepare({LoopPair{{loopOf(0, 30, first), loopOf(1, 50, second)}}});
    expect(errorOf([&] { harness.run(); }) == "in a loop", "an error was lost");
  }
}

/// Half the least normal f32, as a kernel of so many columns computes it.
double halveLeastNormal(int64_t columns) {
  Harness harness;
  Strided<1> value = harness.allocate<1>(AMPC_F32, {1}, {1});
  harness.set(value, {0}, 0x1p-126);
  harness.program.cpuKernels = {{[](void *const *arguments, const Tile *) {
    *static_cast<float *>(arguments[0]) /= 2;
  }}};
  harness.prepare({Launch{.columns = columns, .arguments = {value.address}}});
  unsigned mode = _mm_getcsr();
  harness.run();
  expect(_mm_getcsr() == mode, "the host's floating-point mode changed");
  return harness.get(value, {0});
}

void testFloatMode() {
  expect(halveLeastNormal(2) == 0, "a denormal was not flushed");
  expect(halveLeastNormal(1) == 0x1p-127, "a scalar's denormal was flushed");
}

void testCopyAndPublish() {
  Harness harness;
  StepStatus status{1, 2, 3, 4, 5, 6};
  Address from = harness.allocate(sizeof(status));
  Address to = harness.allocate(sizeof(status) + 8);
  Address absent = harness.allocate(sizeof(status) + 8);
  to.offset = absent.offset = 8;
  harness.bases[absent.base] = nullptr;
  harness.backend->upload(harness[from], status.data(), sizeof(status));
  harness.prepare({Copy{from, to, sizeof(status)},
                   Copy{from, absent, sizeof(status)}, Publish{to}});
  harness.run();
  std::memset(harness[to], 0, sizeof(status));
  expect(harness.backend->awaitStatus() == status, "the status is wrong");
}

void testAllocation() {
  Harness harness;
  for (size_t bytes : {0, 1, 1000, 5 << 20}) {
    std::byte *memory = harness.backend->allocate(bytes);
    expect(memory && uintptr_t(memory) % 256 == 0, "memory is misaligned");
    harness.backend->release(memory);
  }
  std::string message =
      errorOf([&] { harness.backend->allocate(size_t(1) << 60); });
  expect(message.starts_with("out of memory"), "no error for a huge size");
}

} // namespace

void testCommands() {
  testTiles();
  testOrder();
  testFailingTask();
  testLoopPair();
  testFloatMode();
  testCopyAndPublish();
  testAllocation();
}

} // namespace ampc::test
