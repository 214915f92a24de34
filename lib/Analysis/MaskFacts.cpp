#include "ampc/Analysis/MaskFacts.h"

#include "ampc/Analysis/Ranges.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace ampc;

/// A learned mask may come from the whole model, which tells nothing.
static constexpr int kDeepest = 48;
static constexpr size_t kMostReads = 512;
/// Every type but i1 holds the integers up to this one, and none wraps around.
static constexpr double kLargestExact = 1 << 24;

Facts Facts::exactly(double number) {
  if (std::isnan(number))
    return {};
  return {number, number, number == kHidden ? -kHidden : number};
}

static Facts between(double low, double high) { return {low, high, low}; }

static Facts hull(const Facts &lhs, const Facts &rhs) {
  return {std::min(lhs.low, rhs.low), std::max(lhs.high, rhs.high),
          std::min(lhs.finiteLow, rhs.finiteLow)};
}

/// Of no element at all.
static const Facts kNothing{-kHidden, kHidden, -kHidden};

static bool isBounded(const Facts &facts) {
  return std::isfinite(facts.low) && std::isfinite(facts.high);
}

static bool isSmall(const Facts &facts) {
  return facts.low > -kLargestExact && facts.high < kLargestExact;
}

static std::bitset<4> dimsOf(AffineExpr index) {
  std::bitset<4> dims;
  for (unsigned dim : llvm::seq(4U))
    dims[dim] = index.isFunctionOfDim(dim);
  return dims;
}

static double numberAt(DenseElementsAttr elements, int64_t position) {
  if (isa<FloatType>(elements.getElementType()))
    return elements.getValues<APFloat>()[position].convertToDouble();
  APInt number = elements.getValues<APInt>()[position];
  return number.roundToDouble(/*isSigned=*/number.getBitWidth() > 1);
}

/// -inf hides a score whatever is added to it.
static Facts sumOf(const Facts &lhs, const Facts &rhs) {
  if (lhs.high == kHidden || rhs.high == kHidden)
    return Facts::exactly(kHidden);
  if (lhs.high == -kHidden || rhs.high == -kHidden)
    return {};
  return {float(lhs.low + rhs.low), float(lhs.high + rhs.high),
          lhs.finiteLow + rhs.finiteLow};
}

static Facts productOf(const Facts &lhs, const Facts &rhs) {
  for (auto [factor, other] : {std::pair(lhs, rhs), {rhs, lhs}})
    if (factor.isConstant() && factor.low > 0 && isBounded(factor))
      return {float(other.low * factor.low), float(other.high * factor.low),
              float(other.finiteLow * factor.low)};
  if (!isBounded(lhs) || !isBounded(rhs))
    return {};
  auto [low, high] = std::minmax({lhs.low * rhs.low, lhs.low * rhs.high,
                                  lhs.high * rhs.low, lhs.high * rhs.high});
  return between(float(low), float(high));
}

/// The outcome of a comparison, given its left side less its right.
static Facts compare(StringRef predicate, const Facts &difference) {
  bool ifLess = predicate.contains('l') || predicate.ends_with("ne");
  bool ifGreater = predicate.contains('g') || predicate.ends_with("ne");
  bool ifEqual = predicate.contains('e') && !predicate.ends_with("ne");
  Facts outcome = kNothing;
  if (difference.low < 0)
    outcome = hull(outcome, Facts::exactly(ifLess));
  if (difference.high > 0)
    outcome = hull(outcome, Facts::exactly(ifGreater));
  if (difference.low <= 0 && difference.high >= 0)
    outcome = hull(outcome, Facts::exactly(ifEqual));
  return outcome;
}

/// "eq", "ne", "lt", "le", "gt" or "ge" after any prefix, or else nothing.
static StringRef predicateOf(Operation *op) {
  StringRef name;
  if (auto integers = dyn_cast<arith::CmpIOp>(op))
    name = stringifyCmpIPredicate(integers.getPredicate());
  else if (auto floats = dyn_cast<arith::CmpFOp>(op))
    name = stringifyCmpFPredicate(floats.getPredicate());
  bool isUnsigned = isa<arith::CmpIOp>(op) && name.starts_with("u");
  bool isOrder = llvm::is_contained({"eq", "ne", "lt", "le", "gt", "ge"},
                                    name.take_back(2));
  return isOrder && !isUnsigned ? name.take_back(2) : "";
}

