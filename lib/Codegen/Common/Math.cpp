#include "Common/Math.h"

#include <cfloat>
#include <cmath>
#include <numbers>

using namespace mlir;

namespace ampc::codegen {

namespace {
/// A float type's layout, and how many terms its exp and log series get.
struct Format {
  int mantissaBits, bias, expTerms, logTerms;
};
} // namespace

/// Here an f64 only serves to get an f32 result right, so its series stop
/// early.
static Format formatOf(Term x) {
  return x.element().isF64() ? Format{52, 1023, 9, 7} : Format{23, 127, 6, 4};
}

/// ln 2 in two parts. The first is short, so its small multiples are exact.
static constexpr double kLn2High = 0x1.62e4p-1;
static constexpr double kLn2Low = std::numbers::ln2 - kLn2High;
static constexpr double kInfinity = INFINITY, kNaN = NAN;

Term polynomial(Term x, ArrayRef<double> coefficients) {
  Term sum = x.like(coefficients.back());
  for (double coefficient : llvm::reverse(coefficients.drop_back()))
    sum = sum.mulAdd(x, coefficient);
  return sum;
}

/// A polynomial with the coefficients 1/first!, sign/(first + step)! and so on.
static Term taylor(Term x, int first, int step, double sign, int terms) {
  SmallVector<double> coefficients;
  for (int term = 0; term < terms; ++term)
    coefficients.push_back(std::pow(sign, term) /
                           std::tgamma(first + step * term + 1));
  return polynomial(x, coefficients);
}

Term atMost(Term x, double limit) { return x.unless(x > limit, limit); }
Term atLeast(Term x, double limit) { return x.unless(x < limit, limit); }

Term magnitude(Term x) { return x.apply<math::AbsFOp>(); }
Term nearest(Term x) { return x.apply<math::RoundEvenOp>(); }
static Term inF64(Term x) {
  return x.convert<arith::ExtFOp>(x.builder().getF64Type());
}
static Term inF32(Term x) {
  return x.convert<arith::TruncFOp>(x.builder().getF32Type());
}

/// Adding this to a small number rounds it to an integer, which ends up in the
/// low bits of the sum. Unlike a conversion to an integer, that is defined for
/// a NaN.
static double roundingShift(Term x) {
  return std::ldexp(1.5, formatOf(x).mantissaBits);
}
static Term integerIn(Term shifted) {
  return shifted.reinterpret() -
         shifted.like(roundingShift(shifted)).reinterpret();
}

namespace {
/// e^x as 2^power * (1 + excess).
struct Exponential {
  explicit Exponential(Term x) : format(formatOf(x)) {
    Term shifted = x.mulAdd(std::numbers::log2e, roundingShift(x));
    Term steps = shifted - roundingShift(x);
    Term rest = steps.mulAdd(-kLn2Low, steps.mulAdd(-kLn2High, x));
    power = integerIn(shifted);
    excess = taylor(rest, 2, 1, 1, format.expTerms).mulAdd(rest * rest, rest);
  }

  Term twoTo(Term exponent) const {
    return ((exponent + format.bias) << format.mantissaBits).reinterpret();
  }

  /// Scaling in two steps reaches both the subnormal numbers and infinity.
  Term value() const {
    Term half = power >> 1;
    Term scale = twoTo(half);
    return excess.mulAdd(scale, scale) * twoTo(power - half);
  }

