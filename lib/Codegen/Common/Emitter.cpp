#include "Common/Emitter.h"

#include "Common/Reduction.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace ampc::codegen {

Emitter::Emitter(CodeBuilder &builder, const KernelAnalysis &analysis,
                 ValueRange arguments, int64_t alignment)
    : builder(&builder), analysis(&analysis), alignment(alignment) {
  for (auto [argument, given] :
       llvm::zip(analysis.body.getArguments(), arguments))
    bind(argument, {builder, given});
}

Emitter Emitter::atRow(Term row, Term active) const {
  Emitter inner = *this;
  inner.level = Level::Row;
  inner.points.row = row;
  inner.active = active;
  return inner;
}

Emitter Emitter::atRun(Term run, int64_t length) const {
  Emitter inner = *this;
  inner.points.run = run;
  inner.points.runLength = length;
  return inner;
}

Emitter Emitter::atColumns(Term column, int64_t width, Term active) const {
  Emitter inner = *this;
  inner.level = Level::Element;
  inner.points.column = column;
  inner.points.width = width;
  inner.active = both(this->active, active);
  return inner;
}

void Emitter::hoist(size_t phases) {
  for (Operation &op : analysis->body)
    for (Value result : op.getResults())
      if (analysis->levelOf(result) == level &&
          analysis->phaseOf(result) <= phases)
        get(result);
}

Term Emitter::get(Value value) {
  if (Term known = values.lookup(value))
    return known;
  Term term = emit(value.getDefiningOp());
  bind(value, term);
  return term;
}

Term Emitter::emit(Operation *op) {
  if (auto get = dyn_cast<GetOp>(op))
    return emitGet(get);
  if (isa<PositionOp>(op))
    return indexOf(op).lanes(builder->getI64Type());
  if (Term cheaper = emitFromPosition(op))
    return cheaper;
  if (Term cheaper = emitTruncatedShift(op))
    return cheaper;
  if (Term hoistable = emitLowBits(op))
    return hoistable;
  if (Term cheaper = emitLaneMatch(op))
    return cheaper;
  if (Term fused = emitMulAdd(op))
    return fused;
  return emitLanewise(op);
}

Term Emitter::emitGet(GetOp op) {
  Term guard = op.getGuard() ? get(op.getGuard()) : Term();
  Index index = indexOf(op);
  // A read that is the same in all lanes needs no lane mask. The first lane of
  // a tail is always active, so that address is in range.
  bool isShared = index.pattern.isUniform() && (!guard || guard.width() == 1);
  if (!isShared || (active && active.width() == 1))
    guard = both(active, guard);
  return bufferOf(op.getBuffer()).load(index, guard);
}

/// For a shift of, or a comparison with, a constant: a number such that the
/// result changes only where the first operand crosses a multiple of it. For
/// example, it is 8 for both `x >> 3` and `x < 8`.
static std::optional<int64_t> stepOf(Operation *op) {
  APInt constant;
  if (op->getNumOperands() != 2 ||
      !matchPattern(op->getOperand(1), m_ConstantInt(&constant)) ||
      !constant.isSignedIntN(48))
    return std::nullopt;
  int64_t number = constant.getSExtValue();
  if (isa<arith::ShRUIOp, arith::ShRSIOp>(op) && constant.ult(63))
    return int64_t(1) << number;
  auto comparison = dyn_cast<arith::CmpIOp>(op);
  if (!comparison)
    return std::nullopt;
  switch (comparison.getPredicate()) {
    using enum arith::CmpIPredicate;
  case slt:
  case sge:
  case ult:
  case uge:
    return number;
  case sle:
  case sgt:
  case ule:
  case ugt:
    return number + 1;
  default:
    return std::nullopt;
  }
}

/// Emits an op on a position without building a vector of i64. A truncation is
/// computed in narrow lanes, and a bounds check or shift whose result all lanes
/// share is a scalar. Null if the op is neither.
Term Emitter::emitFromPosition(Operation *op) {
  auto position = op->getNumOperands() > 0
                      ? op->getOperand(0).getDefiningOp<PositionOp>()
                      : PositionOp();
  if (!position || analysis->levelOf(position) != Level::Element)
    return {};
  if (auto truncation = dyn_cast<arith::TruncIOp>(op))
    return indexOf(position).lanes(truncation.getType());

  std::optional<int64_t> step = stepOf(op);
  if (!step)
    return {};
  Index index = indexOf(position);
  if (!index.pattern.staysBetweenMultiplesOf(*step, points.width))
    return {};
  IRMapping operands;
  operands.map(Value(position), Value(index.base));
  operands.map(op->getOperand(1), Value(get(op->getOperand(1))));
  return {*builder, builder->clone(*op, operands)->getResult(0)};
}

