// What a gradient rule sees of the backward pass that is being built.

#ifndef AMPC_DIALECT_RULES_ADJOINTS_H
#define AMPC_DIALECT_RULES_ADJOINTS_H

#include "ampc/Dialect/Builders/TensorBuilder.h"

namespace ampc {

/// Only such a tensor can have a gradient.
inline bool isFloat(mlir::Value tensor) {
  return llvm::isa<mlir::FloatType>(elementOf(tensor));
}

class Adjoints {
public:
  explicit Adjoints(TensorBuilder &builder) : builder(builder) {}

  /// Adds a contribution, of any float type, to the gradient of `value`. A rule
  /// need not ask whether it is wanted: what nothing reads is erased.
  void add(mlir::Value value, mlir::Value contribution);

  /// As `add`, for a large value that many layers may share. The contribution
  /// is at once made as small as it can be and added to the earlier ones.
  void addEagerly(mlir::Value value, mlir::Value contribution);

  bool contains(mlir::Value value) const {
    return contributions.contains(value);
  }

  /// The sum of the contributions, taken in f32 and given as
  /// `gradientType(value)`, or as f32 on its way from an op with a scale of its
  /// own. Null if there are none.
  Tensor total(mlir::Value value);

  /// Whether the value is a state or an argument marked as a weight, or plain
  /// arithmetic on those, as a normalized weight is.
  static bool isWeight(mlir::Value value);

  /// An activation's gradient has the activation's type. A weight's is f32.
  static mlir::Type gradientType(mlir::Value value);

  TensorBuilder &builder;
  /// The factor that all the gradients carry, or null if there is none.
  mlir::Value lossScale;
  /// The scale of the op whose rule is running. `total` multiplies by it before
  /// it rounds, and `add` divides by it in f32.
  double opScale = 1;
  mlir::SymbolTableCollection symbols;

private:
  void addToRunningSum(mlir::Value value, mlir::Value contribution);

  llvm::DenseMap<mlir::Value, llvm::SmallVector<mlir::Value, 1>> contributions;
  /// The values whose gradients may be too small for 16 bits.
  llvm::DenseSet<mlir::Value> unscaled;
};

} // namespace ampc

#endif // AMPC_DIALECT_RULES_ADJOINTS_H
