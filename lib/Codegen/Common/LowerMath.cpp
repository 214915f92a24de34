#include "Common/F64Math.h"
#include "Common/Lowered.h"
#include "Common/Math.h"
#include "ampc/Codegen/Passes.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

namespace ampc {
#define GEN_PASS_DEF_LOWERMATH
#include "ampc/Codegen/Passes.h.inc"
} // namespace ampc

using namespace mlir;
using namespace ampc::codegen;

/// A CPU traps on a divisor of zero, and on the smallest integer over -1.
static Term safeDivisor(Term divisor) {
  return divisor.unless(divisor.equals(0) | divisor.equals(-1), 1);
}

static Term emitQuotient(Term dividend, Term divisor) {
  return dividend.apply<arith::DivSIOp>(safeDivisor(divisor))
      .unless(divisor.equals(-1), -dividend);
}

static Term emitRemainder(Term dividend, Term divisor) {
  return dividend.apply<arith::RemSIOp>(safeDivisor(divisor));
}

static Term emitFloorQuotient(Term dividend, Term divisor) {
  Term quotient = emitQuotient(dividend, divisor);
  Term remainder = dividend - quotient * divisor;
  Term wasRoundedUp = remainder.differs(0) & ((remainder ^ divisor) < 0);
  return quotient.unless(wasRoundedUp, quotient - 1);
}

/// LLVM leaves a shift by the whole width undefined; PyTorch shifts all out.
template <typename Shift>
static Term emitShift(Term bits, Term count) {
  unsigned last = bits.element().getIntOrFloatBitWidth() - 1;
  Term limited = count.apply<arith::MinUIOp>(last);
  Term shifted = bits.apply<Shift>(limited);
  if (std::is_same_v<Shift, arith::ShRSIOp>)
    return shifted;
  return shifted.unless(limited.differs(count), 0);
}

/// Small integer exponents are common, as in GELU, and become products.
static Term emitPower(Term base, Term exponent) {
  APFloat constant(0.0F);
  if (matchPattern(Value(exponent), m_ConstantFloat(&constant))) {
    if (constant.isExactlyValue(2))
      return base * base;
    if (constant.isExactlyValue(3))
      return base * base * base;
  }
  return emitPow(base, exponent);
}

static Term emitRsqrt(Term x) { return x.like(1) / x.apply<math::SqrtOp>(); }

static bool isF64(Operation *op) {
  return op->getNumResults() == 1 &&
         getElementTypeOrSelf(op->getResult(0)).isF64();
}

/// The erf that a sum adds one to, as in GELU, or null.
static math::ErfOp erfPlusOne(Operation *op) {
  if (isa<arith::AddFOp>(op) && !isF64(op))
    for (unsigned side : {0, 1})
      if (matchPattern(op->getOperand(side), m_OneFloat()))
        return op->getOperand(1 - side).getDefiningOp<math::ErfOp>();
  return {};
}

/// Whether `op` is an erf that is only used in `1 + erf(x)`. That sum loses
/// erf's relative accuracy near zero anyway, so it gets one cheaper expansion
/// as a whole.
static bool isOnlyAddedToOne(Operation *op) {
  return isa<math::ErfOp>(op) && llvm::all_of(op->getUsers(), erfPlusOne);
}

static auto *chooseExp(Operation *op, bool hasExp2) {
  auto exp = dyn_cast<math::ExpOp>(op);
  bool isRough = exp && arith::bitEnumContainsAll(exp.getFastmath(),
                                                  arith::FastMathFlags::afn);
  return !hasExp2 ? emitExp : isRough ? emitRoughExpByExp2 : emitExpByExp2;
}

