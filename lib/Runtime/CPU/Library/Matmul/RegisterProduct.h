// The back end's own f32 product, for CPUs without AVX-512. There oneDNN 3.2
// takes no packed operand, and copies both again in every call.

#ifndef AMPC_LIB_RUNTIME_CPU_LIBRARY_MATMUL_REGISTERPRODUCT_H
#define AMPC_LIB_RUNTIME_CPU_LIBRARY_MATMUL_REGISTERPRODUCT_H

#include "Library/Matrix.h"
#include "Library/Simd.h"

#include <algorithm>

namespace ampc::runtime::cpu {

/// The rows of the result that stay in registers, beside `kLanes` columns.
constexpr int64_t kRegisterRows = 6;

/// A right operand in panels of `kLanes` columns. The last panel is padded to
/// that width.
struct Panels {
  const float *data;
  int64_t rowStride, panelStride;
};

struct ProductSizes {
  int64_t m, n, k;
};

inline ProductSizes sizesOf(const Matmul &matmul) {
  return {matmul.m, matmul.n, matmul.k};
}

/// Memory that a later copy will touch. A product prefetches it bit by bit
/// while it computes.
struct Lookahead {
  Lookahead() = default;
  Lookahead(Matrix source, int64_t rows, int64_t columns);

  /// Prefetches up to `count` runs, and removes them.
  AMPC_INLINE void fetch(int64_t count) {
    constexpr int64_t kLineBytes = 64;
    for (; count > 0 && runs > 0; --count, --runs, data += stride)
      for (int64_t at = 0; at < runBytes + kLineBytes - 1; at += kLineBytes)
        __builtin_prefetch(data + std::min(at, runBytes - 1), /*write*/ 0,
                           /*into L2*/ 2);
  }

  /// There are `runs` of contiguous bytes, `stride` bytes apart.
  const std::byte *data = nullptr;
  int64_t runs = 0, runBytes = 0, stride = 0;
};

/// `lhs` has any strides, and `out` is row-major. Each sum is taken in order.
/// One panel should fit the L1 cache.
void multiplyInRegisters(Matrix lhs, Panels rhs, Matrix out, ProductSizes sizes,
                         bool accumulates, std::array<Lookahead, 2> ahead = {});

} // namespace ampc::runtime::cpu

#endif // AMPC_LIB_RUNTIME_CPU_LIBRARY_MATMUL_REGISTERPRODUCT_H
