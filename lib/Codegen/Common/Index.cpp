#include "Common/Index.h"

#include <cmath>
#include <numeric>

using namespace mlir;

namespace ampc::codegen {

/// The factor or divisor of a binary expression other than a sum.
static int64_t constantOf(AffineBinaryOpExpr binary) {
  return cast<AffineConstantExpr>(binary.getRHS()).getValue();
}

bool LanePattern::staysBetweenMultiplesOf(int64_t size, int64_t width) const {
  return isUniform() ||
         (stride > 0 && *stride * (width - 1) < std::gcd(divisor, size));
}

LanePattern patternOf(AffineExpr index, int64_t width,
                      function_ref<bool(unsigned)> varies) {
  if (auto constant = dyn_cast<AffineConstantExpr>(index))
    return {0, std::abs(constant.getValue())};
  if (auto dimension = dyn_cast<AffineDimExpr>(index)) {
    bool spans = dimension.getPosition() == kColumn && width > 1;
    return spans ? LanePattern{1, width} : LanePattern{0, 1};
  }
  if (auto symbol = dyn_cast<AffineSymbolExpr>(index)) {
    bool spans = width > 1 && varies(symbol.getPosition());
    return spans ? LanePattern{} : LanePattern{0, 1};
  }

  auto binary = cast<AffineBinaryOpExpr>(index);
  LanePattern lhs = patternOf(binary.getLHS(), width, varies);
  if (!lhs.stride)
    return {};
  if (index.getKind() == AffineExprKind::Add) {
    LanePattern rhs = patternOf(binary.getRHS(), width, varies);
    if (!rhs.stride)
      return {};
    return {*lhs.stride + *rhs.stride, std::gcd(lhs.divisor, rhs.divisor)};
  }
  int64_t number = constantOf(binary);
  if (index.getKind() == AffineExprKind::Mul)
    return {*lhs.stride * number, lhs.divisor * std::abs(number)};
  if (!lhs.staysBetweenMultiplesOf(number, width))
    return {};
  if (index.getKind() == AffineExprKind::Mod)
    return {lhs.stride, std::gcd(lhs.divisor, number)};
  return {0, lhs.divisor % number == 0 ? lhs.divisor / number : 1};
}

/// Splits `index` into `rest + factor * column`, where the column counts from
/// the start of the run.
static std::pair<AffineExpr, int64_t>
splitInRun(AffineExpr index, AffineExpr run, int64_t length) {
  if (!index.isFunctionOfDim(kColumn))
    return {index, 0};
  auto binary = dyn_cast<AffineBinaryOpExpr>(index);
  if (!binary)
    return {run * length, 1};
  auto [rest, factor] = splitInRun(binary.getLHS(), run, length);
  if (index.getKind() == AffineExprKind::Add) {
    auto [otherRest, otherFactor] = splitInRun(binary.getRHS(), run, length);
    return {rest + otherRest, factor + otherFactor};
  }
  int64_t number = constantOf(binary);
  if (index.getKind() == AffineExprKind::Mul)
    return {rest * number, factor * number};
  // If the rest and the divisor are multiples of the run's length, the column
  // changes no quotient, since it is less than that length.
  bool isAligned = factor == 1 && number % length == 0 &&
                   rest.getLargestKnownDivisor() % length == 0;
  if (!isAligned)
    rest = rest + getAffineDimExpr(kColumn, index.getContext()) * factor;
  if (index.getKind() == AffineExprKind::Mod)
    return {rest % number, isAligned};
  return {rest.floorDiv(number), 0};
}

AffineExpr indexInRun(AffineExpr index, AffineExpr run, int64_t length) {
  auto [rest, factor] = splitInRun(index, run, length);
  return rest + getAffineDimExpr(kColumn, index.getContext()) * factor;
}

static Type offsetType(CodeBuilder &builder, double reach) {
  return builder.getIntegerType(reach <= INT32_MAX ? 32 : 64);
}

static Term resize(Term integer, Type element) {
  unsigned from = integer.element().getIntOrFloatBitWidth();
  unsigned to = element.getIntOrFloatBitWidth();
  if (from == to)
    return integer;
  return from < to ? integer.convert<arith::ExtSIOp>(element)
                   : integer.convert<arith::TruncIOp>(element);
}

Term Index::offsets() const {
  if (!pattern.stride)
    return irregularOffsets;
  CodeBuilder &builder = base.builder();
  return Term::ramp(builder, offsetType(builder, reach), width,
                    *pattern.stride);
}

Term Index::lanes(Type element) const {
  Term first = resize(base, element);
  return pattern.isUniform() ? first : first + resize(offsets(), element);
}

/// Rounds toward minus infinity: the complement of a negative number is not
/// negative, and its quotient is the complement of the one wanted.
static Term floorDivide(Term dividend, int64_t divisor) {
  if (llvm::isPowerOf2_64(divisor))
    return dividend >> llvm::Log2_64(divisor);
  Term sign = dividend >> (dividend.element().getIntOrFloatBitWidth() - 1);
  return ((dividend ^ sign) / divisor) ^ sign;
}

static Term applyKind(AffineExprKind kind, Term lhs, int64_t number) {
  if (kind == AffineExprKind::Mul)
    return lhs * number;
  Term quotient = floorDivide(lhs, number);
  return kind == AffineExprKind::Mod ? lhs - quotient * number : quotient;
}

namespace {
struct IndexEmitter {
  CodeBuilder &builder;
  const Points &points;
  ArrayRef<Term> symbols;

