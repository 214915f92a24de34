#include "RegisterProduct.h"

#include <algorithm>

namespace ampc::runtime::cpu {

template <int64_t Rows>
AMPC_INLINE static inline void multiplyTile(Matrix lhs, Panels rhs, Matrix out,
                                            int64_t columns, int64_t depth,
                                            bool accumulates) {
  auto *results = reinterpret_cast<float *>(out.data);
  Floats sums[Rows] = {};
#pragma unroll
  for (int64_t row = 0; row < Rows; ++row)
    __builtin_prefetch(results + row * out.rowStride, /*write*/ 1);
  const float *factors[Rows];
#pragma unroll
  for (int64_t row = 0; row < Rows; ++row) {
    factors[row] =
        reinterpret_cast<const float *>(lhs.data) + row * lhs.rowStride;
    // Or the compiler derives each from the last, in a chain as slow as the
    // sums.
    asm("" : "+r"(factors[row]));
  }
  const float *terms = rhs.data;
  // Unrolled, it runs out of registers.
#pragma nounroll
  for (int64_t step = 0; step < depth; ++step) {
    auto term = load<Floats>(terms);
#pragma unroll
    for (int64_t row = 0; row < Rows; ++row)
      sums[row] += factors[row][step * lhs.columnStride] * term;
    terms += rhs.rowStride;
  }
#pragma unroll
  for (int64_t row = 0; row < Rows; ++row) {
    float *result = results + row * out.rowStride;
    if (accumulates)
      sums[row] += loadFloats<AMPC_F32>(result, columns);
    storeFloats<AMPC_F32>(result, sums[row], columns);
  }
}

/// Fewer than four rows leave the multipliers waiting, so the last two tiles
/// share what is left.
static int64_t nextTileRows(int64_t left) {
  if (left <= kRegisterRows)
    return left;
  return std::min(kRegisterRows, ceilDiv(left, 2));
}

void multiplyInRegisters(Matrix lhs, Panels rhs, Matrix out, ProductSizes sizes,
                         bool accumulates) {
  vectorized([=]() AMPC_INLINE {
    Panels panel = rhs;
    for (int64_t column = 0; column < sizes.n; column += kLanes) {
      for (int64_t row = 0, rows = 0; row < sizes.m; row += rows) {
        rows = nextTileRows(sizes.m - row);
        [&]<int64_t... Fewer>(
            std::integer_sequence<int64_t, Fewer...>) AMPC_INLINE {
          ((rows == Fewer + 1 ? multiplyTile<Fewer + 1>(
                                    lhs.from(row), panel, out.from(row, column),
                                    sizes.n - column, sizes.k, accumulates)
                              : void()),
           ...);
        }(std::make_integer_sequence<int64_t, kRegisterRows>());
      }
      panel.data += panel.panelStride;
    }
  });
}

} // namespace ampc::runtime::cpu
