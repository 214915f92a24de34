#include "ampc/Dialect/Builders/TensorBuilder.h"
#include "ampc/Transforms/Precision/Widths.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_ZEROIGNOREDROWS
#include "ampc/Transforms/Passes.h.inc"

/// With fewer, a row's product costs too little to repay a pass over the row.
static constexpr int64_t kFewestClasses = 1024;
static constexpr size_t kLongestPath = 16;

/// Whether each row of the result comes from one row of the first operand, and
/// stays finite if that is zeros.
static bool keepsRows(Operation *op) {
  if (isa<ReshapeOp>(op))
    return shapeOf(op->getOperand(0)).take_back() ==
           shapeOf(op->getResult(0)).take_back();
  return isa<SliceOp, arith::ExtFOp, arith::TruncFOp, arith::AddFOp,
             arith::SubFOp, arith::MulFOp, arith::DivFOp, math::TanhOp>(op);
}

/// The ops from the loss back to the product, which is the last, if nothing
/// else reads them. Otherwise none.
static SmallVector<Operation *> pathToProduct(CrossEntropyOp loss) {
  SmallVector<Operation *> path;
  for (Value logits = loss.getLogits();
       logits.hasOneUse() && logits.getDefiningOp() &&
       path.size() < kLongestPath;
       logits = path.back()->getOperand(0)) {
    path.push_back(logits.getDefiningOp());
    if (auto product = dyn_cast<MatmulOp>(path.back())) {
      bool isNarrow = elementOf(product.getLhs()).isBF16() ||
                      willBeNarrowed(cast<MatrixOp>(path.back()));
      return isNarrow ? path : SmallVector<Operation *>();
    }
    if (!keepsRows(path.back()))
      break;
  }
  return {};
}

static Shape columnFor(Value rows) {
  Shape shape(shapeOf(rows));
  shape.back() = 1;
  return shape;
}

static void zeroIgnoredRows(CrossEntropyOp loss, ArrayRef<Operation *> path) {
  // The labels may be computed after the product.
  for (Operation *op : llvm::reverse(path))
    op->moveBefore(loss);
  Operation *product = path.back();
  TensorBuilder b(product);
  auto ignored = double(int64_t(*loss.getIgnore()));
  Tensor labels = b(loss.getTargets())
                      .to(b.getI64Type())
                      .reshape(columnFor(loss.getLogits()));
  for (Operation *op : path.drop_back()) {
    Shape source = columnFor(op->getOperand(0));
    if (auto slice = dyn_cast<SliceOp>(op);
        slice && slice.getDim() + 1 < source.size()) {
      auto dim = int64_t(slice.getDim()), before = int64_t(slice.getStart());
      labels = labels.pad(dim, before,
                          source[dim] - before - shapeOf(labels)[dim], ignored);
    }
    labels = labels.reshape(source);
  }
  product->setOperand(
      0, select(equal(labels, ignored), 0, b(product->getOperand(0))));
}

namespace {
struct ZeroIgnoredRowsPass : impl::ZeroIgnoredRowsBase<ZeroIgnoredRowsPass> {
  void runOnOperation() override {
    SmallVector<CrossEntropyOp> losses;
    getOperation().walk([&](CrossEntropyOp loss) {
      if (loss.getIgnore() &&
          shapeOf(loss.getLogits()).back() >= kFewestClasses)
        losses.push_back(loss);
    });
    for (CrossEntropyOp loss : losses)
      if (SmallVector<Operation *> path = pathToProduct(loss); !path.empty())
        zeroIgnoredRows(loss, path);
  }
};
} // namespace
} // namespace ampc
