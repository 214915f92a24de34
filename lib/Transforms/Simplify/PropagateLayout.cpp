#include "ModuleUtils.h"
#include "ampc/Dialect/Builders/TensorBuilder.h"
#include "ampc/Transforms/Passes.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

#include <deque>

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_PROPAGATELAYOUT
#include "ampc/Transforms/Passes.h.inc"

namespace {
/// The dimensions from `begin` to below `end` are channels, and are stored
/// last.
struct Layout {
  /// The logical dimensions, in the order in which they are stored.
  Shape order(int64_t rank) const {
    Shape dims = llvm::to_vector(llvm::seq(rank));
    std::rotate(dims.begin() + begin, dims.begin() + end, dims.end());
    return dims;
  }

  bool movesElementsOf(Value tensor) const {
    ArrayRef<int64_t> shape = shapeOf(tensor);
    return llvm::product_of(shape.slice(begin, end - begin)) > 1 &&
           llvm::product_of(shape.drop_front(end)) > 1;
  }

  /// The layout of the reshape's other side. Empty if the reshape mixes the
  /// channels with other dimensions.
  std::optional<Layout> afterReshape(Value from, Value to) const {
    auto before = [](Value tensor, int64_t dim) {
      return llvm::product_of(shapeOf(tensor).take_front(dim));
    };
    std::optional<int64_t> first;
    for (int64_t dim : llvm::seq_inclusive<int64_t>(0, typeOf(to).getRank())) {
      if (first && before(to, dim) == before(from, end))
        return Layout{*first, dim};
      if (before(to, dim) == before(from, begin))
        first = dim;
    }
    return std::nullopt;
  }

  Layout without(ArrayRef<int64_t> dims) const {
    auto lowered = [&](int64_t bound) {
      return bound -
             llvm::count_if(dims, [&](int64_t dim) { return dim < bound; });
    };
    return {lowered(begin), lowered(end)};
  }

  int64_t begin, end;
};

/// The layouts in which an op takes its operands and gives its result.
struct Move {
  Layout operands, result;
};
} // namespace

/// Whether the op's tensors have one rank, and it treats all dimensions alike
/// but for those that its attribute `dim` or `dims` names.
static bool takesAnyLayout(Operation *op) {
  return op->hasTrait<OpTrait::Elementwise>() ||
         isa<SigmoidOp, DetachOp, DropoutOp, SliceOp, ConcatOp, IotaOp,
             GatherOp, ScatterAddOp, NormalizeOp, MeanOp, VarianceOp, MaxPoolOp,
             ArgMaxPoolOp, AvgPoolOp, ResizeOp, ReflectPadOp, ReverseOp>(op);
}

/// The layouts of the op's operands and result if `value`, which is one of
/// them, has `layout`. Empty if the op cannot work in that layout.
static std::optional<Move> moveOf(Operation *op, Value value, Layout layout) {
  if (takesAnyLayout(op))
    return Move{layout, layout};
  bool isResult = value.getDefiningOp() == op;
  if (auto reduce = dyn_cast<ReduceOp>(op); reduce && !isResult)
    return Move{layout, layout.without(reduce.getDims())};
  if (auto broadcast = dyn_cast<BroadcastOp>(op);
      broadcast && shapeOf(value).size() == shapeOf(broadcast).size())
    return Move{layout, layout};
  if (!isa<ReshapeOp>(op))
    return std::nullopt;
  std::optional<Layout> other = layout.afterReshape(
      value, isResult ? op->getOperand(0) : op->getResult(0));
  if (!other)
    return std::nullopt;
  return isResult ? Move{*other, layout} : Move{layout, *other};
}

