#include "ModuleUtils.h"
#include "Simplify/Patterns.h"
#include "ampc/Transforms/Passes.h"

#include <map>
#include <numbers>

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_FUSEEPILOGUES
#include "ampc/Transforms/Passes.h.inc"

/// Coefficients by the powers of `x` and of `t`, the tanh inside GELU.
using Polynomial = std::map<std::pair<int, int>, double>;

static Polynomial sum(Polynomial lhs, const Polynomial &rhs, double sign) {
  for (auto [powers, coefficient] : rhs)
    lhs[powers] += sign * coefficient;
  return lhs;
}

static Polynomial product(const Polynomial &lhs, const Polynomial &rhs) {
  Polynomial result;
  for (auto [left, a] : lhs)
    for (auto [right, b] : rhs)
      result[{left.first + right.first, left.second + right.second}] += a * b;
  return result;
}

/// Compares with a tolerance, since models spell GELU's constants with
/// different last digits.
static bool matches(const Polynomial &found, const Polynomial &expected) {
  constexpr double kTolerance = 1e-7;
  return llvm::all_of(
      llvm::make_second_range(sum(found, expected, -1)),
      [](double error) { return std::abs(error) < kTolerance; });
}

/// What an op computes, if its operands are constants or known polynomials.
static std::optional<Polynomial>
evaluate(Operation *op, const DenseMap<Value, Polynomial> &known) {
  SmallVector<Polynomial, 2> in;
  for (Value operand : op->getOperands()) {
    if (std::optional<double> number = matchSplat(operand))
      in.push_back({{{0, 0}, *number}});
    else if (known.contains(operand))
      in.push_back(known.at(operand));
    else
      return std::nullopt;
  }
  if (isa<ReshapeOp>(op))
    return in[0];
  if (isa<arith::AddFOp, arith::SubFOp>(op))
    return sum(in[0], in[1], isa<arith::AddFOp>(op) ? 1 : -1);
  if (isa<arith::MulFOp>(op))
    return product(in[0], in[1]);
  if (isa<arith::DivFOp>(op) && matchSplat(op->getOperand(1)))
    return product(in[0], {{{0, 0}, 1 / in[1].at({0, 0})}});
  constexpr double kSlope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  if (isa<math::TanhOp>(op) &&
      matches(in[0], {{{1, 0}, kSlope}, {{3, 0}, kSlope * 0.044715}}))
    return Polynomial{{{0, 1}, 1}};
  return std::nullopt;
}

/// The cast that stores the GELU of `x` as `type`, or null.
static arith::TruncFOp findStoredGelu(Value x, Type type) {
  constexpr size_t kMostTerms = 8, kMostValues = 64;
  DenseMap<Value, Polynomial> known{{x, {{{1, 0}, 1}}}};
  for (SmallVector<Value> pending{x};
       !pending.empty() && known.size() < kMostValues;) {
    Value value = pending.pop_back_val();
    for (Operation *user : value.getUsers()) {
      auto cast = dyn_cast<arith::TruncFOp>(user);
      if (cast && elementOf(cast) == type &&
          matches(known.at(value), {{{1, 0}, 0.5}, {{1, 1}, 0.5}}))
        return cast;
      std::optional<Polynomial> result = evaluate(user, known);
      if (result && result->size() <= kMostTerms &&
          known.try_emplace(user->getResult(0), *result).second)
        pending.push_back(user->getResult(0));
    }
  }
  return {};
}

/// The only user of the value, past any reshapes, if it is of this kind.
template <typename Op>
static Op soleUser(Value value) {
  while (value && value.hasOneUse()) {
    Operation *user = *value.user_begin();
    if (!isa<ReshapeOp>(user))
      return dyn_cast<Op>(user);
    value = user->getResult(0);
  }
  return {};
}

/// The vector that `addition` adds to every row of `columns` elements, or null.
static Value findBias(arith::AddFOp addition, int64_t columns) {
  for (Value operand : addition->getOperands()) {
    auto broadcast = operand.getDefiningOp<BroadcastOp>();
    if (broadcast && sizeOf(broadcast.getSource()) == columns &&
        shapeOf(broadcast.getSource()).take_back() == ArrayRef(columns))
      return broadcast.getSource();
  }
  return {};
}

static void fuseEpilogue(MatmulOp op) {
  // cuBLASLt needs the row length of GELU's second result to be a multiple of
  // this.
  constexpr int64_t kMultiple = 8;
  ArrayRef<int64_t> shape = shapeOf(op);
  auto widening = soleUser<arith::ExtFOp>(op);
  if (!widening || shape.size() != 3 || shape[0] != 1 || shape[2] % kMultiple)
    return;
  auto addition = soleUser<arith::AddFOp>(widening);
  Value bias = addition ? findBias(addition, shape[2]) : Value();
  if (!bias)
    return;
  auto stored = soleUser<arith::TruncFOp>(addition);
  bool hasGelu = !stored;
  if (hasGelu)
    stored = findStoredGelu(addition, elementOf(op));
  if (!stored || elementOf(stored) != elementOf(op))
    return;

  TensorBuilder b(addition);
  b.setLoc(op.getLoc());
  Value narrowBias = b(bias).to(elementOf(op)).reshape({shape[2]});
  auto linear =
      LinearOp::create(b, op.getType(), hasGelu ? op.getType() : Type(),
                       op.getLhs(), op.getRhs(), narrowBias);
  linear->setDiscardableAttrs(op->getDiscardableAttrDictionary());
  stored.replaceAllUsesWith(Value(b(linear.getOut()).reshape(shapeOf(stored))));
  if (hasGelu)
    addition.replaceAllUsesWith(
        Value(b(linear.getBeforeGelu()).reshape(shapeOf(addition)).widened()));
}

namespace {
struct FuseEpiloguesPass : impl::FuseEpiloguesBase<FuseEpiloguesPass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      for (Block &body : function) {
        llvm::for_each(body.getOps<MatmulOp>(), fuseEpilogue);
        eraseDeadOps(body);
      }
    }
  }
};
} // namespace
} // namespace ampc
