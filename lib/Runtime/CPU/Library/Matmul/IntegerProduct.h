// Products of bf16 matrices in 16-bit integers, for CPUs with no bf16 unit. One
// instruction multiplies twice as many of those as an FMA does floats.
//
// Each line along the depth, which is a row of the left operand or a column of
// the right, has a power of two as its scale. That brings the line's norm just
// below 2^15, so by Cauchy-Schwarz no sum can overflow 32 bits. An element
// keeps all its 8 bits unless it is under a 128th to a 256th of its line's
// norm.

#ifndef AMPC_LIB_RUNTIME_CPU_LIBRARY_MATMUL_INTEGERPRODUCT_H
#define AMPC_LIB_RUNTIME_CPU_LIBRARY_MATMUL_INTEGERPRODUCT_H

#include "RegisterProduct.h"

namespace ampc::runtime::cpu {

/// Whether this CPU is faster in integers, and the product is large enough to
/// repay the quantizing. `keepsRhs` says that its right operand is quantized
/// once for many products.
bool gainsFromIntegers(ampc_type type, ProductSizes sizes,
                       bool keepsRhs = false);

/// Lines of one operand, in panels of `kLanes`. It owns no memory.
class QuantizedLines {
public:
  /// Longer lines would leave their elements fewer bits.
  static constexpr int64_t kMostDepth = 256;

  /// The bytes of a panel and its scales. They are a multiple of 64.
  static int64_t panelBytes(int64_t depth);
  static int64_t bytes(int64_t depth, int64_t lines) {
    return ceilDiv(lines, kLanes) * panelBytes(depth);
  }

  /// The lines are the columns of `source`, which is bf16 or is rounded to it.
  QuantizedLines(Matrix source, int64_t depth, int64_t lines, std::byte *memory)
      : source(source), depth(depth), lines(lines), memory(memory) {}

  void quantize() const;

  Matrix source;
  int64_t depth, lines;
  std::byte *memory;
};

/// Multiplies one block of the left operand by strips of the right one.
class IntegerProduct {
public:
  static constexpr int64_t kMostRows = 512;

  static int64_t scratchBytes(int64_t rows, int64_t depth);

  /// Quantizes `lhs`.
  IntegerProduct(Matrix lhs, int64_t rows, int64_t depth, std::byte *scratch);

  /// `out` is f32 and row-major. A part that integers would get wrong is
  /// computed in f32: one with a line that is not finite or is extreme in size,
  /// and one where a line's large elements meet only small ones.
  void multiply(const QuantizedLines &rhs, Matrix out, bool accumulates,
                std::array<Lookahead, 2> ahead = {});

private:
  void multiplyInF32(const QuantizedLines &rhs, int64_t row, int64_t column,
                     Matrix out, bool accumulates);

  Matrix lhs;
  QuantizedLines rows;
  /// Copies in f32, which are made when first needed: of each panel of the left
  /// operand, and of the right one's latest.
  std::byte *wideColumns, *wideRows;
  uint32_t widenedRowPanels = 0;
  int64_t widenedColumn = -1;
};

} // namespace ampc::runtime::cpu

#endif // AMPC_LIB_RUNTIME_CPU_LIBRARY_MATMUL_INTEGERPRODUCT_H
