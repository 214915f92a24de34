// How a kernel's points are dealt out to the threads of a block.

#ifndef AMPC_CODEGEN_CUDA_LAYOUT_H
#define AMPC_CODEGEN_CUDA_LAYOUT_H

#include "Common/Analysis.h"
#include "ampc/ABI/Program.h"

namespace ampc::codegen {

inline constexpr int64_t kWarpSize = 32;
/// The size of most blocks, and of every block of a batch.
inline constexpr int64_t kBlockThreads = 256;
/// The widest access, and what the runtime aligns every buffer to.
inline constexpr int64_t kAccessBytes = 16;

/// What the launches of one kernel have in common.
struct LaunchSizes {
  int64_t mostRows = 1, mostBlockRows = 1;
  /// A number that divides the rows, or the block rows, of every launch. Zero
  /// if there is no launch.
  int64_t rowMultiple = 0, blockRowMultiple = 0;
};

/// The sizes of each kernel's launches, by its symbol. If the module's sizes
/// are symbolic, these are rounded up coarsely, so that other shapes give the
/// same code.
llvm::DenseMap<mlir::Attribute, LaunchSizes>
launchSizesOf(mlir::ModuleOp module);

/// Threads lie along the columns in x, and along the rows in y. Thread x takes
/// the vectors x, x + threadsX and so on, so that a warp's accesses coalesce.
struct ThreadLayout {
  ThreadLayout(const KernelAnalysis &analysis, const LaunchSizes &sizes,
               bool inBatch);

  /// The rows that a block takes in one step.
  int64_t rowsAtOnce() const {
    return std::max(threadsY * rowsInFlight, tileSide);
  }

  /// Columns in a vector. Any left at the end of a row go one to a thread.
  int64_t width = 1;
  /// The block's shape. Both are powers of two, except for a long row. If
  /// threads cooperate, the block is a whole number of warps.
  int64_t threadsX = 1, threadsY = 1;
  /// How many vectors of a row a thread holds in registers across phases and
  /// rows. With zero, it loops over them and recomputes.
  int64_t heldVectors = 0;
  /// How many rows a thread reads before it computes the first.
  int64_t rowsInFlight = 1;
  /// How many vectors of a long row a thread reads before it computes the
  /// first.
  int64_t vectorsInFlight = 1;
  /// Whether every thread in y always has a row.
  bool fillsY = false;
  /// The blocks that a multiprocessor should hold, which limits their
  /// registers.
  int64_t residentBlocks = 1;

  /// The reads that pass through square tiles of shared memory, each with the
  /// number of rows that a thread fetches at once.
  llvm::SmallVector<std::pair<GetOp, int64_t>> tiledReads;
  int64_t tileSide = 0;
  /// Whether the kernel is a scatter of whole rows, in which each destination
  /// belongs to one block. See ScatterSchedule.cpp.
  bool sharesDestinations = false;

  runtime::CudaShares shares;
};

} // namespace ampc::codegen

#endif // AMPC_CODEGEN_CUDA_LAYOUT_H
