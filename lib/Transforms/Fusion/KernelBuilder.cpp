#include "KernelBuilder.h"

#include "ModuleUtils.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace ampc;

namespace {
/// Builds a kernel's scalar body. Every float in the body is f32, but for an
/// update rule's f64 scalars. An element of a narrower tensor is rounded and
/// widened again, so it equals what a later kernel would read from memory.
class BodyBuilder {
public:
  BodyBuilder(const Group &group, const StoredValues &stored, Block &body)
      : group(group), stored(stored), body(body),
        b(ImplicitLocOpBuilder::atBlockEnd(group.roots.front().getLoc(),
                                           &body)),
        space(b.getContext(), group.grid) {}

  /// Returns the tensors that the kernel reads.
  SmallVector<Value> build();

private:
  struct Index {
    AffineMap map;
    SmallVector<Value> symbols;
  };

  Value element(Value tensor, AffineExpr index, Value guard);
  Value compute(Operation *op, AffineExpr index, Value guard);
  Value computeRoot(Value root);
  SmallVector<Value, 1> numbersToWrite(Value output);
  Value choosePiece(ConcatOp concat, AffineExpr index, Value guard);
  Value cloneAsScalar(Operation *op, AffineExpr index, Value guard);
  Value read(Value tensor, AffineExpr index, Value guard);
  Value position(AffineExpr index);
  void assume(Value guard) {
    space.assume(guardBoxes.lookup_or(guard, space.whole()));
  }
  AffineExpr clampedSymbol(Value number, int64_t length);
  Index bind(AffineExpr index) const;
  Value addBuffer(Value tensor);
  Value convert(Value number, Type type);
  Value integer(int64_t number) {
    return arith::ConstantIntOp::create(b, number, 64);
  }

  const Group &group;
  const StoredValues &stored;
  Block &body;
  ImplicitLocOpBuilder b;
  GridSpace space;
  SmallVector<Value> symbols;
  llvm::MapVector<Value, Value> inputBuffers;
  /// Each root's scalar at the current point, and for a scatter, the index at
  /// which that scalar is added.
  DenseMap<Value, Value> results;
  DenseMap<Value, AffineExpr> destinations;
  DenseMap<std::tuple<Value, AffineExpr, Value>, Value> known;
  /// For each guard, the grid points at which it may hold. An index under the
  /// guard is simplified for just those points.
  DenseMap<Value, IndexSpace::Box> guardBoxes;
};
} // namespace

static Type inRegisters(Type element) {
  return isa<Float16Type, BFloat16Type>(element) || isFp8(element)
             ? Float32Type::get(element.getContext())
             : element;
}

static Type inMemory(Type element) {
  return element.isInteger(1) ? IntegerType::get(element.getContext(), 8)
                              : element;
}

/// Converts between floats, or between integers.
Value BodyBuilder::convert(Value number, Type type) {
  Type from = number.getType();
  if (from == type)
    return number;
  bool grows = from.getIntOrFloatBitWidth() < type.getIntOrFloatBitWidth();
  if (isa<FloatType>(type))
    return grows ? b.createOrFold<arith::ExtFOp>(type, number)
                 : b.createOrFold<arith::TruncFOp>(type, number);
  if (!grows)
    return b.createOrFold<arith::TruncIOp>(type, number);
  return from.isInteger(1) ? b.createOrFold<arith::ExtUIOp>(type, number)
                           : b.createOrFold<arith::ExtSIOp>(type, number);
}

Value BodyBuilder::addBuffer(Value tensor) {
  return body.addArgument(
      MemRefType::get({ShapedType::kDynamic}, inMemory(elementOf(tensor))),
      tensor.getLoc());
}

/// Keeps the symbols that the index uses, numbered from zero.
BodyBuilder::Index BodyBuilder::bind(AffineExpr index) const {
  Index bound;
  SmallVector<AffineExpr> renumbered;
  for (auto [number, symbol] : llvm::enumerate(symbols)) {
    renumbered.push_back(
        getAffineSymbolExpr(bound.symbols.size(), index.getContext()));
    if (index.isFunctionOfSymbol(number))
      bound.symbols.push_back(symbol);
  }
  bound.map =
      AffineMap::get(2, bound.symbols.size(), index.replaceSymbols(renumbered));
  return bound;
}

Value BodyBuilder::position(AffineExpr index) {
  if (auto constant = dyn_cast<AffineConstantExpr>(index))
    return integer(constant.getValue());
  Index bound = bind(index);
  return PositionOp::create(b, bound.map, bound.symbols);
}

