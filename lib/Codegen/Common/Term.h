// Scalar and vector arithmetic, and structured control flow, written as C++.

#ifndef AMPC_CODEGEN_COMMON_TERM_H
#define AMPC_CODEGEN_COMMON_TERM_H

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/TypeUtilities.h"

#include <concepts>

namespace ampc::codegen {

using CodeBuilder = mlir::ImplicitLocOpBuilder;

/// A value whose operators emit ops. Integers are signed. An operand may be a
/// number, and a scalar that meets a vector is broadcast.
class Term : public mlir::Value {
public:
  Term() = default;
  Term(CodeBuilder &builder, mlir::Value value)
      : Value(value), owner(&builder) {}

  static Term constant(CodeBuilder &builder, mlir::Type type, int64_t number);
  static Term integer(CodeBuilder &builder, int64_t number) {
    return constant(builder, builder.getI64Type(), number);
  }
  /// The vector 0, step, 2 * step and so on.
  static Term ramp(CodeBuilder &builder, mlir::Type element, int64_t width,
                   int64_t step);

  CodeBuilder &builder() const { return *owner; }
  mlir::Type element() const { return mlir::getElementTypeOrSelf(getType()); }
  bool isFloat() const { return element().isFloat(); }
  /// The number of lanes, which is one for a scalar.
  int64_t width() const;
  /// Broadcasts a scalar, and leaves a vector as it is.
  Term spread(int64_t width) const;
  Term lane(int64_t position) const;

  /// A number as a constant of this term's type. A term is returned as it is.
  Term like(Term other) const { return other; }
  Term like(std::integral auto number) const {
    return constant(*owner, getType(), int64_t(number));
  }
  Term like(double number) const;

  template <typename Op>
  Term apply() const {
    return {*owner, owner->createOrFold<Op>(Value(*this))};
  }
  template <typename Op>
  Term apply(auto other, auto... leading) const {
    Term rhs = like(other).spread(width());
    Value lhs = spread(rhs.width());
    return {*owner, owner->createOrFold<Op>(leading..., lhs, Value(rhs))};
  }
  template <typename Op>
  Term convert(mlir::Type element) const {
    return {*owner,
            owner->createOrFold<Op>(shaped(element, width()), Value(*this))};
  }
  /// The same bits, as a float if they were an integer and the reverse.
  Term reinterpret() const;

  Term operator+(auto other) const {
    return byKind<mlir::arith::AddFOp, mlir::arith::AddIOp>(other);
  }
  Term operator-(auto other) const {
    return byKind<mlir::arith::SubFOp, mlir::arith::SubIOp>(other);
  }
  Term operator*(auto other) const {
    return byKind<mlir::arith::MulFOp, mlir::arith::MulIOp>(other);
  }
  /// Integer operands of `/` and `%` must not be negative.
  Term operator/(auto other) const {
    return byKind<mlir::arith::DivFOp, mlir::arith::DivUIOp>(other);
  }
  Term operator%(auto other) const {
    return apply<mlir::arith::RemUIOp>(other);
  }
  Term operator-() const {
    return isFloat() ? apply<mlir::arith::NegFOp>() : like(0) - *this;
  }
  Term operator&(auto other) const { return apply<mlir::arith::AndIOp>(other); }
  Term operator|(auto other) const { return apply<mlir::arith::OrIOp>(other); }
  Term operator^(auto other) const { return apply<mlir::arith::XOrIOp>(other); }
  Term operator<<(auto other) const {
    return apply<mlir::arith::ShLIOp>(other);
  }
  Term operator>>(auto other) const {
    return apply<mlir::arith::ShRSIOp>(other);
  }

  /// As in C++, only `differs` holds for a NaN.
  Term operator<(auto other) const {
    return compare(FloatOrder::OLT, IntegerOrder::slt, like(other));
  }
  Term operator>(auto other) const {
    return compare(FloatOrder::OGT, IntegerOrder::sgt, like(other));
  }
  Term equals(auto other) const {
    return compare(FloatOrder::OEQ, IntegerOrder::eq, like(other));
  }
  Term differs(auto other) const {
    return compare(FloatOrder::UNE, IntegerOrder::ne, like(other));
  }

  /// `this * factor + addend`, rounded once where the target can.
  Term mulAdd(auto factor, auto addend) const {
    Term second = like(factor);
    return fuse(second, like(addend));
  }
  /// This term, but `other` in the lanes where `condition` holds.
  Term unless(Term condition, auto other) const {
    return select(condition, like(other), *this);
  }

  static Term select(Term condition, Term onTrue, Term onFalse);
  static mlir::Type shaped(mlir::Type element, int64_t width);

private:
  using FloatOrder = mlir::arith::CmpFPredicate;
  using IntegerOrder = mlir::arith::CmpIPredicate;

  template <typename FloatOp, typename IntegerOp>
  Term byKind(auto other) const {
    return isFloat() ? apply<FloatOp>(other) : apply<IntegerOp>(other);
  }
  Term compare(FloatOrder floats, IntegerOrder integers, Term other) const;
  Term fuse(Term factor, Term addend) const;

  CodeBuilder *owner = nullptr;
};

using Terms = llvm::SmallVector<Term>;

/// The conjunction of two conditions. A null condition is a true one.
Term both(Term first, Term second);

/// An scf.for that carries terms from one iteration to the next.
Terms emitLoop(Term begin, Term end, Term step, llvm::ArrayRef<Term> initial,
               llvm::function_ref<Terms(Term, Terms)> body);
void emitLoop(Term begin, Term end, Term step,
              llvm::function_ref<void(Term)> body);

/// An scf.if, or just the body if the condition is null.
void emitIf(Term condition, llvm::function_ref<void()> body);
/// An scf.if that gives the body's term, or zero where the condition is false.
Term emitOrZero(Term condition, llvm::function_ref<Term()> body);

} // namespace ampc::codegen

#endif // AMPC_CODEGEN_COMMON_TERM_H
