#include "ampc/Dialect/Rules/Range.h"

#include <cmath>

using namespace mlir;
using namespace ampc;

Range Range::exactly(double number) {
  if (std::isnan(number))
    return {};
  return {number, number, std::isinf(number) ? 0 : std::abs(number)};
}

/// The distance between neighbours, if the numbers all lie on one even grid.
static double spacingOf(ArrayRef<double> numbers) {
  // The numbers were computed in f32, so they lie on the grid only roughly.
  constexpr double kTolerance = 0.05;
  double least = Range::kUnbounded;
  for (auto [previous, next] : llvm::zip(numbers, numbers.drop_front()))
    if (previous != next)
      least = std::min(least, std::abs(next - previous));
  auto [low, high] = std::ranges::minmax(numbers);
  double steps = std::round((high - low) / least);
  if (!(steps >= 1 && steps < double(numbers.size())))
    return 0;
  double spacing = (high - low) / steps;
  bool isEven = llvm::all_of(numbers, [&](double number) {
    return std::abs(std::remainder(number - low, spacing)) <
           kTolerance * spacing;
  });
  return isEven ? spacing : 0;
}

Range Range::of(DenseElementsAttr elements) {
  SmallVector<double> numbers;
  size_t count = elements.isSplat() ? 1 : elements.size();
  if (elements.getElementType().isF32()) {
    numbers.append(elements.value_begin<float>(),
                   std::next(elements.value_begin<float>(), int64_t(count)));
  } else if (isa<IntegerType>(elements.getElementType())) {
    bool isSigned = !elements.getElementType().isInteger(1);
    for (auto next = elements.value_begin<APInt>(); numbers.size() < count;
         ++next)
      numbers.push_back((*next).roundToDouble(isSigned));
  } else {
    return {};
  }
  Range range = exactly(numbers.front());
  for (double number : numbers)
    range = either(range, exactly(number));
  if (double spacing = range.isBounded() ? spacingOf(numbers) : 0; spacing > 0)
    range.positions = std::round(range.magnitude() / spacing);
  return range;
}

Range Range::rounded(double error) const {
  auto lowered = [&](double bound) {
    constexpr double kLargest = std::numeric_limits<float>::max();
    constexpr double kSmallest = std::numeric_limits<float>::min();
    if (bound > 0)
      return bound < 2 * kSmallest ? 0
                                   : std::min(bound, kLargest) * (1 - error);
    bound *= 1 + error;
    if (bound < -kLargest)
      return -kUnbounded;
    return bound == 0 ? 0 : std::min(bound, -kSmallest);
  };
  return {lowered(low), -lowered(-high), typical, positions};
}

Range Range::consistent() const {
  Range range = *this;
  if (std::isnan(low))
    range.low = -kUnbounded;
  if (std::isnan(high))
    range.high = kUnbounded;
  if (!std::isfinite(typical))
    range.typical = 1;
  if (range.clearance() < kUnbounded)
    range.typical =
        std::min(std::max(range.typical, range.clearance()), range.magnitude());
  return range;
}

Range ampc::either(const Range &first, const Range &second) {
  return {std::min(first.low, second.low), std::max(first.high, second.high),
          std::max(first.typical, second.typical),
          std::max(first.positions, second.positions)};
}

Range ampc::operator-(const Range &operand) {
  return {-operand.high, -operand.low, operand.typical, operand.positions};
}

Range ampc::operator+(const Range &lhs, const Range &rhs) {
  Range sum{lhs.low + rhs.low, lhs.high + rhs.high,
            std::max(lhs.typical, rhs.typical)};
  auto isOnGrid = [](const Range &term) {
    return term.isBounded() && (term.positions > 0 || term.isExact());
  };
  if (isOnGrid(lhs) && isOnGrid(rhs))
    for (const Range &term : {lhs, rhs})
      if (term.positions > 0 && term.magnitude() > 0)
        sum.positions = std::max(
            sum.positions, term.positions * sum.magnitude() / term.magnitude());
  return sum.consistent();
}

Range ampc::operator*(const Range &lhs, const Range &rhs) {
  // Zero times infinity is NaN, and a range covers only the elements that are
  // not NaN.
  auto times = [](double a, double b) { return a == 0 || b == 0 ? 0 : a * b; };
  auto [low, high] =
      std::minmax({times(lhs.low, rhs.low), times(lhs.low, rhs.high),
                   times(lhs.high, rhs.low), times(lhs.high, rhs.high)});
  double positions = lhs.isExact()   ? rhs.positions
                     : rhs.isExact() ? lhs.positions
                                     : 0;
  return Range{low, high, lhs.typical * rhs.typical, positions}.consistent();
}

Range ampc::reciprocal(const Range &operand) {
  Range result{.typical = 1 / operand.typical};
  // A range that touches zero may hold a zero of either sign, so its reciprocal
  // stays unbounded.
  if (operand.clearance() > 0) {
    result.low = 1 / operand.high;
    result.high = 1 / operand.low;
  }
  return result.consistent();
}

Range ampc::absolute(const Range &operand) {
  return {operand.clearance(), operand.magnitude(), operand.typical,
          operand.positions};
}