AffineExpr BodyBuilder::clampedSymbol(Value number, int64_t length) {
  number = convert(number, b.getI64Type());
  number = b.createOrFold<arith::MaxSIOp>(number, integer(0));
  symbols.push_back(
      b.createOrFold<arith::MinSIOp>(number, integer(length - 1)));
  return space.addSymbol(length);
}

Value BodyBuilder::read(Value tensor, AffineExpr index, Value guard) {
  // `Grouper::tryJoin` has made sure that a root of this kernel is read only at
  // the point that computes it.
  if (Value local = results.lookup(tensor))
    return local;
  Value &buffer = inputBuffers[tensor];
  if (!buffer)
    buffer = addBuffer(tensor);
  Index bound = bind(index);
  Value number = GetOp::create(b, inMemory(elementOf(tensor)), buffer,
                               bound.map, bound.symbols, guard);
  return convert(number, inRegisters(elementOf(tensor)));
}

/// Where `guard` is false, the index may be out of range and the result unused.
Value BodyBuilder::element(Value tensor, AffineExpr index, Value guard) {
  if (sizeOf(tensor) == 1)
    index = index * 0;
  Value callersGuard = guard;
  if (guard) {
    assume({});
    auto [low, high] = space.range(index);
    if (low >= 0 && high < sizeOf(tensor))
      guard = {};
  }
  Value number = known.lookup({tensor, index, guard});
  if (!number) {
    assume(guard);
    number = stored.contains(tensor)
                 ? read(tensor, index, guard)
                 : compute(tensor.getDefiningOp(), index, guard);
    known[{tensor, index, guard}] = number;
  }
  assume(callersGuard);
  return number;
}

Value BodyBuilder::choosePiece(ConcatOp concat, AffineExpr index, Value guard) {
  SplitIndex point = space.split(index, shapeOf(concat), concat.getDim());
  Value along = position(point.along), chosen;
  auto both = [&](Value lhs, Value rhs) -> Value {
    return lhs && rhs ? arith::AndIOp::create(b, lhs, rhs) : lhs ? lhs : rhs;
  };
  auto test = [&](arith::CmpIPredicate how, std::optional<int64_t> bound) {
    return bound ? arith::CmpIOp::create(b, how, along, integer(*bound))
                 : Value();
  };
  for (const GridSpace::Piece &piece : space.piecesAt(concat, point)) {
    Value reached = test(arith::CmpIPredicate::sge, piece.from);
    Value inside = both(reached, test(arith::CmpIPredicate::slt, piece.below));
    Value chooses = both(guard, inside);
    if (inside)
      guardBoxes[chooses] = space.where(point.along, piece.from, piece.below);
    Value number = element(piece.value, piece.index, chooses);
    assume(guard);
    chosen =
        chosen ? arith::SelectOp::create(b, reached, number, chosen) : number;
  }
  if (chosen)
    return chosen;
  return arith::ConstantOp::create(
      b, b.getZeroAttr(inRegisters(elementOf(concat))));
}

Value BodyBuilder::cloneAsScalar(Operation *op, AffineExpr index, Value guard) {
  SmallVector<Value> operands;
  for (Value operand : op->getOperands())
    operands.push_back(element(operand, index, guard));
  b.setLoc(op->getLoc());
  Type type = elementOf(op->getResult(0));
  if (isa<arith::ExtFOp, arith::TruncFOp>(op)) {
    Value wide = convert(operands.front(), inRegisters(type));
    return convert(convert(wide, type), inRegisters(type));
  }
  return b
      .OpBuilder::create(op->getLoc(), op->getName().getIdentifier(), operands,
                         inRegisters(type), op->getAttrs())
      ->getResult(0);
}

Value BodyBuilder::compute(Operation *op, AffineExpr index, Value guard) {
  if (isView(op))
    return element(op->getOperand(0), space.throughView(op, index), guard);
  Value tensor = op->getResult(0);
  return TypeSwitch<Operation *, Value>(op)
      .Case([&](arith::ConstantOp constant) {
        auto splat = cast<SplatElementsAttr>(constant.getValue());
        return convert(
            arith::ConstantOp::create(b, splat.getSplatValue<TypedAttr>()),
            inRegisters(elementOf(tensor)));
      })
      .Case([&](IotaOp iota) {
        SplitIndex point = space.split(index, shapeOf(tensor), iota.getDim());
        return convert(position(point.along), elementOf(tensor));
      })
      .Case([&](ConcatOp concat) { return choosePiece(concat, index, guard); })
      .Case([&](GatherOp gather) {
        int64_t length = shapeOf(gather.getSource())[gather.getDim()];
        AffineExpr picked =
            clampedSymbol(element(gather.getIndices(), index, guard), length);
        SplitIndex point = space.split(index, shapeOf(tensor), gather.getDim());
        return element(gather.getSource(), space.join(point, picked, length),
                       guard);
      })
      .Default([&](Operation *) { return cloneAsScalar(op, index, guard); });
}

