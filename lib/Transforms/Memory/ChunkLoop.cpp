#include "ChunkLoop.h"

#include "ampc/Dialect/Builders/LoopBuilder.h"
#include "ampc/Dialect/IR/Names.h"

using namespace mlir;
using namespace ampc;

static Shape prepend(ArrayRef<int64_t> first, ArrayRef<int64_t> rest) {
  Shape shape(first);
  llvm::append_range(shape, rest);
  return shape;
}

namespace {
class ChunkLoop {
public:
  ChunkLoop(const Chunks &chunks, Operation *end,
            function_ref<bool(Operation *)> isWithin)
      : chunks(chunks), rows(chunks.rows), isWithin(isWithin), outer(end),
        loop(outer, chunks.count, false), inner(loop.body()) {}

  LoopOp build(ArrayRef<Operation *> exits) {
    outer.setLoc(exits.front()->getLoc());
    for (Operation *exit : exits) {
      inner.setLoc(exit->getLoc());
      addExit(exit);
    }
    LoopOp built = loop.finish();
    built->setAttr(names::kChunks, outer.getUnitAttr());
    for (auto &[old, compute] : replacements)
      old.replaceAllUsesWith(compute().reshape(shapeOf(old)));
    return built;
  }

private:
  Shape chunkShapeOf(Value value) const {
    return prepend(chunks.length, rows.shapeOfRow(value));
  }

  Tensor split(Tensor whole, ArrayRef<int64_t> row) {
    return loop.over(whole.reshape(prepend(rows.count, row))
                         .pad(0, 0, chunks.padding())
                         .reshape(prepend({chunks.count, chunks.length}, row)));
  }

  Tensor joined(Value chunk) const {
    return loop.resultFor(chunk)
        .reshape(
            prepend(chunks.count * chunks.length, shapeOf(chunk).drop_front()))
        .slice(0, 0, rows.count);
  }

  Tensor chunkOf(Value value) {
    if (Tensor known = chunkValues.lookup(value))
      return known;
    Operation *op = value.getDefiningOp();
    Tensor chunk = op && isWithin(op)
                       ? copy(op)
                       : split(outer(value), rows.shapeOfRow(value));
    return chunkValues[value] = chunk;
  }

  /// The rows of padding may hold anything, and must add nothing to a sum.
  Tensor withoutPadding(Tensor chunk) {
    if (chunks.padding() == 0)
      return chunk;
    if (!isRow)
      isRow = loop.over(less(outer.iota({chunks.count * chunks.length}, 0,
                                        outer.getI64Type()),
                             double(rows.count))
                            .reshape({chunks.count, chunks.length}));
    Shape column(shapeOf(chunk).size(), 1);
    column.front() = chunks.length;
    return select(isRow.reshape(column), chunk, 0);
  }

  /// What --amp-assign-layout would add to a dimension of the classes. There it
  /// would copy the weight in each iteration.
  int64_t paddingOf(Value operand, int64_t size) const {
    constexpr int64_t kMultiple = 8;
    bool pads = chunks.alignsProducts && !elementOf(operand).isF32() &&
                size == rows.classes;
    return pads ? int64_t(llvm::alignTo(size, kMultiple)) - size : 0;
  }

  /// A chunk as an operand. Both gradients' products share it.
  Tensor factorOf(Value matrix) {
    Tensor chunk = chunkOf(matrix);
    if (rows.isLong(matrix))
      chunk = withoutPadding(chunk);
    return chunk.pad(1, 0, paddingOf(matrix, shapeOf(matrix)[1]));
  }