/// Emits `trunc(position >> n)`, the number of an element's group of random
/// numbers. Values that depend only on it are then computed once for each
/// group, not once for each lane. Null for any other op.
Term Emitter::emitTruncatedShift(Operation *op) {
  auto truncation = dyn_cast<arith::TruncIOp>(op);
  auto shift = truncation ? truncation.getIn().getDefiningOp<arith::ShRUIOp>()
                          : arith::ShRUIOp();
  auto position =
      shift ? shift.getLhs().getDefiningOp<PositionOp>() : PositionOp();
  APInt count;
  // Below 32 places, the truncation drops every bit that is shifted in, so a
  // signed division gives the same result.
  if (!position || !matchPattern(shift.getRhs(), m_ConstantInt(&count)) ||
      count.uge(32))
    return {};
  int64_t size = int64_t(1) << count.getZExtValue();
  Indexing indexing = *indexingOf(position);
  Index whole = indexOf(position);
  Type type = truncation.getType();
  if (!whole.pattern.isContiguous() || whole.pattern.divisor % size != 0 ||
      size >= points.width)
    return indexAt(indexing.index.floorDiv(size), indexing.symbols).lanes(type);
  Term first =
      (whole.base >> count.getZExtValue()).convert<arith::TruncIOp>(type);
  return shareInGroups(
      truncation, first + Term::ramp(*builder, type, points.width / size, 1));
}

Term Emitter::shareInGroups(Value value, Term groups) {
  byGroup[value] = groups;
  SmallVector<int64_t> picks;
  for (int64_t lane = 0; lane < points.width; ++lane)
    picks.push_back(lane * groups.width() / points.width);
  return {*builder, vector::ShuffleOp::create(*builder, groups, groups, picks)};
}

/// The index that a value is a truncation of, if it rises by one in each lane.
std::optional<Index> Emitter::contiguousLanes(Value truncated) {
  auto truncation = truncated.getDefiningOp<arith::TruncIOp>();
  auto position = truncation ? truncation.getIn().getDefiningOp<PositionOp>()
                             : PositionOp();
  if (!position || analysis->levelOf(position) != Level::Element)
    return std::nullopt;
  Index index = indexOf(position);
  return index.pattern.isContiguous() ? std::optional(index) : std::nullopt;
}

/// Emits `position & mask` for a mask below the vector's width. The vector's
/// first column is a multiple of that width, so it can be left out of the
/// position, which lets LLVM hoist or fold the result. Null for any other op.
Term Emitter::emitLowBits(Operation *op) {
  APInt mask;
  if (!isa<arith::AndIOp>(op) ||
      !matchPattern(op->getOperand(1), m_ConstantInt(&mask)) ||
      mask.uge(points.width))
    return {};
  std::optional<Index> index = contiguousLanes(op->getOperand(0));
  if (!index)
    return {};
  bool isAligned = index->pattern.divisor % points.width == 0;
  index->base = isAligned ? index->base.like(0) : index->base - points.column;
  return index->lanes(op->getResult(0).getType()) & mask.getZExtValue();
}

/// Emits `position == n`, as for a row's label, as a comparison of the lanes'
/// constant offsets with `n - first position`. Null for any other op.
Term Emitter::emitLaneMatch(Operation *op) {
  auto comparison = dyn_cast<arith::CmpIOp>(op);
  if (!comparison || comparison.getPredicate() != arith::CmpIPredicate::eq ||
      analysis->levelOf(comparison.getRhs()) == Level::Element)
    return {};
  std::optional<Index> index = contiguousLanes(comparison.getLhs());
  if (!index)
    return {};
  Term wanted = get(comparison.getRhs());
  Term first = index->base.convert<arith::TruncIOp>(wanted.getType());
  return Term::ramp(*builder, wanted.getType(), points.width, 1)
      .equals(wanted - first);
}