  Format format;
  Term power, excess;
};
} // namespace

Term emitExp(Term x) {
  // Computing an underflow is slow on some CPUs, and masked scores ask for
  // many.
  Term vanishes = x < -104.0;
  Term bounded = atMost(x, 89).unless(vanishes, 0);
  return Exponential(bounded).value().unless(vanishes, 0);
}

/// 2^x in one GPU instruction, which gives zero where the result would be
/// subnormal.
static Term flushingExp2(Term x) {
  CodeBuilder &builder = x.builder();
  return {builder,
          math::Exp2Op::create(builder, Value(x), arith::FastMathFlags::afn)};
}

Term emitRoughExpByExp2(Term x) {
  return flushingExp2(x * std::numbers::log2e);
}

Term emitExpByExp2(Term x) {
  constexpr double kLog2eHigh = float(std::numbers::log2e);
  // Clamping changes no result, and keeps the product's rounding error, `lost`,
  // finite.
  x = x.apply<arith::MaximumFOp>(-110.0).apply<arith::MinimumFOp>(89.0);
  Term power = x * kLog2eHigh;
  Term lost =
      x.mulAdd(std::numbers::log2e - kLog2eHigh, x.mulAdd(kLog2eHigh, -power));
  return power.apply<math::Exp2Op>() * lost.mulAdd(std::numbers::ln2, 1);
}

Term emitExpm1(Term x) {
  Exponential parts(atLeast(atMost(x, 89), -20));
  // The scale is halved, since 2^128 overflows f32 although results just below
  // it do not.
  Term halfScale = parts.twoTo(parts.power - 1);
  Term result = parts.excess.mulAdd(halfScale, halfScale - 0.5) * 2;
  return result.unless(magnitude(x) < double(FLT_EPSILON) / 4, x);
}

Term emitTanh(Term x) {
  Exponential parts(atLeast(atMost(x + x, 20), -20));
  Term scale = parts.twoTo(parts.power);
  Term rise = parts.excess.mulAdd(scale, scale - 1);
  return rise / (rise + 2);
}

Term emitTanhByExp2(Term x) {
  // A least-squares fit of (tanh(x) / x - 1) / x^2 in x^2, below the bound.
  constexpr double kBound = 0.6;
  constexpr double kFit[] = {-0.333332975, 0.133319142, -0.0537831913,
                             0.0207942412, -0.00589346987};
  Term square = x * x;
  Term nearZero = (polynomial(square, kFit) * square).mulAdd(x, x);

  Term growth = flushingExp2(magnitude(x) * (2 * std::numbers::log2e));
  CodeBuilder &builder = x.builder();
  Term halfGap(builder, arith::DivFOp::create(builder, x.like(1), growth + 1,
                                              arith::FastMathFlags::afn));
  return halfGap.mulAdd(-2, 1).apply<math::CopySignOp>(x).unless(
      magnitude(x) < kBound, nearZero);
}

/// ln(x * 2^shift) for a positive normal x, through
/// ln(1 + f) = 2 atanh(f / (2 + f)). The shift may be null.
static Term logOfNormal(Term x, Term shift) {
  Format format = formatOf(x);
  Term bits = x.reinterpret();
  Term power = (bits - x.like(std::numbers::sqrt2 / 2).reinterpret()) >>
               format.mantissaBits;
  Term fraction = (bits - (power << format.mantissaBits)).reinterpret() - 1;
  Term ratio = fraction / (fraction + 2);
  Term square = ratio * ratio;
  SmallVector<double> coefficients;
  for (int term = 0; term < format.logTerms; ++term)
    coefficients.push_back(2.0 / (2 * term + 3));
  // 2 * ratio = fraction - ratio * fraction keeps the leading term exact.
  Term logarithm = polynomial(square, coefficients)
                       .mulAdd(square, -fraction)
                       .mulAdd(ratio, fraction);
  Term steps = power.convert<arith::SIToFPOp>(x.element());
  if (shift)
    steps = steps + shift;
  return steps.mulAdd(kLn2High, steps.mulAdd(kLn2Low, logarithm));
}

Term withLogLimits(Term logarithm, Term x) {
  return Term::select(x < kInfinity, logarithm, x)
      .unless(x < 0, kNaN)
      .unless(x.equals(0), -kInfinity);
}

Term emitLog(Term x) {
  constexpr int lift = FLT_MANT_DIG;
  Term isSubnormal = x < double(FLT_MIN);
  Term normal = x.unless(isSubnormal, x * std::ldexp(1.0, lift));
  Term shift = x.like(0).unless(isSubnormal, -lift);
  return withLogLimits(logOfNormal(normal, shift), x);
}

Term emitLog1p(Term x) {
  Term sum = x + 1;
  Term roundedAway = x - (sum - 1);
  return withLogLimits(logOfNormal(sum, {}) + roundedAway / sum, sum);
}

Term emitPow(Term base, Term exponent) {
  // The logarithm is taken in f64. The exponent multiplies its error, which in
  // f32 would be too large.
  Term size = inF64(magnitude(base));
  Term logarithm = withLogLimits(logOfNormal(size, {}), size) * inF64(exponent);
  return withPowerLimits(
      inF32(Exponential(atLeast(atMost(logarithm, 89), -105)).value()), base,
      exponent);
}

Term withPowerLimits(Term powerOfSize, Term base, Term exponent) {
  Term result = powerOfSize.unless(magnitude(base).equals(1), 1);
  Term half = exponent * 0.5;
  Term isOdd = nearest(exponent).equals(exponent) & nearest(half).differs(half);
  Term hasNoRoot =
      (base < 0) & (base > -kInfinity) & nearest(exponent).differs(exponent);
  return result.unless(isOdd & (base.reinterpret() < 0), -result)
      .unless(hasNoRoot, kNaN)
      .unless(exponent.equals(0), 1);
}

Term emitErf(Term x) {
  // Minimax fits of erf(x) / x - 1 in x^2 up to 1, and of ln erfc(x) in x - 1
  // up to 4, where erf rounds to 1. Both err by about 1e-9.
  Term near =
      polynomial(x * x, {0.128379166, -0.376126258, 0.112835851, -0.026853811,
                         0.00518832574, -0.00080101743, 7.85379045e-05})
          .mulAdd(x, x);
  Term size = magnitude(x);
  Exponential complement(polynomial(
      atMost(size, 4) - 1, {-1.84960552, -2.63896682, -0.843118333, -0.0415007,
                            0.00989090885, -0.00182617423, 0.000185576611}));
  Term scale = complement.twoTo(complement.power);
  Term far = x.like(1) - complement.excess.mulAdd(scale, scale);
  return far.apply<math::CopySignOp>(x).unless(size < 1, near);
}

/// ln erfc(size), times `unit`. It is a minimax fit, whose exponential errs by
/// 3e-8, and goes on falling beyond the point where erfc rounds to zero.
static Term logOfErfc(Term size, double unit) {
  SmallVector<double> fit{-1.12838116,    -0.636583968,    -0.102988003,
                          0.0197399268,   -0.000721106934, -0.000916608128,
                          0.000272211771, -2.68933843e-05};
  for (double &coefficient : fit)
    coefficient *= unit;
  return polynomial(size, fit) * size;
}

static Term onePlusErf(Term x, Term erfcOfSize) {
  return Term::select(x < 0, erfcOfSize, x.like(2) - erfcOfSize);
}

Term emitOnePlusErf(Term x) {
  // From here on, 1 + erf(x) would round to 0 or 2.
  constexpr double kFlat = 4;
  Term size = magnitude(x);
  Exponential parts(logOfErfc(atMost(size, kFlat), 1));
  Term scale = parts.twoTo(parts.power);
  return onePlusErf(x,
                    parts.excess.mulAdd(scale, scale).unless(size > kFlat, 0));
}

Term emitOnePlusErfByExp2(Term x) {
  return onePlusErf(x,
                    flushingExp2(logOfErfc(magnitude(x), std::numbers::log2e)));
}

/// sin(x + quarters * pi / 2)
static Term shiftedSine(Term x, int quarters) {
  // 1 / (2 pi) in pieces of 29 bits. Each one's product with an f32 is exact in
  // f64, so whole turns drop out without error however large x is.
  static constexpr double kTurnsPerRadian[] = {
      0x145f306dp-31,  0x19391054p-60, 0x14fe13abp-89, 0x1d1f534dp-118,
      0x1b81b6c5p-147, 0x5664f10p-176, 0x1c820ff2p-205};
  Term wide = inF64(x);
  Term turns;
  for (double piece : kTurnsPerRadian) {
    Term product = wide * piece;
    Term fraction = product - nearest(product);
    turns = turns ? turns + fraction : fraction;
  }
  Term steps = nearest(turns * 4);
  Term angle = inF32(steps.mulAdd(-0.25, turns) * (2 * std::numbers::pi));
  Term quadrant = integerIn(inF32(steps) + roundingShift(x)) + quarters;

  Term square = angle * angle;
  Term sine = taylor(square, 3, 2, -1, 4).mulAdd(-(square * angle), angle);
  Term cosine = taylor(square, 0, 2, -1, 6);
  Term result = sine.unless((quadrant & 1).differs(0), cosine);
  return result.unless((quadrant & 2).differs(0), -result);
}

Term emitSin(Term x) { return shiftedSine(x, 0); }
Term emitCos(Term x) { return shiftedSine(x, 1); }

} // namespace ampc::codegen
