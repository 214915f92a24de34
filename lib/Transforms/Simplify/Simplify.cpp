#include "Patterns.h"
#include "ampc/Transforms/Passes.h"
#include "mlir/Dialect/Traits.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_SIMPLIFY
#include "ampc/Transforms/Passes.h.inc"

Operation *soleProducer(Value value) {
  while (value.hasOneUse()) {
    auto reshape = value.getDefiningOp<ReshapeOp>();
    if (!reshape)
      return value.getDefiningOp();
    if (shapeOf(reshape.getSource()).take_back(2) !=
        shapeOf(value).take_back(2))
      break;
    value = reshape.getSource();
  }
  return nullptr;
}

static LogicalResult expandSmallPower(math::PowFOp op,
                                      PatternRewriter &rewriter) {
  std::optional<double> exponent = matchSplat(op.getRhs());
  if (!exponent || elementOf(op).isF64() ||
      !llvm::is_contained({-0.5, 0.5, 1.0, 2.0, 3.0, 4.0}, *exponent))
    return failure();
  PatternBuilder b(op, rewriter);
  Tensor base = b(op.getLhs()), result = base;
  if (*exponent == 0.5)
    result = base.apply<math::SqrtOp>();
  else if (*exponent == -0.5)
    result = base.apply<math::RsqrtOp>();
  for (int factors = 1; factors < *exponent; ++factors)
    result = result * base;
  rewriter.replaceOp(op, result);
  return success();
}

/// Moving dimensions of size one moves no element.
static LogicalResult transposeAsReshape(TransposeOp op,
                                        PatternRewriter &rewriter) {
  Shape moved(op.getPermutation());
  llvm::erase_if(
      moved, [&](int64_t dim) { return shapeOf(op.getSource())[dim] == 1; });
  if (!llvm::is_sorted(moved))
    return failure();
  rewriter.replaceOpWithNewOp<ReshapeOp>(op, op.getType(), op.getSource());
  return success();
}

/// A slice along a dimension that a broadcast repeats is a shorter broadcast.
static LogicalResult sliceRepeats(SliceOp op, PatternRewriter &rewriter) {
  auto broadcast = op.getSource().getDefiningOp<BroadcastOp>();
  if (!broadcast)
    return failure();
  ArrayRef<int64_t> from = shapeOf(broadcast.getSource());
  size_t fromEnd = shapeOf(op).size() - op.getDim();
  if (fromEnd <= from.size() && from[from.size() - fromEnd] != 1)
    return failure();
  rewriter.replaceOpWithNewOp<BroadcastOp>(op, op.getType(),
                                           broadcast.getSource());
  return success();
}

/// Rewrites (A B)^T as B^T A^T. A library reads a transposed operand for free,
/// but writes only a dense result.
static LogicalResult transposeOperands(TransposeOp op,
                                       PatternRewriter &rewriter) {
  auto product = dyn_cast_if_present<MatmulOp>(soleProducer(op.getSource()));
  int64_t rank = op.getType().getRank();
  if (!product || rank < 2 ||
      !llvm::is_sorted(op.getPermutation().drop_back(2)) ||
      op.getPermutation().take_back(2) != ArrayRef<int64_t>{rank - 1, rank - 2})
    return failure();
  PatternBuilder b(product, rewriter);
  Value lhs = b(product.getRhs()).transposeMatrices();
  Value rhs = b(product.getLhs()).transposeMatrices();
  Tensor swapped = b.matmul(lhs, rhs, elementOf(op));
  swapped.getDefiningOp()->setAttrs(product->getAttrs());
  rewriter.replaceOp(op, swapped.reshape(shapeOf(op)));
  return success();
}

/// Whether the value is zeros with some scatters onto them, which nothing else
/// reads.
static bool isOnlyScattered(Value value) {
  while (auto scatter = value.getDefiningOp<ScatterAddOp>()) {
    if (!scatter->hasOneUse())
      return false;
    value = scatter.getBase();
  }
  return matchSplat(value) == 0;
}