/// Only a product with one use is fused. Otherwise `x * s - max(x * s)` would
/// subtract the rounded product from the exact one, and might overflow an exp.
/// An f64 rounds after each op, as Python's floats do.
Term Emitter::emitMulAdd(Operation *op) {
  if (!isa<arith::AddFOp, arith::SubFOp>(op) ||
      op->getResult(0).getType().isF64())
    return {};
  for (unsigned side : {0, 1}) {
    auto product = op->getOperand(side).getDefiningOp<arith::MulFOp>();
    if (!product || !product->hasOneUse() ||
        analysis->levelOf(product) != level)
      continue;
    Term lhs = get(product.getLhs());
    Term rhs = get(product.getRhs());
    Term addend = get(op->getOperand(1 - side));
    if (isa<arith::AddFOp>(op))
      return lhs.mulAdd(rhs, addend);
    return side == 0 ? lhs.mulAdd(rhs, -addend) : (-lhs).mulAdd(rhs, addend);
  }
  return {};
}

Term Emitter::emitLanewise(Operation *op) {
  Terms lanes, groups;
  int64_t width = 1;
  for (Value operand : op->getOperands()) {
    lanes.push_back(get(operand));
    groups.push_back(byGroup.lookup_or(operand, lanes.back()));
    width = std::max(width, lanes.back().width());
  }
  int64_t count = 1;
  for (Term operand : groups)
    count = std::max(count, operand.width());
  bool isShared = count < width && llvm::all_of(
                                       groups,
                                       [&](Term operand) {
                                         return operand.width() == 1 ||
                                                operand.width() == count;
                                       });
  if (isShared)
    width = count;

  IRMapping operands;
  for (auto [operand, term] :
       llvm::zip(op->getOperands(), isShared ? groups : lanes))
    operands.map(operand, Value(term.spread(width)));
  Term result(*builder, builder->clone(*op, operands)->getResult(0));
  result.setType(Term::shaped(result.getType(), width));
  return isShared ? shareInGroups(op->getResult(0), result) : result;
}

Index Emitter::indexOf(Operation *op) {
  Indexing indexing = *indexingOf(op);
  return indexAt(indexing.index, indexing.symbols);
}

Index Emitter::indexAt(AffineExpr index, ValueRange symbols) {
  Terms numbers;
  for (Value symbol : symbols)
    numbers.push_back(get(symbol));
  return emitIndex(*builder, index, points, numbers);
}

Index Emitter::columnIndex() const {
  return emitIndex(*builder, builder->getAffineDimExpr(kColumn), points, {});
}

Buffer Emitter::bufferOf(Value argument) const {
  return {values.lookup(argument), alignment};
}

void Emitter::compute(const Phase &phase) {
  for (Value root : phase.roots)
    get(root);
}

void Emitter::write(Operation *op) {
  Term value = get(op->getOperand(0));
  Buffer buffer = bufferOf(op->getOperand(1));
  Index index = indexOf(op);
  if (auto scatter = dyn_cast<AddToOp>(op))
    value = combine(scatter, buffer.load(index, active), value);
  buffer.store(value, index, active);
}

Term Emitter::ifActive(Term updated, Term old) const {
  return active ? Term::select(active, updated, old) : updated;
}

Term Emitter::accumulate(RowReduceOp reduction, Term partial) {
  Term lanes = get(reduction.getValue()).spread(points.width);
  if (partial.width() == 1)
    lanes = combineLanes(reduction, lanes);
  return ifActive(combine(reduction, partial, lanes), partial);
}

Terms Emitter::accumulate(const Phase &phase, Terms partials) {
  for (auto [reduction, partial] : llvm::zip(phase.reductions, partials))
    partial = accumulate(reduction, partial);
  return partials;
}

Term Emitter::accumulate(ColumnSumOp sum, Term partial) {
  return ifActive(partial + get(sum.getValue()), partial);
}

void Emitter::storeColumnSum(ColumnSumOp sum, Term block, Term value,
                             Term continues) {
  if (analysis->columnUnits)
    block = block * get(analysis->columnUnits);
  AffineExpr place = builder->getAffineSymbolExpr(0) *
                         analysis->columns.value_or(analysis->columnMultiple) +
                     builder->getAffineDimExpr(kColumn);
  Index index = emitIndex(*builder, place, points, block);
  Buffer buffer = bufferOf(sum.getBuffer());
  if (continues)
    value = buffer.load(index, both(active, continues)) + value;
  buffer.store(value, index, active);
}

Term Emitter::loadColumns(const Buffer &buffer) {
  return buffer.load(columnIndex(), active);
}

void Emitter::storeColumns(const Buffer &buffer, Term value) {
  buffer.store(value, columnIndex(), active);
}

} // namespace ampc::codegen
