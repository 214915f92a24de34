// The amp dialect and its ops.

#ifndef AMPC_DIALECT_IR_OPS_H
#define AMPC_DIALECT_IR_OPS_H

#include "ampc/Dialect/IR/Phases.h"
#include "ampc/Dialect/Rules/Range.h"
#include "ampc/Support/Assert.h"
#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/SymbolTable.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

namespace ampc {
class Adjoints;
class TensorBuilder;

/// The views of a stored tensor that a command can read without a copy.
struct OperandLayout {
  enum class Strides {
    Any,
    Dense,
    /// [batch, position, head, feature], with features next to one another.
    DenseRows,
    /// As `DenseRows`, and every row starts at a multiple of 16 bytes.
    AlignedRows,
    /// [batch, row, column], with each matrix row-major or column-major.
    Matrices
  };
  Strides strides = Strides::Dense;
  /// The bytes that must divide the view's offset.
  int64_t alignment = 1;
};
} // namespace ampc

#include "ampc/Dialect/IR/Dialect.h.inc"
#include "ampc/Dialect/IR/Enums.h.inc"
#include "ampc/Dialect/IR/Interfaces.h.inc"

#define GET_OP_CLASSES
#include "ampc/Dialect/IR/Ops.h.inc"

namespace ampc {

/// Adds the amp dialect, and its rules for `arith` and `math` ops.
void registerAmpDialect(mlir::DialectRegistry &registry);

inline mlir::RankedTensorType typeOf(mlir::Value tensor) {
  return llvm::cast<mlir::RankedTensorType>(tensor.getType());
}
inline llvm::ArrayRef<int64_t> shapeOf(mlir::Value tensor) {
  return typeOf(tensor).getShape();
}
inline mlir::Type elementOf(mlir::Value tensor) {
  return typeOf(tensor).getElementType();
}
inline int64_t sizeOf(mlir::Value tensor) {
  return typeOf(tensor).getNumElements();
}
inline bool isFp8(mlir::Type element) {
  return llvm::isa<mlir::Float8E4M3FNType, mlir::Float8E5M2Type>(element);
}
/// A boolean takes one byte.
inline int64_t bytesOf(mlir::Value tensor) {
  return sizeOf(tensor) * ((typeOf(tensor).getElementTypeBitWidth() + 7) / 8);
}

} // namespace ampc

#endif // AMPC_DIALECT_IR_OPS_H