static Facts ofLogic(Operation *op, const Facts &lhs, const Facts &rhs) {
  Facts outcome = kNothing;
  for (bool left : {lhs.low != 0, lhs.high != 0})
    for (bool right : {rhs.low != 0, rhs.high != 0})
      outcome = hull(outcome,
                     Facts::exactly(isa<arith::AndIOp>(op)  ? left && right
                                    : isa<arith::OrIOp>(op) ? left || right
                                                            : left != right));
  return outcome;
}

static Shape asFourDimensions(ArrayRef<int64_t> shape) {
  return {llvm::product_of(shape.drop_back(std::min<size_t>(shape.size(), 3))),
          shape.size() > 2 ? shape.end()[-3] : 1, shape.end()[-2],
          shape.back()};
}

MaskFacts::MaskFacts(Value mask)
    : queries(shapeOf(mask).end()[-2]), keys(shapeOf(mask).back()), mask(mask),
      space(mask.getContext(), asFourDimensions(shapeOf(mask))) {}

Facts MaskFacts::ofFormula(AffineExpr formula) const {
  auto [low, high] = space.range(formula);
  AffineExpr query = space.dim(kQueryDim), key = space.dim(kKeyDim);
  LinearForm form(formula);
  if (int64_t slope = form.factorOf(key);
      slope != 0 && slope == -form.factorOf(query)) {
    std::tie(low, high) = space.range(formula - key * slope + query * slope);
    low += std::min(slope * firstDiagonal, slope * lastDiagonal);
    high += std::max(slope * firstDiagonal, slope * lastDiagonal);
  }
  Facts facts = between(double(low), double(high));
  facts.formula = formula;
  return facts;
}

Facts MaskFacts::difference(const Facts &lhs, const Facts &rhs) const {
  if (lhs.formula && rhs.formula)
    return ofFormula(lhs.formula - rhs.formula);
  if (lhs.isConstant() && rhs.isConstant())
    return Facts::exactly(float(lhs.low - rhs.low));
  if (!isBounded(lhs) || !isBounded(rhs))
    return {};
  return between(float(lhs.low - rhs.high), float(lhs.high - rhs.low));
}

Facts MaskFacts::ofConstant(DenseElementsAttr elements, Read read) {
  if (elements.isSplat())
    return Facts::exactly(numberAt(elements, 0));
  LinearForm form(read.second);
  int64_t down = form.factorOf(space.dim(kQueryDim));
  int64_t across = form.factorOf(space.dim(kKeyDim));
  bool isMatrix = down != 0 && across != 0 && form.terms.size() == 2;

  auto [entry, isNew] = diagonals.try_emplace(read);
  std::vector<Facts> &each = entry->second;
  if (isNew) {
    each.assign(isMatrix ? queries + keys - 1 : 1, kNothing);
    int64_t columns = isMatrix ? keys : elements.size();
    for (int64_t row = 0; row < (isMatrix ? queries : 1); ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        int64_t position =
            isMatrix ? form.constant + row * down + column * across : column;
        Facts &facts = each[isMatrix ? queries - 1 + column - row : 0];
        facts = hull(facts, Facts::exactly(numberAt(elements, position)));
      }
    }
  }
  if (!isMatrix)
    return each.front();
  Facts facts = kNothing;
  for (int64_t diagonal = firstDiagonal; diagonal <= lastDiagonal; ++diagonal)
    facts = hull(facts, each[queries - 1 + diagonal]);
  return facts;
}

Facts MaskFacts::ofElementwise(Operation *op, ArrayRef<Facts> in) const {
  using namespace arith;
  const Facts &lhs = in.front(), &rhs = in.back();
  if (isa<SelectOp>(op))
    return lhs.isConstant() ? in[lhs.low != 0 ? 1 : 2] : hull(in[1], in[2]);
  if (StringRef predicate = predicateOf(op); !predicate.empty()) {
    // A signed comparison takes a true i1 for -1.
    bool isSignedBit = elementOf(op->getOperand(0)).isInteger(1) &&
                       predicate != "eq" && predicate != "ne";
    if (isSignedBit)
      return {};
    // Equal infinities have no difference.
    bool areEqual = lhs.isConstant() && rhs.isConstant() && lhs.low == rhs.low;
    return compare(predicate,
                   areEqual ? Facts::exactly(0) : difference(lhs, rhs));
  }
  if (elementOf(op->getResult(0)).isInteger(1))
    return isa<AndIOp, OrIOp, XOrIOp>(op) ? ofLogic(op, lhs, rhs) : Facts();
  if (isa<ExtUIOp, UIToFPOp>(op))
    return lhs.low >= 0 ? lhs : Facts();
  if (isa<ExtSIOp, TruncIOp, SIToFPOp>(op))
    return elementOf(op->getOperand(0)).isInteger(1) ? Facts() : lhs;
  if (isa<AddIOp, AddFOp>(op))
    return lhs.formula && rhs.formula ? ofFormula(lhs.formula + rhs.formula)
                                      : sumOf(lhs, rhs);
  if (isa<SubIOp, SubFOp>(op))
    return difference(lhs, rhs);
  if (isa<MulIOp, MulFOp>(op)) {
    for (auto [factor, other] : {std::pair(lhs, rhs), {rhs, lhs}})
      if (factor.formula && factor.isConstant() && other.formula)
        return ofFormula(other.formula * int64_t(factor.low));
    return productOf(lhs, rhs);
  }
  if (isa<math::AbsIOp, math::AbsFOp>(op) &&
      (isBounded(lhs) || lhs.isConstant()))
    return between(std::max({lhs.low, -lhs.high, 0.0}),
                   std::max(-lhs.low, lhs.high));
  return {};
}

