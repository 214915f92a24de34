// What cuBLASLt's handles stand for, with the defaults that cublasLt.h states.

#ifndef AMPC_TEST_SIMULATOR_BLAS_DESCRIPTORS_H
#define AMPC_TEST_SIMULATOR_BLAS_DESCRIPTORS_H

#include "Simulator.h"

#pragma GCC visibility push(default)
#include <cublasLt.h>
#pragma GCC visibility pop

namespace sim::blas {

struct Library {
  int device;
};

/// Always column-major.
struct Layout {
  cudaDataType type;
  int64_t rows, columns, leading;
  int32_t batch = 1;
  int64_t batchStride = 0;

  int64_t index(int64_t matrix, int64_t row, int64_t column) const {
    return matrix * batchStride + column * leading + row;
  }

  bool operator==(const Layout &) const = default;
};

struct Operation {
  int32_t transposeA = CUBLAS_OP_N, transposeB = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void *bias = nullptr;
  void *auxiliary = nullptr;
  int64_t auxiliaryLeading = 0;
  const void *scaleA = nullptr, *scaleB = nullptr;

  // An epilogue's number is a sum of these.
  bool addsBias() const { return epilogue & CUBLASLT_EPILOGUE_BIAS; }
  bool appliesGelu() const { return epilogue & CUBLASLT_EPILOGUE_GELU; }
  bool storesAuxiliary() const {
    return epilogue & (CUBLASLT_EPILOGUE_GELU_AUX - CUBLASLT_EPILOGUE_GELU);
  }
};

struct Preference {
  uint64_t workspace = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  /// Of A, B, C and D.
  std::array<uint32_t, 4> alignments = {256, 256, 256, 256};
};

template <typename Object, typename Handle>
Object &as(Handle handle) {
  return *reinterpret_cast<Object *>(handle);
}

/// Refuses the running call unless the condition holds.
void require(bool condition, const char *problem,
             cublasStatus_t status = CUBLAS_STATUS_INVALID_VALUE);

/// Runs the body of a library function, and returns its status.
cublasStatus_t call(const char *name, const std::function<void()> &body);

} // namespace sim::blas

#endif // AMPC_TEST_SIMULATOR_BLAS_DESCRIPTORS_H
