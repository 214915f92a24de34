#include "CUDA/Layout.h"

#include "CUDA/Schedules.h"
#include "CUDA/Tiles.h"
#include "ampc/Dialect/IR/Names.h"

#include <map>
#include <numeric>

using namespace mlir;
using llvm::divideCeilSigned;

namespace ampc::codegen {

/// The block size for a row that is too long for registers. Two such blocks on
/// a multiprocessor leave each thread 80 registers, and keep few enough rows
/// open for them to stay in the cache.
static constexpr int64_t kLongRowThreads = 384;
/// Limits on what a thread holds, which keep it from spilling registers.
static constexpr int64_t kMaxWidth = 8, kMaxHeldVectors = 8;
static constexpr int64_t kMaxHeldColumns = 32, kFewHeldColumns = 16;
/// Enough to give every multiprocessor of a large card work.
static constexpr int64_t kEnoughBlocks = 256;

static int64_t roundUpToPowerOf16(int64_t number) {
  return int64_t(1) << llvm::alignTo(llvm::Log2_64_Ceil(number), 4);
}

DenseMap<Attribute, LaunchSizes> launchSizesOf(ModuleOp module) {
  bool areRough = module->hasAttr(names::kFixedSizes);
  DenseMap<Attribute, LaunchSizes> all;
  module.walk([&](LaunchOp launch) {
    LaunchSizes &sizes = all[launch.getKernelAttr()];
    auto note = [&](int64_t size, int64_t &most, int64_t &multiple) {
      most = std::max(most, areRough ? roundUpToPowerOf16(size) : size);
      multiple = areRough ? 1 : std::gcd(multiple, size);
    };
    note(int64_t(launch.getRows()), sizes.mostRows, sizes.rowMultiple);
    note(int64_t(launch.getBlockRows()), sizes.mostBlockRows,
         sizes.blockRowMultiple);
  });
  return all;
}

namespace {
/// A read or write at each point.
struct Access {
  Indexing indexing;
  int64_t bytes;
  bool isWrite, isGuarded, isTiled;
  /// The bytes that it moves from or to memory. Zero if every row accesses the
  /// same elements, which then stay in the cache.
  int64_t traffic;
};
} // namespace

static SmallVector<Access> listAccesses(const KernelAnalysis &analysis,
                                        ArrayRef<GetOp> tiled) {
  SmallVector<Access> accesses;
  auto add = [&](Operation *op) {
    Indexing indexing = *indexingOf(op);
    int64_t bytes = elementBytes(op->getOperand(0));
    bool varies =
        indexing.index.isFunctionOfDim(kRow) || !indexing.symbols.empty();
    auto get = dyn_cast<GetOp>(op);
    accesses.push_back({indexing, bytes, !get, get && get.getGuard(),
                        llvm::is_contained(tiled, op), varies ? bytes : 0});
  };
  for (GetOp get : analysis.body.getOps<GetOp>())
    if (analysis.levelOf(get) == Level::Element)
      add(get);
  for (const Phase &phase : analysis.phases)
    llvm::for_each(phase.writes, add);
  if (llvm::none_of(accesses, [](Access &access) { return access.traffic; }))
    for (Access &access : accesses)
      access.traffic = access.bytes;
  return accesses;
}

/// Chooses the columns in a vector. It starts from 16 bytes of the element type
/// that makes the most traffic, and halves until every write and most of the
/// traffic is aligned. At width one, every access coalesces as well as it can.
static int64_t chooseWidth(const KernelAnalysis &analysis,
                           ArrayRef<GetOp> tiled) {
  SmallVector<Access> accesses = listAccesses(analysis, tiled);
  if (accesses.empty())
    return 1;
  std::map<int64_t, int64_t> trafficBySize;
  for (const Access &access : accesses)
    trafficBySize[access.bytes] += access.traffic;
  int64_t bytes = llvm::max_element(trafficBySize, llvm::less_second())->first;

  auto fits = [&](int64_t width) {
    int64_t balance = 0;
    for (const Access &access : accesses) {
      LanePattern pattern = analysis.patternOf(access.indexing, width);
      bool isAligned = access.isTiled || pattern.isUniform() ||
                       (pattern.isContiguous() && pattern.divisor % width == 0);
      if (!isAligned && access.isWrite)
        return false;
      balance += isAligned ? access.traffic : -access.traffic;
    }
    // If the number of columns varies, it must be a multiple of the width,
    // since no code is emitted for a tail.
    return balance >= 0 && analysis.columns.value_or(width) >= width &&
           (!analysis.columnUnits || analysis.columnMultiple % width == 0);
  };
  int64_t width = std::min(kAccessBytes / bytes, kMaxWidth);
  while (!fits(width))
    width /= 2;
  return width;
}

/// A thread for each of `vectors`, and for each column after the last of them.
static int64_t threadsFor(int64_t vectors, int64_t tail = 0) {
  return int64_t(llvm::PowerOf2Ceil(std::max(vectors, tail)));
}

/// Lays out a kernel that needs whole rows. A row gets as few warps as can hold
/// it at 16 columns a thread, or failing that at 32. The only row of a launch
/// has its block to itself, and so takes all the warps that it can use.
static void layOutWholeRows(ThreadLayout &layout,
                            const KernelAnalysis &analysis,
                            const LaunchSizes &sizes, bool inBatch) {
  int64_t vectors = *analysis.mostColumns / layout.width;
  int64_t tail = *analysis.mostColumns % layout.width;
  auto threadsToHold = [&](int64_t columns) {
    int64_t most = std::min(kMaxHeldVectors, columns / layout.width);
    return threadsFor(divideCeilSigned(vectors, most));
  };
  int64_t threads = threadsToHold(kFewHeldColumns);
  bool isAlone = sizes.mostRows == 1 && sizes.rowMultiple != 0;
  // Threads take 32 columns if the row needs that. They also do in a kernel of
  // one phase, which holds nothing for later and gains from more reads in
  // flight, unless it has only one row.
  if (!analysis.sumsColumns &&
      (analysis.phases.size() == 1 ? !isAlone : threads > kBlockThreads))
    threads = threadsToHold(kMaxHeldColumns);
  layout.threadsX =
      std::max(threads, std::min(threadsFor(vectors, tail),
                                 isAlone ? kBlockThreads : kWarpSize));
  if (layout.threadsX > kBlockThreads) {
    layout.threadsX = inBatch ? kBlockThreads : kLongRowThreads;
    return;
  }
  // At 1.5 vectors a thread, each thread would hold two, and keep column sums
  // in registers even for the unused one. Three vectors of half the width fit
  // exactly.
  if (analysis.sumsColumns && layout.width == kMaxWidth && tail == 0 &&
      2 * vectors == 3 * layout.threadsX) {
    layout.width /= 2;
    vectors *= 2;
  }
  layout.heldVectors = divideCeilSigned(vectors, layout.threadsX);
}

/// Lays out a kernel that sums columns. A block is one warp wide, or narrower
/// if that would give too few blocks, as in the last stage of a sum.
static void layOutColumnSums(ThreadLayout &layout, int64_t columns,
                             const LaunchSizes &sizes) {
  int64_t vectors = columns / layout.width;
  int64_t rowBlocks = divideCeilSigned(sizes.mostRows, sizes.mostBlockRows);
  int64_t &across = layout.threadsX;
  across = std::min(threadsFor(vectors, columns % layout.width), kWarpSize);
  while (across > kMaxWidth && kBlockThreads / across < sizes.mostBlockRows &&
         rowBlocks * divideCeilSigned(vectors, across) < kEnoughBlocks)
    across /= 2;
  layout.heldVectors = 1;
}

/// Lays out a kernel with transposed reads. A tile's side is at least eight
/// vectors. Reads whose tiles find no room in shared memory stay strided.
static void layOutTiles(ThreadLayout &layout, ArrayRef<GetOp> reads,
                        int64_t rowMultiple) {
  constexpr int64_t kMostBytes = 36 * 1024;
  layout.tileSide = std::max(kWarpSize, 8 * layout.width);
  layout.threadsX = layout.tileSide / layout.width;
  layout.heldVectors = 1;
  int64_t bytes = 0;
  for (GetOp read : reads) {
    bytes += tileBytes(read, layout.tileSide);
    if (bytes <= kMostBytes)
      layout.tiledReads.emplace_back(
          read, rowsPerFetch(read, layout.tileSide, rowMultiple));
  }
}

/// Lays out a scatter of whole rows. Every block scans all the rows, so the
/// grid has no more blocks than can run at once.
static void layOutScatter(ThreadLayout &layout, int64_t columns,
                          const LaunchSizes &sizes) {
  constexpr int64_t kFewestRows = 64, kMostBlocks = 384;
  int64_t across = divideCeilSigned(columns, kBlockThreads);
  layout.sharesDestinations = true;
  layout.threadsX = kBlockThreads;
  layout.shares = {
      kBlockThreads,
      std::max(kFewestRows,
               divideCeilSigned(sizes.mostRows * across, kMostBlocks))};
}

/// Chooses how many rows a thread reads at once. Memory reaches full speed only
/// when each thread has about 64 bytes of loads in flight.
static int64_t chooseRowsInFlight(const ThreadLayout &layout,
                                  const KernelAnalysis &analysis,
                                  int64_t rowMultiple) {
  constexpr int64_t kBytesInFlight = 64, kMostRows = 4;
  // Guarded reads are the pieces of a concatenation. Only one of them happens
  // at each point, so only the largest counts.
  int64_t plain = 0, guarded = 0, rows = 1;
  for (const Access &access : listAccesses(analysis, {})) {
    if (access.isGuarded)
      guarded = std::max(guarded, access.traffic);
    else if (!access.isWrite)
      plain += access.traffic;
  }
  int64_t bytes = (plain + guarded) * layout.width;
  while (rows < kMostRows && 2 * rows * bytes <= kBytesInFlight &&
         rowMultiple != 0 && rowMultiple % (2 * rows * layout.threadsY) == 0)
    rows *= 2;
  return rows;
}

/// Whether the kernel reduces no more than a lone norm, softmax or
/// cross-entropy does.
static bool hasFewReductions(const KernelAnalysis &analysis) {
  return analysis.phases.size() <= 3 && !analysis.sumsColumns &&
         llvm::range_size(analysis.body.getOps<RowReduceOp>()) <= 3;
}

/// Chooses how many vectors of a long row a thread reads at once. Reads that
/// hit the cache count too, since they take registers all the same.
static int64_t chooseVectorsInFlight(const ThreadLayout &layout,
                                     const KernelAnalysis &analysis) {
  constexpr int64_t kMostBytes = 96;
  int64_t bytes = 0;
  for (const Access &access : listAccesses(analysis, {}))
    bytes += access.isWrite ? 0 : access.bytes * layout.width;
  auto isFunction = [&](Operation &op) {
    return isa<math::MathDialect>(op.getDialect()) &&
           analysis.levelOf(op.getResult(0)) == Level::Element;
  };
  bool isLight = hasFewReductions(analysis) &&
                 llvm::count_if(analysis.body, isFunction) <= 1;
  return std::clamp<int64_t>(kMostBytes / std::max<int64_t>(bytes, 1), 1,
                             isLight ? 4 : 2);
}

/// Chooses how many blocks must fit on a multiprocessor, which caps a thread's
/// registers: three blocks leave it 80, and two 128. Left to itself, ptxas
/// spills a little to fit more blocks, or takes so many registers that only one
/// fits.
static int64_t chooseResidentBlocks(const ThreadLayout &layout,
                                    const KernelAnalysis &analysis) {
  bool hasFewBlocks = analysis.phases.empty() ||
                      (analysis.sumsColumns && layout.threadsX < kWarpSize);
  if (hasFewBlocks)
    return 1;
  // With two large blocks, one reads memory while the other reduces.
  if (layout.threadsX > kBlockThreads)
    return analysis.accesses.size() <= 3 && !analysis.sumsColumns ? 2 : 1;
  int64_t values = analysis.body.getNumArguments() +
                   int64_t(analysis.accesses.size()) * layout.width *
                       std::max<int64_t>(layout.heldVectors, 1) *
                       layout.rowsInFlight;
  bool holdsFew = hasFewReductions(analysis) && !analysis.takesScalars &&
                  layout.heldVectors * layout.width <= kFewHeldColumns;
  if (analysis.reducesRows ? holdsFew && values <= 256 : values <= 96)
    return 3;
  return values <= 208 ? 2 : 1;
}

ThreadLayout::ThreadLayout(const KernelAnalysis &analysis,
                           const LaunchSizes &sizes, bool inBatch) {
  int64_t columns = analysis.mostColumns.value_or(INT32_MAX);
  if (!inBatch && scattersWholeRows(analysis)) {
    layOutScatter(*this, columns, sizes);
    residentBlocks = isLightScatter(analysis) ? 3 : 2;
    return;
  }
  int64_t rowMultiple =
      analysis.sumsColumns ? std::gcd(sizes.rowMultiple, sizes.blockRowMultiple)
                           : sizes.rowMultiple;
  SmallVector<GetOp> transposed;
  if (!inBatch)
    transposed = findTransposedReads(analysis);
  // If rows must run in order, only the columns are parallel, so each gets a
  // thread of its own.
  width = analysis.ordersRows ? 1 : chooseWidth(analysis, transposed);

  if (analysis.phases.empty()) {
    threadsX = 1;
  } else if (analysis.reducesRows ||
             (analysis.sumsColumns && analysis.needsWholeRows())) {
    layOutWholeRows(*this, analysis, sizes, inBatch);
  } else if (!transposed.empty()) {
    layOutTiles(*this, transposed, rowMultiple);
  } else if (analysis.sumsColumns) {
    layOutColumnSums(*this, columns, sizes);
  } else {
    // One warp across wastes the fewest threads at the end of a short row.
    bool isLong = columns / width >= 8 * kBlockThreads;
    threadsX = std::min(threadsFor(columns / width, columns % width),
                        isLong ? kBlockThreads : kWarpSize);
    heldVectors = analysis.mostColumns && !analysis.needsWholeRows() ? 1 : 0;
  }

  if (!analysis.ordersRows)
    threadsY = std::max<int64_t>(kBlockThreads / threadsX, 1);
  else if (analysis.reducesRows)
    threadsX = std::max(threadsX, kWarpSize);

  fillsY = rowMultiple != 0 && rowMultiple % threadsY == 0;
  if (heldVectors && !tileSide && !analysis.needsWholeRows() &&
      !analysis.ordersRows)
    rowsInFlight = chooseRowsInFlight(*this, analysis, rowMultiple);
  if (!heldVectors && analysis.reducesRows)
    vectorsInFlight = chooseVectorsInFlight(*this, analysis);
  residentBlocks = chooseResidentBlocks(*this, analysis);

  shares.rowShare = analysis.ordersRows    ? INT64_MAX
                    : analysis.sumsColumns ? 0
                                           : rowsAtOnce();
  // A block of a launch batch must first search for its record, so it takes
  // more columns to repay that.
  constexpr int64_t kSweepsInBatch = 4;
  if (!analysis.needsWholeRows())
    shares.columnShare =
        threadsX * width *
        (inBatch && !analysis.mostColumns ? kSweepsInBatch : 1);
}

} // namespace ampc::codegen
