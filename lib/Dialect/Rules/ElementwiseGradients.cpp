// Gradient rules for the upstream `arith` and `math` ops. At kinks and ties
// they give what PyTorch gives.

#include "IR/Detail.h"
#include "ampc/Dialect/Rules/Adjoints.h"

#include <numbers>

using namespace mlir;
using namespace ampc;

namespace {

/// What a rule works from: `y = op(x, w)`, and the gradient `g` of `y`.
struct Step {
  Adjoints &adjoints;
  Operation *op;
  Tensor x, w, y, g;

  /// Gives the first operands their contributions.
  template <typename... Contributions>
  void give(Contributions... contributions) const {
    unsigned operand = 0;
    (adjoints.add(op->getOperand(operand++), contributions), ...);
  }
};

/// One operand's gradient in a maximum or minimum: all of `g` where it wins,
/// half in a tie, and none where it `loses`.
Tensor shareOfWinner(const Step &s, Tensor loses) {
  return select(loses, 0, select(equal(s.x, s.w), s.g * 0.5, s.g));
}

void rule(arith::AddFOp, const Step &s) { s.give(s.g, s.g); }
void rule(arith::SubFOp, const Step &s) { s.give(s.g, -s.g); }
void rule(arith::MulFOp, const Step &s) { s.give(s.g * s.w, s.g * s.x); }
void rule(arith::DivFOp, const Step &s) {
  s.give(s.g / s.w, -s.g * (s.y / s.w));
}
void rule(arith::NegFOp, const Step &s) { s.give(-s.g); }
void rule(arith::MaximumFOp, const Step &s) {
  s.give(shareOfWinner(s, less(s.x, s.w)), shareOfWinner(s, less(s.w, s.x)));
}
void rule(arith::MinimumFOp, const Step &s) {
  s.give(shareOfWinner(s, less(s.w, s.x)), shareOfWinner(s, less(s.x, s.w)));
}
void rule(arith::ExtFOp, const Step &s) { s.give(s.g); }
void rule(arith::TruncFOp, const Step &s) { s.give(s.g); }
void rule(arith::SelectOp op, const Step &s) {
  s.adjoints.add(op.getTrueValue(), select(s.x, s.g, 0));
  s.adjoints.add(op.getFalseValue(), select(s.x, 0, s.g));
}

void rule(math::AbsFOp, const Step &s) {
  s.give(select(less(s.x, 0), -s.g, select(equal(s.x, 0), 0, s.g)));
}
void rule(math::FloorOp, const Step &s) { s.give(s.g.filled(0)); }
void rule(math::CeilOp, const Step &s) { s.give(s.g.filled(0)); }
void rule(math::RoundEvenOp, const Step &s) { s.give(s.g.filled(0)); }
void rule(math::TruncOp, const Step &s) { s.give(s.g.filled(0)); }
void rule(math::SqrtOp, const Step &s) { s.give(s.g / (s.y * 2)); }
void rule(math::RsqrtOp, const Step &s) {
  s.give(s.g * -0.5 * s.y * s.y * s.y);
}
void rule(math::ExpOp, const Step &s) { s.give(s.g * s.y); }
void rule(math::ExpM1Op, const Step &s) { s.give(s.g * (s.y + 1)); }
void rule(math::LogOp, const Step &s) { s.give(s.g / s.x); }
void rule(math::Log1pOp, const Step &s) { s.give(s.g / (s.x + 1)); }
void rule(math::PowFOp, const Step &s) {
  s.give(select(equal(s.w, 0), 0, s.g * s.w * power(s.x, s.w - 1)),
         select(equal(s.x, 0) & atLeast(s.w, 0), 0,
                s.g * s.y * s.x.apply<math::LogOp>()));
}
void rule(math::TanhOp, const Step &s) { s.give(s.g * (1 - s.y * s.y)); }
void rule(math::ErfOp, const Step &s) {
  // The fast exp will do: rounding the square has already cost as many digits
  // as it does.
  Tensor bell = s.adjoints.builder.make<math::ExpOp>(Value(-(s.x * s.x)),
                                                     arith::FastMathFlags::afn);
  s.give(s.g * (2 * std::numbers::inv_sqrtpi) * bell);
}
void rule(math::SinOp, const Step &s) {
  s.give(s.g * s.x.apply<math::CosOp>());
}
void rule(math::CosOp, const Step &s) {
  s.give(-s.g * s.x.apply<math::SinOp>());
}

template <typename Op>
struct Rule : Differentiable::ExternalModel<Rule<Op>, Op> {
  void backpropagate(Operation *op, Adjoints &adjoints, Value gradient) const {
    TensorBuilder &b = adjoints.builder;
    rule(cast<Op>(op),
         {adjoints, op, b(op->getOperand(0)), b(op->getOperands().back()),
          b(op->getResult(0)), b(gradient)});
  }
};

} // namespace

void ampc::registerElementwiseGradients(DialectRegistry &registry) {
  registry.addExtension(+[](MLIRContext *context, arith::ArithDialect *) {
    using namespace arith;
    attachRules<Rule, AddFOp, SubFOp, MulFOp, DivFOp, NegFOp, MaximumFOp,
                MinimumFOp, ExtFOp, TruncFOp, SelectOp>(*context);
  });
  registry.addExtension(+[](MLIRContext *context, math::MathDialect *) {
    using namespace math;
    attachRules<Rule, AbsFOp, FloorOp, CeilOp, RoundEvenOp, TruncOp, SqrtOp,
                RsqrtOp, ExpOp, ExpM1Op, LogOp, Log1pOp, PowFOp, TanhOp, ErfOp,
                SinOp, CosOp>(*context);
  });
}