  /// Transposes and a CPU's casts stay in the body, where they cost nothing.
  Tensor weightOf(Value matrix) {
    if (auto view = matrix.getDefiningOp<TransposeOp>())
      return weightOf(view.getSource()).transpose(view.getPermutation());
    if (auto cast = matrix.getDefiningOp<arith::TruncFOp>();
        cast && !chunks.alignsProducts &&
        (isa<BlockArgument>(cast.getIn()) ||
         cast.getIn().getDefiningOp<LoadOp>()))
      return loop.with(cast.getIn()).to(elementOf(matrix));
    ArrayRef<int64_t> shape = shapeOf(matrix);
    return loop.with(outer(matrix)
                         .pad(0, 0, paddingOf(matrix, shape[0]))
                         .pad(1, 0, paddingOf(matrix, shape[1])));
  }

  Tensor copyProduct(MatmulOp op) {
    Tensor lhs = factorOf(op.getLhs()), rhs = weightOf(op.getRhs());
    Tensor product = inner.matmul(lhs, rhs, elementOf(op));
    product.getDefiningOp()->setAttrs(op->getAttrs());
    return product.slice(1, 0, shapeOf(op)[1]);
  }

  /// `source` has the rank of `result`, and broadcasts to it.
  Tensor chunkOfRepeated(Tensor source, Value result) {
    size_t leading = rows.leadingDims(result);
    ArrayRef<int64_t> row = shapeOf(source).drop_front(leading);
    if (sizeOf(source) == llvm::product_of(row))
      return loop.with(source.reshape(row));
    return split(
        source.broadcast(prepend(shapeOf(result).take_front(leading), row)),
        row);
  }

  Tensor copyBroadcast(BroadcastOp op) {
    Shape shape(shapeOf(op).size() - shapeOf(op.getSource()).size(), 1);
    llvm::append_range(shape, shapeOf(op.getSource()));
    Tensor source =
        rows.readsInChunks(op.getSourceMutable())
            ? chunkOf(op.getSource())
                  .reshape(prepend(chunks.length, ArrayRef(shape).drop_front(
                                                      rows.leadingDims(op))))
            : chunkOfRepeated(outer(op.getSource()).reshape(shape), op);
    return source.broadcast(chunkShapeOf(op));
  }

  Tensor copyIota(IotaOp op) {
    auto dim = int64_t(op.getDim()), leading = int64_t(rows.leadingDims(op));
    if (dim >= leading)
      return inner.iota(chunkShapeOf(op), dim - leading + 1, elementOf(op));
    Shape line(shapeOf(op).size(), 1);
    line[dim] = shapeOf(op)[dim];
    return chunkOfRepeated(outer.iota(line, dim, elementOf(op)), op)
        .broadcast(chunkShapeOf(op));
  }

  /// Reduces the op's dimensions that lie within a row.
  Tensor reduceWithinRows(ReduceOp op) {
    auto leading = int64_t(rows.leadingDims(op.getSource()));
    Shape dims;
    for (int64_t dim : op.getDims())
      if (dim >= leading)
        dims.push_back(dim - leading + 1);
    Tensor chunk = chunkOf(op.getSource());
    return dims.empty() ? chunk : chunk.reduce(op.getCombiner(), dims);
  }

  Tensor copy(Operation *op) {
    Location before = inner.getLoc();
    inner.setLoc(op->getLoc());
    Tensor chunk = copyInAnyShape(op).reshape(chunkShapeOf(op->getResult(0)));
    inner.setLoc(before);
    return chunk;
  }

  Tensor copyInAnyShape(Operation *op) {
    Value result = op->getResult(0);
    RankedTensorType type = typeOf(result).clone(chunkShapeOf(result));
    if (auto product = dyn_cast<MatmulOp>(op))
      return copyProduct(product);
    if (auto broadcast = dyn_cast<BroadcastOp>(op))
      return copyBroadcast(broadcast);
    if (auto iota = dyn_cast<IotaOp>(op))
      return copyIota(iota);
    if (auto reduction = dyn_cast<ReduceOp>(op))
      return reduceWithinRows(reduction);
    if (auto splat = dyn_cast<arith::ConstantOp>(op))
      return inner(arith::ConstantOp::create(
          inner, cast<SplatElementsAttr>(splat.getValue()).resizeSplat(type)));

    auto operands = llvm::map_to_vector(
        op->getOperands(), [&](Value each) -> Value { return chunkOf(each); });
    Operation *clone = inner.clone(*op);
    clone->setOperands(operands);
    clone->getResult(0).setType(type);
    if (auto dim = op->getAttrOfType<IntegerAttr>("dim"))
      clone->setAttr("dim",
                     inner.getI64IntegerAttr(
                         dim.getInt() - int64_t(rows.leadingDims(result)) + 1));
    return inner(clone->getResult(0));
  }

