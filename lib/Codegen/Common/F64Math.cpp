#include "Common/F64Math.h"

#include "Common/Math.h"

#include <cfloat>
#include <cmath>
#include <numbers>

using namespace mlir;

namespace ampc::codegen::f64 {

static constexpr int kMantissaBits = DBL_MANT_DIG - 1, kBias = DBL_MAX_EXP - 1;
/// What ln 2 and 2 pi have beyond their nearest f64.
static constexpr double kLn2Low = 0x1.abc9e3b39803fp-56,
                        kTurnLow = 0x1.1a62633145c07p-52;

namespace {
/// A finite number as its nearest f64 and the remainder.
struct DoubleDouble {
  Term high, low;
};

/// `large` is zero, or no smaller in magnitude than `small`.
DoubleDouble orderedSum(Term large, Term small) {
  Term high = large + small;
  return {high, small - (high - large)};
}

DoubleDouble exactSum(Term a, Term b) {
  Term high = a + b, fromB = high - a;
  return {high, (a - (high - fromB)) + (b - fromB)};
}

DoubleDouble exactProduct(Term a, Term b) {
  Term high = a * b;
  return {high, a.mulAdd(b, -high)};
}

DoubleDouble operator+(DoubleDouble a, Term b) {
  DoubleDouble sum = exactSum(a.high, b);
  return orderedSum(sum.high, sum.low + a.low);
}

DoubleDouble operator+(DoubleDouble a, DoubleDouble b) {
  DoubleDouble sum = exactSum(a.high, b.high);
  return orderedSum(sum.high, sum.low + a.low + b.low);
}

DoubleDouble operator*(DoubleDouble a, Term b) {
  DoubleDouble product = exactProduct(a.high, b);
  return orderedSum(product.high, a.low.mulAdd(b, product.low));
}

DoubleDouble operator*(DoubleDouble a, DoubleDouble b) {
  DoubleDouble product = exactProduct(a.high, b.high);
  return orderedSum(product.high,
                    a.low.mulAdd(b.high, a.high.mulAdd(b.low, product.low)));
}

DoubleDouble operator/(DoubleDouble a, DoubleDouble b) {
  Term guess = a.high / b.high;
  Term rest = (-guess).mulAdd(b.low, (-guess).mulAdd(b.high, a.high) + a.low);
  return orderedSum(guess, rest / b.high);
}
} // namespace

/// The sum of x^n / denominator(n) for n below `terms`. Only the leading terms
/// are large enough to need their remainders.
static DoubleDouble series(DoubleDouble x, int terms,
                           function_ref<double(int)> denominator) {
  constexpr int kLeadingTerms = 4;
  Term tail = x.high.like(1 / denominator(terms - 1));
  for (int n = terms - 2; n >= kLeadingTerms; --n)
    tail = tail.mulAdd(x.high, 1 / denominator(n));
  DoubleDouble sum = x * tail;
  for (int n = kLeadingTerms - 1; n >= 0; --n) {
    double exact = denominator(n), high = 1 / exact;
    DoubleDouble next = orderedSum(tail.like(high), sum.high);
    next.low = next.low + (sum.low + std::fma(-high, exact, 1) / exact);
    sum = n > 0 ? next * x : orderedSum(next.high, next.low);
  }
  return sum;
}

static double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

static DoubleDouble timesLn2(Term count) {
  return DoubleDouble{count.like(std::numbers::ln2), count.like(kLn2Low)} *
         count;
}

static Term twoTo(Term exponent) {
  return ((exponent + kBias) << kMantissaBits).reinterpret();
}

namespace {
/// e^x as 2^power * (1 + excess), for |x| up to 750.
struct Exponential {
  explicit Exponential(DoubleDouble x) {
    Term steps = nearest(x.high * std::numbers::log2e);
    DoubleDouble rest = x + timesLn2(-steps);
    power = steps.convert<arith::FPToSIOp>(steps.builder().getI64Type());
    excess = series(rest, 16, [](int n) { return factorial(n + 1); }) * rest;
  }
  explicit Exponential(Term x) : Exponential({x, x.like(0)}) {}

