// Views of matrices, and the copies that give oneDNN the dense operands that
// its fast kernels need.

#ifndef AMPC_LIB_RUNTIME_CPU_LIBRARY_MATRIX_H
#define AMPC_LIB_RUNTIME_CPU_LIBRARY_MATRIX_H

#include "Library/Simd.h"
#include "Operation.h"

namespace ampc::runtime::cpu {

/// Whether products in f32 are the back end's own, and not oneDNN's.
inline bool usesRegisterProducts() {
  return !supports(dnnl_cpu_isa_avx512_core);
}

/// Strides count elements, and at least one of them is one.
struct Matrix {
  std::byte *data;
  ampc_type type;
  int64_t rowStride, columnStride = 1;
  /// `PackedMatrix` rounds f32 elements to this type as it reads them.
  ampc_type roundsTo = AMPC_F32;

  bool isRowMajor() const { return columnStride == 1; }

  std::byte *at(int64_t row, int64_t column = 0) const {
    return data +
           (row * rowStride + column * columnStride) * int64_t(byteWidth(type));
  }

  /// The part that starts at this element.
  Matrix from(int64_t row, int64_t column = 0) const {
    return {at(row, column), type, rowStride, columnStride, roundsTo};
  }

  Matrix transposed() const {
    return {data, type, columnStride, rowStride, roundsTo};
  }
};

/// Copies into the row-major `to`. A row-major source may be widened to f32 or
/// narrowed from it. A column-major one becomes f32, or is and stays bf16.
void copyMatrix(Matrix from, Matrix to, int64_t rows, int64_t columns);

/// Adds `count` f32 numbers to as many others.
void addTo(std::byte *sums, const std::byte *terms, int64_t count);

/// Adds the rows of the f32 `from` in order to its first, and copies that to
/// `to`.
void addRows(Matrix from, Matrix to, int64_t rows, int64_t columns);

/// A right operand as a `Product` reads it, in panels. oneDNN's have 64
/// columns, and those of the back end's own products 16. Both interleave bf16
/// rows in pairs.
class PackedMatrix {
public:
  static constexpr int64_t kPanelColumns = 64;

  PackedMatrix(int64_t rows, int64_t columns, ampc_type type,
               bool forRegisters = usesRegisterProducts());

  int64_t bytes() const { return ceilDiv(columns, width) * panelBytes(); }

  /// The number of slabs, the units in which threads split the packing. A slab
  /// is a group of the source's contiguous lines.
  int64_t slabs(bool rowMajorSource) const;
  void packSlab(Matrix from, std::byte *to, int64_t slab) const;
  void pack(Matrix from, std::byte *to) const;

private:
  int64_t panelBytes() const { return paddedRows * width * byteWidth(type); }

  int64_t rows, columns, paddedRows, width;
  ampc_type type;
};

} // namespace ampc::runtime::cpu

#endif // AMPC_LIB_RUNTIME_CPU_LIBRARY_MATRIX_H
