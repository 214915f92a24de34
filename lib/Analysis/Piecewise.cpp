// A comparison's mask ends in selects and products, each of which has two
// branches. The mask is a seam if those are functions of what was compared, and
// may agree at the limit:
//
//   select(x > 0, x, x / 10)   A seam: both branches give 0 at the limit.
//   x * (x > 0)                A seam, with the branches x and 0.
//   select(x > 1, x, 0)        A jump, from 0 to 1.
//   select(x > 0, a, b)        A jump: neither branch follows x.
//   select(x < kth, -inf, x)   A jump: neither branch follows kth.
//
// One seam excuses the mask's other uses. They guard the branch that is not
// taken, as in a softplus, or belong to the function's gradient.

#include "ampc/Analysis/Piecewise.h"

#include "ampc/Analysis/IndexSpace.h"

using namespace mlir;
using namespace ampc;

/// Each search here stays within one formula of about this many values.
static constexpr size_t kMostValues = 48;
/// A smaller step is no larger than the rounding of a value near one.
static constexpr double kSmallestJump = 1.0 / 256;

static bool isPointwise(Operation *op) {
  return op && (op->hasTrait<OpTrait::Elementwise>() || isView(op) ||
                isa<DetachOp, SigmoidOp>(op));
}

namespace {
class Seams {
public:
  Seams(arith::CmpFOp comparison, const Ranges &ranges)
      : comparison(comparison), ranges(ranges), value(comparison.getLhs()),
        limit(comparison.getRhs()) {
    if (isFixed(value))
      std::swap(value, limit);
  }

  /// Whether it only looks for special values or for outliers, as `x == 0`,
  /// `isfinite` and `x > 1e9` do.
  bool isSpecial() const {
    using enum arith::CmpFPredicate;
    constexpr double kFarOut = 1 << 14;
    if (!isFixed(limit))
      return value == limit;
    return ranges.of(limit).magnitude() >
               kFarOut * std::max(ranges.of(value).typical, 1.0) ||
           llvm::is_contained({OEQ, ONE, UEQ, UNE},
                              arith::CmpFOp(comparison).getPredicate());
  }

  bool exist() const {
    // The values that only masks and constants decide, such as `sign(x)`.
    SetVector<Value> steps;
    steps.insert(comparison->getResult(0));
    for (size_t next = 0; next < std::min(steps.size(), kMostValues); ++next) {
      Value step = steps[next];
      for (Operation *user : step.getUsers()) {
        if (!isPointwise(user))
          continue;
        auto others =
            llvm::filter_to_vector(user->getOperands(), [&](Value operand) {
              return operand != step && !isStep(operand);
            });
        // As a branch, the step goes on: `sign` keeps a NaN by a select.
        if (others.empty() ||
            (isa<arith::SelectOp>(user) && user->getOperand(0) != step))
          steps.insert(user->getResult(0));
        else if (isSeam(user, others))
          return true;
      }
    }
    return false;
  }

private:
  bool isFixed(Value tensor) const { return ranges.of(tensor).isExact(); }

  bool isStep(Value tensor) const {
    return llvm::all_of(sourcesOf(tensor), [](Value source) {
      return isPointwise(source.getDefiningOp());
    });
  }

  /// The floats that a value is a pointwise function of, itself included. Masks
  /// and constants are left out.
  SetVector<Value> sourcesOf(Value tensor) const {
    SetVector<Value> sources;
    auto add = [&](Value source) {
      if (!elementOf(source).isInteger(1) && !isFixed(source))
        sources.insert(source);
    };
    add(tensor);
    for (size_t next = 0; next < std::min(sources.size(), kMostValues); ++next)
      if (Operation *op = sources[next].getDefiningOp(); isPointwise(op))
        llvm::for_each(op->getOperands(), add);
    return sources;
  }

  bool follows(ArrayRef<Value> branches, Value side) const {
    SetVector<Value> sources = sourcesOf(side);
    return isFixed(side) || llvm::any_of(branches, [&](Value branch) {
             return llvm::any_of(sourcesOf(branch), [&](Value source) {
               return sources.contains(source);
             });
           });
  }

  /// The range of a branch where the compared value equals its fixed limit.
  Range atLimit(Value branch, DenseMap<Value, Range> &known) const {
    if (auto found = known.find(branch); found != known.end())
      return found->second;
    auto rule = branch.getDefiningOp<Bounded>();
    if (!isPointwise(rule) || known.size() > kMostValues)
      return ranges.of(branch);
    known[branch] = ranges.of(branch);
    Range range = rule.inferRange(
        llvm::map_to_vector(rule->getOperands(), [&](Value operand) {
          return atLimit(operand, known);
        }));
    return known[branch] = range;
  }

  bool isSeam(Operation *op, ArrayRef<Value> branches) const {
    auto choice = dyn_cast<arith::SelectOp>(op);
    if (!isa<arith::SelectOp, arith::MulFOp>(op) || !follows(branches, value) ||
        !follows(branches, limit))
      return false;
    if (!isFixed(limit))
      return true;
    // A limit at the end of the value's range is a guard, as in `norm > 0`.
    Range range = ranges.of(value), edge = ranges.of(limit);
    if (std::min(edge.low - range.low, range.high - edge.low) < kSmallestJump)
      return true;
    DenseMap<Value, Range> known{{value, edge}};
    Range gap = choice ? atLimit(choice.getTrueValue(), known) +
                             -atLimit(choice.getFalseValue(), known)
                       : atLimit(branches.front(), known);
    return gap.clearance() < kSmallestJump;
  }

  arith::CmpFOp comparison;
  const Ranges &ranges;
  /// The two sides. If one is a constant, that is `limit`.
  Value value, limit;
};
} // namespace

bool ampc::causesJump(arith::CmpFOp comparison, const Ranges &ranges) {
  Seams seams(comparison, ranges);
  return !seams.isSpecial() && !seams.exist();
}