  Tensor carryZeros(RankedTensorType type) {
    return loop.carry(outer.constant(type, 0), LoopBuilder::Keep::Last);
  }

  /// A weight's gradient is summed as the weight lies in memory, so a transpose
  /// of it swaps the factors.
  void addProductSum(MatmulOp op) {
    Tensor lhs = factorOf(op.getLhs().getDefiningOp()->getOperand(0));
    Tensor rhs = factorOf(op.getRhs());
    Value old = op;
    if (auto view = dyn_cast<TransposeOp>(*op->user_begin());
        view && op->hasOneUse() && view.getPermutation().front() == 1) {
      std::swap(lhs, rhs);
      old = view;
    }
    int64_t height = shapeOf(lhs)[1], width = shapeOf(rhs)[1];
    Tensor sum = carryZeros(
        RankedTensorType::get({1, height, width}, outer.getF32Type()));
    Value left = lhs.transposeMatrices().reshape({1, height, chunks.length});
    Value right = rhs.reshape({1, chunks.length, width});
    loop.update(sum, AddProductOp::create(inner, sum, left, right));
    replacements.emplace_back(old, [=, this] {
      return loop.resultFor(sum)
          .slice(1, 0, shapeOf(old)[0])
          .slice(2, 0, shapeOf(old)[1])
          .to(elementOf(old));
    });
  }

  void addColumnSum(ReduceOp op) {
    Tensor part =
        withoutPadding(chunkOf(op.getSource())).reduce(Combiner::Sum, {0});
    Tensor sum = carryZeros(typeOf(part));
    loop.update(sum, sum + part);
    replacements.emplace_back(op, [=, this] { return loop.resultFor(sum); });
  }

  void addTotal(ReduceOp op) {
    Tensor numbers = reduceWithinRows(op);
    loop.collect(numbers);
    replacements.emplace_back(op, [=, this]() mutable {
      Shape shape(shapeOf(op.getSource()));
      llvm::fill(llvm::drop_begin(shape, rows.leadingDims(op.getSource())), 1);
      return joined(numbers).reshape(shape).reduce(op.getCombiner(),
                                                   op.getDims());
    });
  }

  void addExit(Operation *op) {
    Rows::Kind kind = rows.kindOf(op);
    if (kind == Rows::Kind::Total)
      return addTotal(cast<ReduceOp>(op));
    if (kind == Rows::Kind::Sum)
      return isa<MatmulOp>(op) ? addProductSum(cast<MatmulOp>(op))
                               : addColumnSum(cast<ReduceOp>(op));
    Tensor chunk = chunkOf(op->getResult(0));
    loop.collect(chunk);
    replacements.emplace_back(op->getResult(0),
                              [=, this] { return joined(chunk); });
  }

  const Chunks &chunks;
  const Rows &rows;
  function_ref<bool(Operation *)> isWithin;
  TensorBuilder outer;
  LoopBuilder loop;
  TensorBuilder &inner;
  DenseMap<Value, Tensor> chunkValues;
  Tensor isRow;
  /// Each old value, and how to get it from the finished loop.
  SmallVector<std::pair<Value, std::function<Tensor()>>> replacements;
};
} // namespace

LoopOp ampc::computeInChunks(const Chunks &chunks, ArrayRef<Operation *> exits,
                             Operation *end,
                             function_ref<bool(Operation *)> isWithin) {
  return ChunkLoop(chunks, end, isWithin).build(exits);
}