/// Spreads the convolutions' layout to the ops before and after them, as far as
/// it passes through. Where two layouts meet, the nearer convolution's wins.
static DenseMap<Operation *, Move> chooseMoves(Block &body) {
  std::deque<std::pair<Value, Layout>> pending;
  DenseSet<Value> seen;
  auto reach = [&](Value value, Layout layout) {
    if (layout.movesElementsOf(value) && seen.insert(value).second)
      pending.emplace_back(value, layout);
  };
  for (ConvolutionOp op : body.getOps<ConvolutionOp>()) {
    const Layout channelsLast{1, 2};
    Shape order = channelsLast.order(op.getType().getRank());
    if (auto in = op.getLhs().getDefiningOp<TransposeOp>();
        in && in.getPermutation() == ArrayRef(order))
      reach(in.getSource(), channelsLast);
    for (Operation *user : op->getUsers())
      if (auto out = dyn_cast<TransposeOp>(user);
          out && invertPermutationVector(out.getPermutation()) == order)
        reach(out, channelsLast);
  }

  DenseMap<Operation *, Move> moves;
  for (; !pending.empty(); pending.pop_front()) {
    auto [value, layout] = pending.front();
    SmallVector<Operation *> neighbours(value.getUsers());
    if (Operation *producer = value.getDefiningOp())
      neighbours.push_back(producer);
    for (Operation *op : neighbours) {
      std::optional<Move> move = moveOf(op, value, layout);
      if (!move || !moves.try_emplace(op, *move).second)
        continue;
      for (Value operand : op->getOperands())
        if (!isa<BroadcastOp>(op) ||
            shapeOf(operand).size() == shapeOf(value).size())
          reach(operand, move->operands);
      reach(op->getResult(0), move->result);
    }
  }
  return moves;
}

static Tensor inLayout(Tensor tensor, Layout layout) {
  return tensor.transpose(layout.order(typeOf(tensor).getRank()));
}

/// Rebuilds the op so that it takes its operands, and gives its result, in the
/// layouts of `move`.
static Tensor buildMoved(Operation *op, Move move, TensorBuilder &b) {
  RankedTensorType logical = typeOf(op->getResult(0));
  Shape shape = applyPermutation(logical.getShape(),
                                 move.result.order(logical.getRank()));
  if (auto broadcast = dyn_cast<BroadcastOp>(op)) {
    Shape full(shapeOf(broadcast.getSource()));
    full.insert(full.begin(), shape.size() - full.size(), 1);
    return inLayout(b(broadcast.getSource()).reshape(full), move.operands)
        .broadcast(shape);
  }

  SmallVector<Value> operands;
  for (Value operand : op->getOperands())
    operands.push_back(inLayout(b(operand), move.operands));
  if (auto dropout = dyn_cast<DropoutOp>(op)) {
    // The mask is drawn by logical position, whatever the layout.
    Tensor mask = b.make<DropoutOp>(b.constant(logical, 1), dropout.getRate(),
                                    dropout.getStream());
    return b(operands.front()) * inLayout(mask, move.result);
  }

  Operation *moved = b.clone(*op);
  moved->setOperands(operands);
  moved->getResult(0).setType(logical.clone(shape));
  Shape places = invertPermutationVector(move.operands.order(
      operands.empty() ? logical.getRank() : typeOf(operands[0]).getRank()));
  if (auto dim = op->getAttrOfType<IntegerAttr>("dim"))
    moved->setAttr("dim", b.getI64IntegerAttr(places[dim.getInt()]));
  if (auto dims = op->getAttrOfType<DenseI64ArrayAttr>("dims")) {
    Shape mapped = llvm::map_to_vector(
        dims.asArrayRef(), [&](int64_t dim) { return places[dim]; });
    if (isa<ReduceOp>(op))
      llvm::sort(mapped);
    moved->setAttr("dims", b.getDenseI64ArrayAttr(mapped));
  }
  return b(moved->getResult(0));
}

/// Puts each moved op between transposes. The transposes between two
/// neighbouring moved ops cancel.
static void propagate(Block &body) {
  DenseMap<Operation *, Move> moves = chooseMoves(body);
  if (moves.empty())
    return;
  for (Operation &op : llvm::make_early_inc_range(body)) {
    auto found = moves.find(&op);
    if (found == moves.end())
      continue;
    TensorBuilder b(&op);
    Tensor stored = buildMoved(&op, found->second, b);
    Shape order = found->second.result.order(typeOf(stored).getRank());
    op.getResult(0).replaceAllUsesWith(
        stored.transpose(invertPermutationVector(order)));
  }
  // The transposes on the way into a convolution cancel too.
  for (TransposeOp op : llvm::to_vector(body.getOps<TransposeOp>())) {
    TensorBuilder b(op);
    if (op.getSource().getDefiningOp<TransposeOp>())
      op.replaceAllUsesWith(
          Value(b(op.getSource()).transpose(op.getPermutation())));
  }
  eraseDeadOps(body);
}

namespace {
struct PropagateLayoutPass : impl::PropagateLayoutBase<PropagateLayoutPass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      for (Block &body : function)
        propagate(body);
  }
};
} // namespace
} // namespace ampc
