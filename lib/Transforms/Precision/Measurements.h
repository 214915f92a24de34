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

/// Prepares the backward pass for a replay: the update goes, and the gradients
/// of outputs become ordinary inputs. The loss scale becomes a state that the
/// replay sets, or with `keepsFixedScale` may be the module's constant.
void takeOverGradients(mlir::func::FuncOp function, bool keepsFixedScale);

/// Whether the op's result has all the elements of its operand, and no others.
bool onlyMovesElements(mlir::Operation *op);

/// The elements of `value` as an f32 vector, in memory order. Views that only
/// move or repeat elements are skipped.
Tensor elementsOf(Tensor value);

/// At most `count` evenly spaced positions of a dimension.
Tensor sampleAlong(Tensor source, int64_t dim, int64_t count);

/// An evenly spaced sample of all elements, as a vector.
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
