// Builds an `amp.loop`, taking in each operand where the body first needs it.

#ifndef AMPC_DIALECT_BUILDERS_LOOPBUILDER_H
#define AMPC_DIALECT_BUILDERS_LOOPBUILDER_H

#include "ampc/Dialect/Builders/TensorBuilder.h"

namespace ampc {

/// The tensors that it hands out build in the body.
class LoopBuilder {
public:
  LoopBuilder(TensorBuilder &outer, int64_t count, bool reverse);

  enum class Keep { Last, History };

  TensorBuilder &body() { return inner; }

  Tensor carry(mlir::Value initial, Keep keep);
  /// This iteration's position of a sequence.
  Tensor over(mlir::Value sequence);
  Tensor with(mlir::Value invariant);

  /// Gives a carried value its next one.
  void update(mlir::Value carried, mlir::Value next);
  /// Makes a sequence of what each iteration gives `value`.
  void collect(mlir::Value value) { collected.push_back(value); }

  /// Ends the body, and inserts the loop.
  LoopOp finish();
  /// The finished loop's result for a carried or a collected value.
  Tensor resultFor(mlir::Value value) const;

private:
  Tensor addArgument(size_t position, mlir::Type type);

  TensorBuilder &outer;
  TensorBuilder inner;
  int64_t count;
  bool reverse;
  std::unique_ptr<mlir::Block> block = std::make_unique<mlir::Block>();
  llvm::SmallVector<mlir::Value> initials, sequences, invariants, collected;
  /// For each carried value.
  llvm::SmallVector<mlir::Value> nextValues;
  llvm::SmallVector<mlir::Type> resultTypes;
  llvm::DenseMap<mlir::Value, mlir::Value> results;
};

} // namespace ampc

#endif // AMPC_DIALECT_BUILDERS_LOOPBUILDER_H