/// Rewrites `dense + scatter_add(zeros, ...)` as `scatter_add(dense, ...)`. So
/// a tied embedding's rows are added straight to its other gradient.
static LogicalResult scatterOntoAddend(arith::AddFOp op,
                                       PatternRewriter &rewriter) {
  for (auto [sparse, dense] :
       {std::pair<Value, Value>(op.getRhs(), op.getLhs()),
        {op.getLhs(), op.getRhs()}}) {
    auto scatter = sparse.getDefiningOp<ScatterAddOp>();
    if (!scatter || !isOnlyScattered(scatter))
      continue;
    // An encoder and a decoder may both look rows up.
    if (scatter.getBase().getDefiningOp<ScatterAddOp>())
      dense = arith::AddFOp::create(rewriter, op.getLoc(), dense,
                                    scatter.getBase());
    rewriter.replaceOp(op, ScatterAddOp::create(rewriter, scatter.getLoc(),
                                                dense, scatter.getIndices(),
                                                scatter.getUpdates(),
                                                scatter.getDim()));
    return success();
  }
  return failure();
}

namespace {
/// Does elementwise work on broadcast operands at their smaller common shape.
struct ComputeBeforeBroadcast : OpTraitRewritePattern<OpTrait::Elementwise> {
  using OpTraitRewritePattern::OpTraitRewritePattern;

  LogicalResult matchAndRewrite(Operation *op,
                                PatternRewriter &rewriter) const override {
    Shape common;
    for (Value operand : op->getOperands()) {
      SplatElementsAttr splat;
      if (auto broadcast = operand.getDefiningOp<BroadcastOp>())
        OpTrait::util::getBroadcastedShape(
            Shape(common), shapeOf(broadcast.getSource()), common);
      else if (!matchPattern(operand, m_Constant(&splat)))
        return failure();
    }
    Value result = op->getResult(0);
    if (llvm::product_of(common) == sizeOf(result))
      return failure();

    PatternBuilder b(op, rewriter);
    SmallVector<Value> operands;
    for (Value operand : op->getOperands()) {
      SplatElementsAttr splat;
      if (matchPattern(operand, m_Constant(&splat)))
        operands.push_back(arith::ConstantOp::create(
            b, splat.resizeSplat(typeOf(operand).clone(common))));
      else
        operands.push_back(
            b(operand.getDefiningOp()->getOperand(0)).broadcast(common));
    }
    Operation *small = b.OpBuilder::create(
        op->getLoc(), op->getName().getIdentifier(), operands,
        typeOf(result).clone(common), op->getAttrs());
    rewriter.replaceOp(op, b(small->getResult(0)).broadcast(shapeOf(result)));
    return success();
  }
};

struct SimplifyPass : impl::SimplifyBase<SimplifyPass> {
  // Upstream's canonicalizations are left out: they make ops that have no
  // gradient rule or no lowering here.
  void runOnOperation() override {
    RewritePatternSet rewrites(&getContext());
    rewrites.add(expandSmallPower)
        .add(transposeAsReshape)
        .add(transposeOperands)
        .add(scatterOntoAddend)
        .add(dropRowMaximum)
        .add(recognizeAttention)
        .add(shareHeads)
        .add(sliceRepeats)
        .add(sliceBeforeProduct)
        .add(multiplyTable)
        .add<ComputeBeforeBroadcast>(&getContext());
    FrozenRewritePatternSet patterns(std::move(rewrites));
    GreedyRewriteConfig config;
    config.setUseTopDownTraversal().setRegionSimplificationLevel(
        GreedySimplifyRegionLevel::Disabled);

    IRRewriter rewriter(&getContext());
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      // Stopping short of a fixed point still leaves a correct function.
      (void)applyPatternsGreedily(function, patterns, config);
      DominanceInfo dominance;
      eliminateCommonSubExpressions(rewriter, dominance, function);
    }
  }
};
} // namespace
} // namespace ampc
