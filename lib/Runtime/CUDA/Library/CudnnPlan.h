// An attention or a convolution, with its cuDNN kernels chosen and compiled.

#ifndef AMPC_LIB_RUNTIME_CUDA_LIBRARY_CUDNNPLAN_H
#define AMPC_LIB_RUNTIME_CUDA_LIBRARY_CUDNNPLAN_H

#include "AttentionProblem.h"

#include <cudnn_graph.h>
#include <span>

// NVIDIA's front end is slow to compile, so only CudnnPlan.cpp includes it.
namespace cudnn_frontend {
/// What the front end passes to dlsym.
extern void *cudnn_dlhandle; // NOLINT(readability-identifier-naming)
namespace graph {
class Graph;
} // namespace graph
} // namespace cudnn_frontend

namespace ampc::runtime::cuda {

/// The handle's context must be current while a plan is made or queued.
class CudnnPlan {
public:
  /// Refuses if cuDNN has no engine, or cannot compile it.
  CudnnPlan(cudnnHandle_t library, int capability,
            const AttentionProblem &problem);
  /// Its tensors are in the order of `Direction`: output, input and weight.
  CudnnPlan(cudnnHandle_t library, int capability,
            const ConvolutionShape &shape);

  size_t workspaceBytes() const { return scratchBytes; }

  /// Queues on the handle's stream. `tensors` are in the problem's order, and
  /// null where it has none.
  void queue(std::span<std::byte *const> tensors, std::byte *workspace) const;

private:
  cudnnHandle_t library;
  std::shared_ptr<cudnn_frontend::graph::Graph> graph;
  int64_t scratchBytes = 0;
};

} // namespace ampc::runtime::cuda

#endif // AMPC_LIB_RUNTIME_CUDA_LIBRARY_CUDNNPLAN_H
