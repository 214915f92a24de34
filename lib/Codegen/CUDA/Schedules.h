// The ways in which the blocks of a grid cover a launch.

#ifndef AMPC_CODEGEN_CUDA_SCHEDULES_H
#define AMPC_CODEGEN_CUDA_SCHEDULES_H

#include "CUDA/Collectives.h"

namespace ampc::codegen {

/// A launch as one of its blocks sees it. The scalars are i64.
struct LaunchView {
  /// The kernel's buffers and scalars.
  llvm::SmallVector<mlir::Value> arguments;
  Term rows, columns, blockRows;
  Term blockX, blockY, gridX, gridY;
};

/// The schedule for all kernels but those that `scattersWholeRows`.
void emitGridSchedule(const KernelAnalysis &analysis,
                      const ThreadLayout &layout, Collectives &threads,
                      const LaunchView &view);

/// Whether all that a kernel does is add each row to a place that the row alone
/// chooses, as an embedding's gradient does.
bool scattersWholeRows(const KernelAnalysis &analysis);
/// Whether each row of a scatter takes few registers. More reads, or arithmetic
/// on sizes that vary, leave room for fewer rows in flight and fewer blocks.
bool isLightScatter(const KernelAnalysis &analysis);
void emitScatterSchedule(const KernelAnalysis &analysis, Collectives &threads,
                         const LaunchView &view);

} // namespace ampc::codegen

#endif // AMPC_CODEGEN_CUDA_SCHEDULES_H