Value BodyBuilder::computeRoot(Value root) {
  if (Value rows = unpadded(root, group.grid))
    return element(rows, space.flat(), {});
  AffineExpr index = space.startOf(root);
  return TypeSwitch<Operation *, Value>(root.getDefiningOp())
      .Case([&](ReduceOp reduce) -> Value {
        Value term = element(reduce.getSource(), index, {});
        b.setLoc(reduce.getLoc());
        return RowReduceOp::create(b, reduce.getCombiner(), term);
      })
      .Case([&](BlockSumOp sum) { return element(sum.getSource(), index, {}); })
      .Case([&](Scatter scatter) {
        int64_t length = shapeOf(root)[scatter.getDim()];
        AffineExpr picked =
            clampedSymbol(element(scatter.getIndices(), index, {}), length);
        destinations[root] =
            space.join(space.scatterPoint(scatter), picked, length);
        return element(scatter.getUpdates(), index, {});
      })
      .Default([&](Operation *op) { return compute(op, index, {}); });
}

/// The scalars that each point writes to `output`. There is usually one, but a
/// join has one for each piece, and a padded row has its element and then the
/// padding.
SmallVector<Value, 1> BodyBuilder::numbersToWrite(Value output) {
  Type type = inMemory(elementOf(output));
  if (unpadded(output, group.grid)) {
    Value padding = output.getDefiningOp()->getOperand(1);
    return {convert(results[output], type),
            convert(element(padding, space.flat() * 0, {}), type)};
  }
  auto join = output.getDefiningOp<JoinOp>();
  if (!join)
    return {convert(results[output], type)};
  return llvm::map_to_vector<1>(join.getPieces(), [&](Value piece) {
    return convert(element(piece, space.flat(), {}), type);
  });
}

SmallVector<Value> BodyBuilder::build() {
  for (Value root : group.roots) {
    if (root.getDefiningOp<JoinOp>())
      continue;
    Value number = computeRoot(root);
    results[root] = number;
  }
  SmallVector<SmallVector<Value, 1>> written = llvm::map_to_vector(
      group.outputs, [&](Value output) { return numbersToWrite(output); });

  for (auto [output, numbers] : llvm::zip(group.outputs, written)) {
    b.setLoc(output.getLoc());
    Value buffer = addBuffer(output), number = numbers.front();
    if (output.getDefiningOp<JoinOp>()) {
      AffineExpr first = space.dim(0) * shapeOf(output)[1] + space.dim(1);
      for (auto [place, piece] : llvm::enumerate(numbers))
        PutOp::create(b, piece, buffer,
                      bind(first + int64_t(place) * group.grid.columns).map,
                      ValueRange());
    } else if (output.getDefiningOp<BlockSumOp>()) {
      ColumnSumOp::create(b, number, buffer);
    } else if (AffineExpr destination = destinations.lookup(output)) {
      Index bound = bind(destination);
      AddToOp::create(b, number, buffer, bound.map, bound.symbols,
                      output.getDefiningOp<Scatter>().getKind());
    } else {
      PutOp::create(b, number, buffer, bind(space.positionOf(output)).map,
                    ValueRange());
    }
    if (unpadded(output, group.grid)) {
      int64_t length = shapeOf(output).back();
      for (int64_t column : llvm::seq(group.grid.columns, length))
        PutOp::create(b, numbers.back(), buffer,
                      bind(space.dim(0) * length + column).map, ValueRange());
    }
  }
  eraseDeadOps(body);
  return llvm::to_vector(llvm::make_first_range(inputBuffers));
}

static StringRef kindOf(const Group &group) {
  if (group.roots.front().getDefiningOp<Scatter>())
    return "scatter";
  if (llvm::any_of(group.roots,
                   [](Value root) { return root.getDefiningOp<ReduceOp>(); }))
    return "rows";
  return group.blockRows ? "columns" : "elementwise";
}

BuiltKernel ampc::buildKernel(const Group &group, const StoredValues &stored) {
  Value first = group.roots.front();
  OpBuilder builder(first.getContext());
  // One flat kernel serves tensors of every length.
  IntegerAttr columns;
  if (group.isFixed || group.grid.rows > 1 || group.grid.columns == 1)
    columns = builder.getI64IntegerAttr(group.grid.columns);
  auto kernel = KernelOp::create(builder, first.getLoc(),
                                 builder.getStringAttr(kindOf(group)), columns);
  Block &body = kernel.getRegion().emplaceBlock();
  return {kernel, BodyBuilder(group, stored, body).build()};
}
