#ifndef AMPC_LIB_RUNTIME_CPU_LIBRARY_MATMUL_MATMULOPERAND_H
#define AMPC_LIB_RUNTIME_CPU_LIBRARY_MATMUL_MATMULOPERAND_H

#include "Library/Matrix.h"

namespace ampc::runtime::cpu {

/// A batch of matrices. The stride of a dimension of size one is arbitrary in
/// a command; here it is whichever makes the matrix simplest.
class MatmulOperand {
public:
  MatmulOperand(const Strided<3> &source, int64_t rows, int64_t columns,
                ampc_type roundsTo = AMPC_F32)
      : source(source), roundsTo(roundsTo), rowStride(source.strides[1]),
        columnStride(columns == 1 ? 1 : source.strides[2]) {
    if (rows == 1)
      rowStride = isRowMajor() ? columns : 1;
    if (rowStride != 1 && columnStride != 1)
      throw Error("a matmul operand is neither row-major nor column-major");
    dense = isRowMajor() && rowStride == columns;
  }

  bool isRowMajor() const { return columnStride == 1; }
  bool isDense() const { return dense; }

  Matrix get(const Frame &frame, int64_t batch) const {
    int64_t offset = batch * source.strides[0] * byteWidth(source.type);
    return {frame[source.address] + offset, source.type, rowStride,
            columnStride, roundsTo};
  }

private:
  const Strided<3> &source;
  ampc_type roundsTo;
  int64_t rowStride, columnStride;
  bool dense;
};

} // namespace ampc::runtime::cpu

#endif // AMPC_LIB_RUNTIME_CPU_LIBRARY_MATMUL_MATMULOPERAND_H
