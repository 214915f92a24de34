// A matrix product with its cuBLASLt descriptors and algorithm chosen.

#ifndef AMPC_LIB_RUNTIME_CUDA_LIBRARY_MATMULPLAN_H
#define AMPC_LIB_RUNTIME_CUDA_LIBRARY_MATMULPLAN_H

#include "Context.h"
#include "Gemm.h"

namespace ampc::runtime::cuda {

/// The context must be current while a plan is made or queued.
class MatmulPlan {
public:
  struct Operands {
    std::byte *a, *b, *d, *bias = nullptr, *beforeGelu = nullptr;
    std::byte *aScale = nullptr, *bScale = nullptr;
  };

  /// Throws `Refusal` if cuBLASLt has no algorithm for an epilogue.
  MatmulPlan(const Context &context, cublasLtHandle_t library,
             const Gemm &gemm);

  size_t workspaceBytes() const { return choice ? choice->workspaceSize : 0; }
  void queue(const Operands &operands, std::byte *workspace, CUstream stream);
  /// Why the plan takes a slower path, if it does.
  std::optional<std::string> describeFallback() const;

private:
  int64_t depth() const {
    return gemm.a.transposed ? gemm.a.rows : gemm.a.columns;
  }
  /// Looks for an algorithm that takes `batch` matrices in one call.
  bool choose(int64_t batch);
  void setEpilogueOperands(uintptr_t bias, uintptr_t beforeGelu);
  void setScales(uintptr_t a, uintptr_t b);
  std::string describeRefusal() const;

  const Context &context;
  cublasLtHandle_t library;
  Gemm gemm;
  Owned<cublasLtMatmulDesc_t> operation;
  Owned<cublasLtMatrixLayout_t> layoutA, layoutB, layoutD;
  /// Empty if the heuristics offer no algorithm. cuBLASLt then picks one at the
  /// call, and gets no workspace, which rules out every way of splitting the
  /// sum.
  std::optional<cublasLtMatmulHeuristicResult_t> choice;
  int64_t batchPerCall = 1;
};

} // namespace ampc::runtime::cuda

#endif // AMPC_LIB_RUNTIME_CUDA_LIBRARY_MATMULPLAN_H
