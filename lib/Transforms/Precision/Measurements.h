// Turns a step into a function that returns only measurements.

#ifndef AMPC_LIB_TRANSFORMS_PRECISION_MEASUREMENTS_H
#define AMPC_LIB_TRANSFORMS_PRECISION_MEASUREMENTS_H

#include "ampc/Dialect/Builders/TensorBuilder.h"

namespace ampc {

/// Erases the function's assertions and stores.
void eraseEffects(mlir::func::FuncOp function);

/// Lets no gradient enter through the function's outputs of these numbers.
void detachOutputs(mlir::func::FuncOp function,
                   llvm::ArrayRef<int64_t> numbers);

/// Whether the op's result has all the elements of its operand, and no others.
bool onlyMovesElements(mlir::Operation *op);

/// The elements of `value` as an f32 vector, in memory order. Views that only
/// move or repeat elements are skipped.
Tensor elementsOf(Tensor value);

/// An evenly spaced sample of a vector.
Tensor sampleOf(Tensor elements);

class Measurements {
public:
  /// Adds a `runtime::Probe` with its outputs, and returns its number. `label`
  /// has the attributes of an `amp.probe`.
  int64_t add(mlir::NamedAttrList label, mlir::Location loc,
              llvm::ArrayRef<int64_t> parents,
              llvm::ArrayRef<mlir::Value> numbers);

  /// Makes the function a lone `@forward` that returns them all.
  void returnFrom(mlir::func::FuncOp function) const;

private:
  llvm::SmallVector<mlir::Attribute> entries;
  llvm::SmallVector<mlir::Value> outputs;
};

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_PRECISION_MEASUREMENTS_H
