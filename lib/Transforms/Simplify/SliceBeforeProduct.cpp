// Language models drop rows of their logits, as in `logits[:, :-1]`. Dropping
// them before the product saves their work, and leaves what follows row-wise
// for --amp-chunk-rows.

#include "Patterns.h"

using namespace mlir;
using namespace ampc;

/// With fewer, the slice's copy of the left operand would cost more than it
/// saves.
static constexpr int64_t kFewestClasses = 1024;

static bool isRowWise(Operation *op) {
  return op && (op->hasTrait<OpTrait::Elementwise>() ||
                isa<SoftmaxOp, LogSoftmaxOp, SigmoidOp, DetachOp>(op));
}

/// Whether it is a product of two matrices, whose rows come out much longer.
static bool isWidening(Operation *op) {
  auto product = dyn_cast_if_present<MatmulOp>(op);
  return product && shapeOf(product).size() == 2 &&
         shapeOf(product)[1] >= 2 * shapeOf(product.getLhs())[1];
}

/// Whether only row-wise ops lie between such a product and the value, and
/// nothing else reads any of them.
static bool isFromProduct(Value value, int depth = 0) {
  constexpr int kDeepest = 12;
  if (!value.hasOneUse() || depth == kDeepest)
    return false;
  Operation *op = value.getDefiningOp();
  if (isWidening(op))
    return true;
  bool keepsRows = isRowWise(op) || (isa_and_present<ReshapeOp>(op) &&
                                     shapeOf(op->getOperand(0)).take_back() ==
                                         shapeOf(value).take_back());
  return keepsRows && llvm::any_of(op->getOperands(), [&](Value operand) {
           return isFromProduct(operand, depth + 1);
         });
}

/// The slice of `value`, which has the elements of the slice's source. The
/// length of its rows may be another.
static Tensor sliceRows(TensorBuilder &b, SliceOp slice, Value value) {
  Shape whole(shapeOf(slice.getSource())), part(shapeOf(slice));
  whole.back() = part.back() = shapeOf(value).back();
  Operation *op = value.getDefiningOp();
  if (!isFromProduct(value)) {
    auto repeated = dyn_cast_if_present<BroadcastOp>(op);
    if (repeated &&
        llvm::product_of(
            shapeOf(repeated.getSource())
                .drop_back(shapeOf(repeated.getSource()).empty() ? 0 : 1)) ==
            1) {
      Tensor row = b(repeated.getSource());
      return row.reshape({sizeOf(row)}).broadcast(part);
    }
    if (std::optional<double> number = matchSplat(value))
      return b.constant(typeOf(value).clone(part), *number);
    auto dim = int64_t(slice.getDim());
    return b(value).reshape(whole).slice(dim, int64_t(slice.getStart()),
                                         part[dim]);
  }
  if (isa<ReshapeOp>(op))
    return sliceRows(b, slice, op->getOperand(0));

  SmallVector<Value> operands(op->getOperands());
  Shape shape = part;
  if (isa<MatmulOp>(op)) {
    shape = {sizeOf(slice) / shapeOf(slice).back(), part.back()};
    operands[0] = sliceRows(b, slice, operands[0])
                      .reshape({shape[0], shapeOf(operands[0])[1]});
  } else {
    for (Value &operand : operands)
      operand = sliceRows(b, slice, operand);
  }
  Operation *sliced =
      b.OpBuilder::create(op->getLoc(), op->getName().getIdentifier(), operands,
                          typeOf(value).clone(shape), op->getAttrs());
  return b(sliced->getResult(0)).reshape(part);
}

LogicalResult ampc::sliceBeforeProduct(SliceOp op, PatternRewriter &rewriter) {
  ArrayRef<int64_t> shape = shapeOf(op);
  if (op.getDim() + 1 == shape.size() || shape.back() < kFewestClasses ||
      isa<LoopOp>(op->getParentOp()) || !isFromProduct(op.getSource()))
    return failure();
  PatternBuilder b(op, rewriter);
  rewriter.replaceOp(op, sliceRows(b, op, op.getSource()));
  return success();
}