  /// Scaling in two steps reaches both the subnormal numbers and infinity.
  Term value() const {
    Term half = power >> 1;
    return (excess + excess.high.like(1)).high * twoTo(half) *
           twoTo(power - half);
  }

  /// e^x - 1, if 2^power is a normal number.
  DoubleDouble lessOne() const {
    Term scale = twoTo(power);
    return exactSum(scale, scale.like(-1)) + excess * scale;
  }

  Term power;
  DoubleDouble excess;
};
} // namespace

static Term within(Term x, double bound) {
  return atLeast(atMost(x, bound), -bound);
}

/// Beyond this, e^x is zero or infinite.
static constexpr double kExpBound = 750;
/// Beyond this, the larger of e^x and 1 absorbs the other.
static constexpr double kAbsorbingBound = 50;

Term emitExp(Term x) { return Exponential(within(x, kExpBound)).value(); }

Term emitExpm1(Term x) {
  Exponential parts(atLeast(atMost(x, kExpBound), -kAbsorbingBound));
  return parts.lessOne()
      .high.unless(x > kAbsorbingBound, parts.value())
      .unless(x.equals(0), x);
}

Term emitTanh(Term x) {
  DoubleDouble rise = Exponential(within(x + x, kAbsorbingBound)).lessOne();
  return (rise / (rise + x.like(2))).high.unless(x.equals(0), x);
}

/// ln x for a positive finite x, through ln m = 2 atanh((m - 1) / (m + 1)).
static DoubleDouble logOfPositive(Term x) {
  Term isSubnormal = x < DBL_MIN;
  Term bits =
      x.unless(isSubnormal, x * std::ldexp(1.0, DBL_MANT_DIG)).reinterpret();
  Term power =
      (bits - x.like(std::numbers::sqrt2 / 2).reinterpret()) >> kMantissaBits;
  Term mantissa = (bits - (power << kMantissaBits)).reinterpret();
  Term steps = power.unless(isSubnormal, power - DBL_MANT_DIG)
                   .convert<arith::SIToFPOp>(x.element());
  DoubleDouble ratio =
      DoubleDouble{mantissa - 1, x.like(0)} / exactSum(mantissa, x.like(1));
  return timesLn2(steps) +
         series(ratio * ratio, 15, [](int n) { return n + 0.5; }) * ratio;
}

Term emitLog(Term x) { return withLogLimits(logOfPositive(x).high, x); }

Term emitLog1p(Term x) {
  DoubleDouble sum = exactSum(x, x.like(1));
  // The remainder adds ln(1 + part), for which two terms are enough.
  DoubleDouble part =
      DoubleDouble{sum.low, x.like(0)} / DoubleDouble{sum.high, x.like(0)};
  part.low = part.high.mulAdd(part.high * -0.5, part.low);
  return withLogLimits((logOfPositive(sum.high) + part).high, sum.high)
      .unless(x.equals(0), x);
}

Term emitPow(Term base, Term exponent) {
  Term size = magnitude(base);
  DoubleDouble logarithm = logOfPositive(size);
  Term rough = withLogLimits(logarithm.high, size) * exponent;
  DoubleDouble product = logarithm * exponent;
  Term isInRange = magnitude(rough) < kExpBound;
  Exponential parts({within(rough, kExpBound).unless(isInRange, product.high),
                     size.like(0).unless(isInRange, product.low)});
  return withPowerLimits(parts.value(), base, exponent);
}

/// erf x = 2 / sqrt(pi) * e^(-x^2) * the sum of 2^n x^(2n + 1) / (2n + 1)!!.
/// No term cancels another, so the error is a few units in the last place.
Term emitErf(Term x) {
  // From here on, erf rounds to one.
  constexpr double kFlat = 6;
  constexpr int kTerms = 105;
  SmallVector<double> coefficients;
  long double coefficient = 2 * std::numbers::inv_sqrtpi_v<long double>;
  for (int n = 0; n < kTerms; ++n) {
    coefficients.push_back(double(coefficient));
    coefficient /= n + 1.5;
  }
  Term size = atMost(magnitude(x), kFlat), square = size * size;
  Term result =
      polynomial(square, coefficients) * Exponential(-square).value() * size;
  result = atMost(result, 1).unless(size.equals(kFlat), 1);
  return result.unless(x.reinterpret() < 0, -result);
}

/// x / (2 pi), less a whole number, for an x that is not negative.
///
/// With x = y * B^j, where B = 2^52 and y is a multiple of 1 / B, the digits of
/// 1 / (2 pi) in base B before the j-th only add whole turns. So four digits
/// from there on are enough, however large x is.
static DoubleDouble turnsIn(Term x) {
  static constexpr int64_t kDigits[] = {
      0x0000000000000, 0x28be60db93910, 0x54a7f09d5f47d, 0x4d377036d8a56,
      0x64f10e4107f94, 0x58eaf7aef1586, 0xdc91b8e909374, 0xb801924bba827,
      0x464873f877ac7, 0x2c4a69cfba208, 0xd7d4baed1213a, 0x671c09ad17df9,
      0x04e64758e60d4, 0xce7d272117e2e, 0xf7e4a0ec7fe25, 0xfff7816603fbc,
      0xbc462d6829b47, 0xdb4d9fb3c9f2c, 0x26dd3d18fd9a7, 0x97fa8b5d49eeb,
      0x1faf97c5ecf41, 0xce7de294a4ba9, 0xafed7ec47e357};
  auto chosen = [&](auto valueFor) {
    Term value = x.like(valueFor(0));
    for (int j = 1; j * kMantissaBits < DBL_MAX_EXP; ++j)
      value = value.unless(x > std::ldexp(1.0, j * kMantissaBits), valueFor(j));
    return value;
  };
  Term y =
      x * chosen([](int j) { return std::ldexp(1.0, -j * kMantissaBits); });
  DoubleDouble turns{x.like(0), x.like(0)};
  for (int place = 0; place < 4; ++place) {
    auto [high, low] = exactProduct(y, chosen([&](int j) {
                                      return std::ldexp(kDigits[j + place],
                                                        -place * kMantissaBits);
                                    }));
    turns = turns + (high - nearest(high)) + (low - nearest(low));
  }
  return turns;
}

/// sin(x + quarters * pi / 2), for an x that is not negative.
static Term shiftedSine(Term x, int quarters) {
  DoubleDouble turns = turnsIn(x);
  Term steps = nearest(turns.high * 4);
  DoubleDouble angle =
      (turns + steps * -0.25) *
      DoubleDouble{x.like(2 * std::numbers::pi), x.like(kTurnLow)};
  Term quadrant =
      steps.convert<arith::FPToSIOp>(x.builder().getI64Type()) + quarters;

  DoubleDouble falling = angle * DoubleDouble{-angle.high, -angle.low};
  DoubleDouble sine =
      series(falling, 10, [](int n) { return factorial(2 * n + 1); }) * angle;
  DoubleDouble cosine =
      series(falling, 11, [](int n) { return factorial(2 * n); });
  Term result = sine.high.unless((quadrant & 1).differs(0), cosine.high);
  return result.unless((quadrant & 2).differs(0), -result);
}

Term emitSin(Term x) {
  Term sine = shiftedSine(magnitude(x), 0);
  return sine.unless(x < 0, -sine).unless(magnitude(x) < DBL_EPSILON, x);
}

Term emitCos(Term x) { return shiftedSine(magnitude(x), 1); }

} // namespace ampc::codegen::f64