  Index emit(AffineExpr index) const {
    LanePattern pattern = patternOf(index, points.width, [&](unsigned symbol) {
      return symbols[symbol].width() > 1;
    });
    if (pattern.stride) {
      auto reach = double(std::abs(*pattern.stride) * (points.width - 1));
      return {pattern, points.width, firstLane(index), {}, reach};
    }
    if (auto symbol = dyn_cast<AffineSymbolExpr>(index))
      return irregular(Term::integer(builder, 0), symbols[symbol.getPosition()],
                       INFINITY);

    auto binary = cast<AffineBinaryOpExpr>(index);
    Index lhs = emit(binary.getLHS());
    if (index.getKind() == AffineExprKind::Add)
      return add(lhs, emit(binary.getRHS()));
    int64_t number = constantOf(binary);
    if (index.getKind() != AffineExprKind::Mul)
      return divide(index.getKind(), lhs, number);
    double reach = lhs.reach * std::abs(double(number));
    return irregular(lhs.base * number, offsetsOf(lhs, reach) * number, reach);
  }

  Term firstLane(AffineExpr index) const {
    if (auto constant = dyn_cast<AffineConstantExpr>(index))
      return Term::integer(builder, constant.getValue());
    if (auto dimension = dyn_cast<AffineDimExpr>(index))
      return dimension.getPosition() == kRow ? points.row : points.column;
    if (auto symbol = dyn_cast<AffineSymbolExpr>(index))
      return symbols[symbol.getPosition()];
    auto binary = cast<AffineBinaryOpExpr>(index);
    Term lhs = firstLane(binary.getLHS());
    if (index.getKind() == AffineExprKind::Add)
      return lhs + firstLane(binary.getRHS());
    return applyKind(index.getKind(), lhs, constantOf(binary));
  }

  Index irregular(Term base, Term offsets, double reach) const {
    return {{}, points.width, base, offsets, reach};
  }

  /// The offsets, in a type that holds numbers up to `reach`.
  Term offsetsOf(const Index &index, double reach) const {
    return resize(index.offsets(), offsetType(builder, reach));
  }

  Index add(const Index &lhs, const Index &rhs) const {
    double reach = lhs.reach + rhs.reach;
    Term base = lhs.base + rhs.base;
    Term offsets = offsetsOf(lhs, reach);
    return irregular(base, offsets + offsetsOf(rhs, reach), reach);
  }

  /// Divides the scalar base apart from the lanes' offsets. Only its remainder
  /// is added to the offsets, so they stay small enough for i32.
  Index divide(AffineExprKind kind, const Index &dividend,
               int64_t divisor) const {
    Term quotient = floorDivide(dividend.base, divisor);
    Term remainder = dividend.base - quotient * divisor;
    double reach = dividend.reach + double(divisor);
    Term offsets = offsetsOf(dividend, reach);
    offsets = applyKind(kind, offsets + resize(remainder, offsets.element()),
                        divisor);
    if (kind == AffineExprKind::Mod)
      return irregular(Term::integer(builder, 0), offsets, double(divisor));
    return irregular(quotient, offsets, std::ceil(reach / double(divisor)));
  }
};
} // namespace

Index emitIndex(CodeBuilder &builder, AffineExpr index, const Points &points,
                ArrayRef<Term> symbols) {
  Terms all(symbols);
  if (points.run) {
    index = indexInRun(index, builder.getAffineSymbolExpr(all.size()),
                       points.runLength);
    all.push_back(points.run);
  }
  return IndexEmitter{builder, points, all}.emit(index);
}

} // namespace ampc::codegen
