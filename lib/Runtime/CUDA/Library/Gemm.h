// A matmul command in the column-major terms of cuBLASLt.

#ifndef AMPC_LIB_RUNTIME_CUDA_LIBRARY_GEMM_H
#define AMPC_LIB_RUNTIME_CUDA_LIBRARY_GEMM_H

#include "ampc/ABI/Program.h"

#include <compare>
#include <library_types.h>

namespace ampc::runtime::cuda {

/// Element (i, j) of matrix b is stored at
/// `b * batchStride + j * leadingDimension + i`.
struct ColumnMajor {
  cudaDataType type = CUDA_R_32F;
  int64_t rows = 1, columns = 1, leadingDimension = 1, batchStride = 0;
  /// Whether the product uses the transpose of what is stored.
  bool transposed = false;
  /// A power of two, in bytes, that divides the address of every matrix.
  uint32_t alignment = 1;

  int64_t batchBytes() const;
  auto operator<=>(const ColumnMajor &) const = default;
};

/// d = op(a) x op(b), for each of `batch` matrices.
struct Gemm {
  int64_t batch = 1;
  ColumnMajor a, b, d;
  /// The alignments of the epilogue's operands. Zero for one that is absent.
  uint32_t biasAlignment = 0, beforeGeluAlignment = 0;
  /// Likewise, of the scales of FP8 operands.
  uint32_t aScaleAlignment = 0, bScaleAlignment = 0;
  /// Whether the product is added to `d`.
  bool accumulates = false;

  bool hasEpilogue() const { return biasAlignment || beforeGeluAlignment; }
  auto operator<=>(const Gemm &) const = default;
};

/// The arena's address is a multiple of `kArenaAlignment`, and every other
/// base's is a multiple of `kOperandAlignment`.
inline constexpr uint32_t kArenaAlignment = 256, kOperandAlignment = 16;

/// A row-major matrix is the column-major storage of its transpose, so this
/// computes out^T = rhs^T x lhs^T: `a` is the command's `rhs`, and `b` its
/// `lhs`. Throws if an operand is neither row-major nor column-major.
Gemm toGemm(const Matmul &matmul);
Gemm toGemm(const ScaledMatmul &matmul);

} // namespace ampc::runtime::cuda

#endif // AMPC_LIB_RUNTIME_CUDA_LIBRARY_GEMM_H