/// What replaces an op, or null if it stays.
static Term expand(Operation *op, CodeBuilder &builder, bool hasExp2) {
  if (isOnlyAddedToOne(op))
    return {};
  if (math::ErfOp erf = erfPlusOne(op)) {
    Term x(builder, erf.getOperand());
    return hasExp2 ? emitOnePlusErfByExp2(x) : emitOnePlusErf(x);
  }
  auto unary = [&](Term (*emit)(Term)) {
    return [=, &builder](auto) { return emit({builder, op->getOperand(0)}); };
  };
  auto binary = [&](Term (*emit)(Term, Term)) {
    return [=, &builder](auto) {
      return emit({builder, op->getOperand(0)}, {builder, op->getOperand(1)});
    };
  };
  if (isF64(op))
    return TypeSwitch<Operation *, Term>(op)
        .Case<math::ExpOp>(unary(f64::emitExp))
        .Case<math::ExpM1Op>(unary(f64::emitExpm1))
        .Case<math::LogOp>(unary(f64::emitLog))
        .Case<math::Log1pOp>(unary(f64::emitLog1p))
        .Case<math::TanhOp>(unary(f64::emitTanh))
        .Case<math::ErfOp>(unary(f64::emitErf))
        .Case<math::SinOp>(unary(f64::emitSin))
        .Case<math::CosOp>(unary(f64::emitCos))
        .Case<math::RsqrtOp>(unary(emitRsqrt))
        .Case<math::PowFOp>(binary(f64::emitPow))
        .Default([](Operation *) { return Term(); });
  return TypeSwitch<Operation *, Term>(op)
      .Case<math::ExpOp>(unary(chooseExp(op, hasExp2)))
      .Case<math::ExpM1Op>(unary(emitExpm1))
      .Case<math::LogOp>(unary(emitLog))
      .Case<math::Log1pOp>(unary(emitLog1p))
      .Case<math::TanhOp>(unary(hasExp2 ? emitTanhByExp2 : emitTanh))
      .Case<math::ErfOp>(unary(emitErf))
      .Case<math::SinOp>(unary(emitSin))
      .Case<math::CosOp>(unary(emitCos))
      .Case<math::RsqrtOp>(unary(emitRsqrt))
      .Case<math::PowFOp>(binary(emitPower))
      .Case<arith::DivSIOp>(binary(emitQuotient))
      .Case<arith::RemSIOp>(binary(emitRemainder))
      .Case<arith::FloorDivSIOp>(binary(emitFloorQuotient))
      .Case<arith::ShLIOp>(binary(emitShift<arith::ShLIOp>))
      .Case<arith::ShRSIOp>(binary(emitShift<arith::ShRSIOp>))
      .Case<arith::ShRUIOp>(binary(emitShift<arith::ShRUIOp>))
      .Default([](Operation *) { return Term(); });
}

/// Whether LLVM would turn an op into a call, which NVPTX cannot make.
static bool needsLibrary(Operation *op) {
  if (isa<math::AbsFOp, math::AbsIOp, math::FloorOp, math::CeilOp,
          math::RoundEvenOp, math::TruncOp, math::SqrtOp, math::FmaOp>(op))
    return false;
  return isa<math::MathDialect>(op->getDialect()) || isa<arith::RemFOp>(op);
}

namespace {
struct LowerMath : ampc::impl::LowerMathBase<LowerMath> {
  void runOnOperation() override {
    auto code = findCode<SymbolOpInterface>(
        getOperation(), "--amp-lower-to-vector or --amp-lower-to-gpu");
    if (!code)
      return signalPassFailure();
    bool isGPU = targetOf(getOperation()).isGPU();
    code->walk([&](Operation *op) {
      CodeBuilder builder(op->getLoc(), op);
      if (Value replacement = expand(op, builder, isGPU)) {
        op->getResult(0).replaceAllUsesWith(replacement);
        op->erase();
      } else if (needsLibrary(op) && !isOnlyAddedToOne(op)) {
        op->emitOpError("is not supported in a kernel");
        signalPassFailure();
      }
    });
    code->walk([](math::ErfOp unused) { unused.erase(); });
  }
};
} // namespace