Facts MaskFacts::infer(Read read) {
  auto [value, index] = read;
  Operation *op = value.getDefiningOp();
  if (op && depth < kDeepest && known.size() < kMostReads) {
    if (isView(op))
      return of({op->getOperand(0), space.throughView(op, index)});
    if (isa<DetachOp>(op))
      return of({op->getOperand(0), index});
    if (op->hasTrait<OpTrait::Elementwise>() && op->getNumOperands() > 0) {
      SmallVector<Facts> in =
          llvm::map_to_vector(op->getOperands(), [&](Value operand) {
            return of({operand, index});
          });
      Facts facts = ofElementwise(op, in);
      for (const Facts &operand : in)
        facts.varies |= operand.varies;
      return facts;
    }
  }
  Facts facts;
  DenseElementsAttr elements;
  if (auto iota = dyn_cast_if_present<IotaOp>(op)) {
    index = space.split(index, shapeOf(value), iota.getDim()).along;
    facts = ofFormula(index);
  } else if (matchPattern(value, m_Constant(&elements))) {
    facts = ofConstant(elements, read);
  } else if (Range range = declaredRange(value); range != Range()) {
    facts = {range.low, range.high, range.low};
  }
  facts.varies = dimsOf(index);
  return facts;
}

Facts MaskFacts::of(Read read) {
  if (auto found = known.find(read); found != known.end())
    return found->second;
  ++depth;
  Facts facts = infer(read);
  --depth;

  Type element = elementOf(read.first);
  if (!isSmall(facts)) {
    facts.formula = {};
    if (element.isInteger(1))
      facts = {0, 1, 0, {}, facts.varies};
    else if (!element.isF32())
      facts = {.varies = facts.varies};
  }
  if (facts.isConstant()) {
    facts.varies.reset();
    if (isSmall(facts) && facts.low == std::round(facts.low))
      facts.formula =
          getAffineConstantExpr(int64_t(facts.low), mask.getContext());
  }
  return known[read] = facts;
}

Facts MaskFacts::within(int64_t first, int64_t last) {
  firstDiagonal = first;
  lastDiagonal = last;
  known.clear();
  return of({mask, space.flat()});
}

Value MaskFacts::simplify(Read read, TensorBuilder &b,
                          DenseMap<Read, Value> &simplified) {
  auto [value, index] = read;
  auto facts = known.find(read);
  Operation *op = value.getDefiningOp();
  if (facts == known.end() || !op)
    return value;
  if (Value done = simplified.lookup(read))
    return done;

  Value result = value;
  if (facts->second.isConstant()) {
    result = b.constant(typeOf(value), facts->second.low);
  } else if (isView(op) || op->hasTrait<OpTrait::Elementwise>()) {
    AffineExpr source = isView(op) ? space.throughView(op, index) : index;
    IRMapping operands;
    for (Value operand : op->getOperands())
      operands.map(operand, simplify({operand, source}, b, simplified));
    Operation *copy = b.clone(*op, operands);
    SmallVector<Value> folded;
    bool folds = succeeded(b.tryFold(copy, folded)) && !folded.empty();
    result = folds ? folded.front() : copy->getResult(0);
  }
  return simplified[read] = result;
}

Tensor MaskFacts::simplifyWithin(int64_t first, int64_t last,
                                 TensorBuilder &b) {
  within(first, last);
  DenseMap<Read, Value> simplified;
  return b(simplify({mask, space.flat()}, b, simplified));
}
