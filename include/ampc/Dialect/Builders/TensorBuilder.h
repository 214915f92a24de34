// Builds tensor IR from ordinary C++ expressions, so that a gradient rule or an
// optimizer reads like its formula.

#ifndef AMPC_DIALECT_BUILDERS_TENSORBUILDER_H
#define AMPC_DIALECT_BUILDERS_TENSORBUILDER_H

#include "ampc/Dialect/IR/Ops.h"
#include "mlir/IR/Builders.h"

namespace ampc {

using Shape = llvm::SmallVector<int64_t>;

/// A tensor value, with the builder that further ops on it go to.
class Tensor : public mlir::Value {
public:
  Tensor() = default;
  Tensor(TensorBuilder &builder, Value value)
      : Value(value), builder(&builder) {}

  /// A constant of this shape and type.
  Tensor filled(double number) const;
  /// Converts between number types, or from a boolean.
  Tensor to(mlir::Type element) const;
  Tensor widened() const;

  Tensor reshape(llvm::ArrayRef<int64_t> shape) const;
  Tensor transpose(llvm::ArrayRef<int64_t> permutation) const;
  /// Swaps the last two dimensions.
  Tensor transposeMatrices() const;
  Tensor broadcast(llvm::ArrayRef<int64_t> shape) const;
  Tensor slice(int64_t dim, int64_t start, int64_t length) const;
  /// Adds zeros, or copies of `fill`, at both ends of a dimension.
  Tensor pad(int64_t dim, int64_t before, int64_t after, double fill = 0) const;

  Tensor reduce(Combiner combiner, llvm::ArrayRef<int64_t> dims) const;
  Tensor reduceAll(Combiner combiner) const;
  /// Reduces the last dimension to size one, so the result broadcasts back.
  Tensor reduceRows(Combiner combiner) const;
  Tensor rowMean() const;

  template <typename Op>
  Tensor apply() const;

  TensorBuilder &getBuilder() const { return *builder; }

private:
  TensorBuilder *builder = nullptr;
};

class TensorBuilder : public mlir::ImplicitLocOpBuilder {
public:
  /// Inserts before `op`, with its location.
  explicit TensorBuilder(mlir::Operation *op)
      : ImplicitLocOpBuilder(op->getLoc(), op) {}

  Tensor operator()(mlir::Value value) { return {*this, value}; }

  /// Creates an op with one result, or returns what it folds to.
  template <typename Op, typename... Args>
  Tensor make(Args &&...args) {
    return {*this, createOrFold<Op>(std::forward<Args>(args)...)};
  }

  Tensor constant(mlir::RankedTensorType type, double number);
  Tensor scalar(mlir::Type element, double number);
  /// For integers that a double cannot hold.
  Tensor integer(mlir::Type element, uint64_t bits);
  Tensor iota(llvm::ArrayRef<int64_t> shape, int64_t dim, mlir::Type element);
  Tensor concat(mlir::ValueRange pieces, int64_t dim);
  Tensor matmul(mlir::Value lhs, mlir::Value rhs, mlir::Type element);
  Tensor load(StateOp state);
  void store(StateOp state, mlir::Value value);
  /// Copies the ops of a function of one block, and returns its results.
  llvm::SmallVector<mlir::Value> inlineBody(mlir::func::FuncOp function,
                                            mlir::ValueRange arguments);
};

template <typename Op>
Tensor Tensor::apply() const {
  return builder->make<Op>(Value(*this));
}

/// One side of an elementwise op. A number takes the other side's type, and the
/// shapes broadcast against each other.
struct Operand {
  Operand(Tensor tensor) : tensor(tensor) {}
  Operand(double number) : number(number) {}

  Tensor tensor;
  double number = 0;
};

Tensor operator+(Operand lhs, Operand rhs);
Tensor operator-(Operand lhs, Operand rhs);
Tensor operator*(Operand lhs, Operand rhs);
Tensor operator/(Operand lhs, Operand rhs);
Tensor operator-(Tensor operand);
Tensor operator&(Operand lhs, Operand rhs);
Tensor operator|(Operand lhs, Operand rhs);
Tensor operator^(Operand lhs, Operand rhs);
Tensor logicalNot(Tensor operand);
Tensor shiftRight(Tensor bits, unsigned count);
Tensor maximum(Operand lhs, Operand rhs);
Tensor minimum(Operand lhs, Operand rhs);
Tensor power(Operand base, Operand exponent);

/// Comparisons are false for NaN, and signed for integers.
Tensor equal(Operand lhs, Operand rhs);
Tensor less(Operand lhs, Operand rhs);
Tensor atLeast(Operand lhs, Operand rhs);
Tensor isFinite(Tensor operand);
Tensor select(Tensor condition, Operand ifTrue, Operand ifFalse);

} // namespace ampc

#endif // AMPC_DIALECT_BUILDERS_TENSORBUILDER_H
