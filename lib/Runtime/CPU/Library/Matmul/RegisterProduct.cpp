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
    // Hides the pointer from the compiler. Otherwise it derives each row's
    // address from the previous one, in a dependency chain as slow as the sums.
    asm("" : "+r"(factors[row]));
  }
  const float *terms = rhs.data;
  // Unrolled, this loop runs out of registers.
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

/// The rows of the next tile. Fewer than four leave the multipliers idle, so
/// the last two tiles split the remaining rows evenly.
static int64_t nextTileRows(int64_t left) {
  if (left <= kRegisterRows)
    return left;
  return std::min(kRegisterRows, ceilDiv(left, 2));
}

Lookahead::Lookahead(Matrix source, int64_t rows, int64_t columns)
    : data(source.data) {
  auto size = int64_t(byteWidth(source.type));
  bool isRowMajor = source.isRowMajor();
  runs = isRowMajor ? rows : columns;
  runBytes = size * (isRowMajor ? columns : rows);
  stride = size * (isRowMajor ? source.rowStride : source.columnStride);
}

void multiplyInRegisters(Matrix lhs, Panels rhs, Matrix out, ProductSizes sizes,
                         bool accumulates, std::array<Lookahead, 2> ahead) {
  int64_t runsPerTile = 0;
  if (int64_t runs = ahead[0].runs + ahead[1].runs)
    runsPerTile = ceilDiv(runs, ceilDiv(sizes.m, kRegisterRows) *
                                    ceilDiv(sizes.n, kLanes));
  vectorized([=]() AMPC_INLINE {
    Panels panel = rhs;
    auto [first, second] = ahead;
    for (int64_t column = 0; column < sizes.n; column += kLanes) {
      for (int64_t row = 0, rows = 0; row < sizes.m; row += rows) {
        rows = nextTileRows(sizes.m - row);
        (first.runs > 0 ? first : second).fetch(runsPerTile);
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
