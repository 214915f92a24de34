// Rounds the operands of a product to FP8, with scales that are powers of two.
//
// A row's scale can be found in the kernel that makes the row, where a tensor's
// would need the whole tensor stored in 16 bits first. So every matrix is
// rounded by rows. A product that sums across those rows cannot take their
// scales out of its sum, and gets a copy with one scale.

#ifndef AMPC_LIB_TRANSFORMS_PRECISION_QUANTIZE_H
#define AMPC_LIB_TRANSFORMS_PRECISION_QUANTIZE_H

#include "ampc/Dialect/Builders/TensorBuilder.h"

namespace ampc {

/// It stands for `bytes` times `scale`, which is an f32 scalar or column.
struct Quantized {
  mlir::Value bytes, scale;

  bool hasOneScale() const { return shapeOf(scale).empty(); }
};

/// An operand of a marked product, with the summed dimension last.
struct Fp8Operand {
  Fp8Operand(MatmulOp product, unsigned number);

  /// The 16-bit matrix as it lies in memory.
  mlir::Value stored;
  /// Whether the product sums across its rows, and not along them.
  bool isTransposed;
  mlir::FloatType format;
};

/// The least power of two for each row that brings it within the format. It is
/// NaN for a row that is not finite, of which the conversion leaves no trace.
Tensor rowScalesOf(Tensor matrix, mlir::FloatType format);

Quantized quantize(Tensor matrix, Tensor scale, mlir::FloatType format);

inline Quantized quantizeRows(Tensor matrix, mlir::FloatType format) {
  return quantize(matrix, rowScalesOf(matrix, format), format);
}

/// Only numbers that become subnormal under that scale lose digits.
Quantized withOneScale(TensorBuilder &b, Quantized rows);

inline Quantized transposeWithOneScale(TensorBuilder &b, Quantized rows) {
  Quantized whole = withOneScale(b, rows);
  return {b(whole.bytes).transposeMatrices(), whole.scale};
}

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_PRECISION_QUANTIZE_H
