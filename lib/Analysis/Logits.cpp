#include "ampc/Analysis/Logits.h"

#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/Rules/Adjoints.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace ampc;

/// A common offset grows as training pushes down the many classes that a batch
/// lacks. A head with fewer classes than this is left as it is.
static constexpr int64_t kFewestClasses = 32;
/// A vocabulary is more than this many times a model's width. A layer that
/// makes queries, keys and values at once is not.
static constexpr int64_t kWidestLayer = 3;
static constexpr size_t kMostValues = 64;

/// The dimension of the op's result that holds the classes, given that of the
/// operand. Empty unless the op leaves them logits: a view, a bias, a scale, a
/// mask or a soft cap.
static std::optional<int64_t> classesAfter(OpOperand &use, int64_t dim) {
  Operation *op = use.getOwner();
  ArrayRef<int64_t> from = shapeOf(use.get());
  if (auto transpose = dyn_cast<TransposeOp>(op))
    return llvm::find(transpose.getPermutation(), dim) -
           transpose.getPermutation().begin();
  if (auto reshape = dyn_cast<ReshapeOp>(op)) {
    ArrayRef<int64_t> to = shapeOf(reshape);
    for (auto [index, size] : llvm::enumerate(to))
      if (size == from[dim] && llvm::product_of(to.drop_front(index)) ==
                                   llvm::product_of(from.drop_front(dim)))
        return index;
    return std::nullopt;
  }
  bool passes = isa<DetachOp, ConcatOp, arith::AddFOp, arith::SubFOp,
                    arith::NegFOp, math::TanhOp>(op);
  // A padded vocabulary is cut a little, and a fused layer into several parts.
  // A write to some classes cuts out the others, and joins them again.
  auto restores = [&](Operation *user) {
    return isa<ConcatOp>(user) && shapeOf(user->getResult(0)) == from;
  };
  if (auto slice = dyn_cast<SliceOp>(op))
    passes = 2 * shapeOf(slice)[dim] > from[dim] ||
             llvm::any_of(slice->getUsers(), restores);
  else if (auto gather = dyn_cast<GatherOp>(op))
    passes = int64_t(gather.getDim()) != dim ||
             shapeOf(gather)[dim] >= kFewestClasses;
  else if (auto mask = dyn_cast<arith::SelectOp>(op))
    passes = !mask.getCondition().getDefiningOp<arith::CmpFOp>();
  else if (isa<arith::MulFOp, arith::DivFOp>(op))
    passes = llvm::any_of(op->getOperands(), [&](Value factor) {
      return factor != use.get() && (factor.getDefiningOp<BroadcastOp>() ||
                                     matchPattern(factor, m_Constant()));
    });
  return passes ? std::optional(dim) : std::nullopt;
}

/// Whether a row's offset is still one number after an op that passes logits
/// on.
static bool keepsOffset(OpOperand &use) {
  Operation *op = use.getOwner();
  if (!isa<arith::MulFOp, arith::DivFOp>(op))
    return !isa<ConcatOp, arith::SelectOp, math::TanhOp>(op);
  SplatElementsAttr number;
  return matchPattern(op->getOperand(1), m_Constant(&number)) ||
         (isa<arith::MulFOp>(op) &&
          matchPattern(op->getOperand(0), m_Constant(&number)));
}

/// Whether the op starts a softmax that is spelled out, as `logsumexp` is.
static bool sumsExponentials(Operation *op, int64_t dim) {
  return isa<math::ExpOp>(op) &&
         llvm::any_of(op->getUsers(), [&](Operation *user) {
           auto sum = dyn_cast<ReduceOp>(user);
           return sum && sum.getDims() == ArrayRef(dim);
         });
}

std::optional<Logits> ampc::matchLogits(MatmulOp product) {
  ArrayRef<int64_t> weight = shapeOf(product.getRhs());
  if (weight.size() != 2 || weight[1] < kFewestClasses)
    return std::nullopt;
  Logits logits;
  bool reachesSoftmax = false, isReturned = false;
  SetVector<std::pair<Value, int64_t>> reached;
  reached.insert({product, 1});
  for (size_t next = 0; next < reached.size(); ++next) {
    if (next == kMostValues) {
      logits.isRelative = false;
      break;
    }
    auto [value, dim] = reached[next];
    for (OpOperand &use : value.getUses()) {
      Operation *op = use.getOwner();
      if (isa<SoftmaxOp, LogSoftmaxOp, CrossEntropyOp>(op) &&
          dim == typeOf(value).getRank() - 1) {
        reachesSoftmax = true;
      } else if (std::optional<int64_t> after = classesAfter(use, dim)) {
        reached.insert({op->getResult(0), *after});
        logits.isRelative &= keepsOffset(use);
      } else {
        reachesSoftmax |= sumsExponentials(op, dim);
        isReturned |= isa<func::ReturnOp>(op);
        logits.isRelative = false;
      }
    }
  }
  bool leavesForLoss =
      isReturned && weight[1] > kWidestLayer * weight[0] &&
      product->getParentOfType<func::FuncOp>().getName() != names::kTrain;
  if ((reachesSoftmax || leavesForLoss) && Adjoints::isWeight(product.getRhs()))
    return logits;
  return std::nullopt;
}
