// What is known of a tensor's elements before the step runs.

#ifndef AMPC_DIALECT_RULES_RANGE_H
#define AMPC_DIALECT_RULES_RANGE_H

#include "mlir/IR/BuiltinAttributes.h"

#include <limits>

namespace ampc {

struct Range {
  static constexpr double kUnbounded = std::numeric_limits<double>::infinity();

  /// Every element that is not NaN lies within these, in f32 arithmetic.
  double low = -kUnbounded, high = kUnbounded;
  /// The size of the largest finite elements, if inputs and weights are about
  /// one. It is an estimate: only the model's constants move it.
  double typical = 1;
  /// For evenly spaced positions, how many spacings the farthest is from zero.
  /// Zero for anything else.
  double positions = 0;

  static Range exactly(double number);
  static Range of(mlir::DenseElementsAttr elements);

  double magnitude() const { return std::max(-low, high); }
  /// The least magnitude.
  double clearance() const { return std::max({low, -high, 0.0}); }
  bool isBounded() const { return magnitude() < kUnbounded; }
  bool isExact() const { return low == high; }

  /// Allows for that relative error in each bound, for overflow and for
  /// underflow. No sign changes.
  Range rounded(double error) const;
  /// Brings the estimate within the bounds.
  Range consistent() const;

  bool operator==(const Range &) const = default;
};

/// The range of a tensor with elements from both.
Range either(const Range &first, const Range &second);

// These are exact, and leave rounding to the caller.
Range operator-(const Range &operand);
Range operator+(const Range &lhs, const Range &rhs);
Range operator*(const Range &lhs, const Range &rhs);
Range reciprocal(const Range &operand);
Range absolute(const Range &operand);

} // namespace ampc

#endif // AMPC_DIALECT_RULES_RANGE_H
