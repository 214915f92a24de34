#include "Lowering.h"
#include "ModuleUtils.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Passes.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_LOWERATTENTION
#include "ampc/Transforms/Passes.h.inc"

/// Whether cuDNN is meant for such an op, whatever its sizes.
static bool isForCudnn(AttentionOp op) {
  return !elementOf(op).isF32() && op.getScale().convertToDouble() > 0 &&
         op.getDropout().convertToDouble() < 1 &&
         shapeOf(op.getQuery())[1] > 1 && shapeOf(op.getKey())[1] > 1;
}

/// Which of cuDNN's limits the op is beyond, or nothing.
static std::string exceededLimit(AttentionOp op, Target target) {
  ArrayRef<int64_t> query = shapeOf(op.getQuery());
  ArrayRef<int64_t> value = shapeOf(op.getValue());
  // cuDNN builds other wide heads too, but neither PyTorch nor Transformer
  // Engine trusts those.
  bool isKnownWide =
      target.computeCapability >= 90 && ((query[3] == 192 && value[3] == 128) ||
                                         (query[3] == 256 && value[3] == 256));
  if (int64_t width = std::max(query[3], value[3]); width > 128 && !isKnownWide)
    return llvm::formatv("heads of width {0} on {1}", width, target.name());
  // Between them they rule out both of CudnnCall.cpp's ways to keep the query's
  // gradient accurate.
  if (!op.getSoftCap().isZero() && !op.getDropout().isZero())
    return "both a soft cap and dropout to full accuracy";
  if (query[1] * value[1] > kMostScoresInCall)
    return llvm::formatv("over {0} scores in a head", kMostScoresInCall);
  return "";
}

/// Gives a gradient the heads and the type of `wanted`.
static Tensor conform(Tensor gradient, Value wanted) {
  ArrayRef<int64_t> s = shapeOf(wanted);
  if (int64_t groupSize = sizeOf(gradient) / sizeOf(wanted); groupSize > 1)
    gradient = gradient.widened()
                   .reshape({s[0], s[1], s[2], groupSize, s[3]})
                   .reduce(Combiner::Sum, {3});
  return gradient.to(elementOf(wanted));
}

namespace {
struct LowerAttentionPass : impl::LowerAttentionBase<LowerAttentionPass> {
  using Base::Base;

  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      for (Block &body : function) {
        structures.clear();
        for (AttentionOp op : llvm::to_vector(body.getOps<AttentionOp>()))
          lower(op);
        eraseDeadOps(body);
      }
    }
  }

private:
  enum class Way { Blocks, CpuCall, Cudnn };

  Way choose(AttentionOp op, bool hasLearnedMask) {
    if (blocks)
      return Way::Blocks;
    if (!target.isGPU())
      return hasLearnedMask || !op.getSoftCap().isZero() ? Way::Blocks
                                                         : Way::CpuCall;
    if (!isForCudnn(op))
      return Way::Blocks;
    std::string limit = exceededLimit(op, target);
    if (limit.empty())
      return Way::Cudnn;
    addFallback(getOperation(),
                "cuDNN cannot run attention with " + limit +
                    ". So it is computed in blocks, which is slower");
    return Way::Blocks;
  }

  /// Layers mostly share their mask.
  MaskStructure structureOf(AttentionOp op, Way way, TensorBuilder &b) {
    bool findsWindows = way != Way::CpuCall;
    auto [entry, isNew] = structures.try_emplace(
        {op.getMask(), int(op.getCausal()), int(findsWindows)});
    if (isNew)
      entry->second = MaskStructure::of(op, findsWindows, b);
    return entry->second;
  }

  void lower(AttentionOp op) {
    SmallVector<AttentionGradOp> backward;
    for (OpOperand &use : op->getUses())
      if (auto user = dyn_cast<AttentionGradOp>(use.getOwner());
          user && &use == &user.getOutMutable())
        backward.push_back(user);
    bool hasLearnedMask = llvm::any_of(backward, wantsMaskGradient);
    Way way = choose(op, hasLearnedMask);

    TensorBuilder b(op);
    Attention attention{.query = b(op.getQuery()),
                        .key = b(op.getKey()),
                        .value = b(op.getValue()),
                        .randomKey = {},
                        .mask = structureOf(op, way, b),
                        .scale = op.getScale().convertToDouble(),
                        .softCap = op.getSoftCap().convertToDouble(),
                        .dropout = op.getDropout().convertToDouble(),
                        .resultElement = elementOf(op),
                        .hasLearnedMask = hasLearnedMask};
    if (attention.dropout > 0)
      attention.randomKey = b.make<RandomKeyOp>(op.getStream());
    int64_t groupSize = attention.heads() / shapeOf(attention.key)[2];
    if (way != Way::Cudnn ||
        groupSize * attention.queries() * attention.keys() >
            kMostScoresInCall) {
      attention.key = repeatHeads(attention.key, groupSize);
      attention.value = repeatHeads(attention.value, groupSize);
    }
    std::unique_ptr<Lowering> lowering =
        way == Way::Cudnn     ? lowerToCudnn(attention)
        : way == Way::CpuCall ? lowerToCpuCall(attention)
                              : lowerToBlocks(attention);

    Value out = lowering->forward();
    for (AttentionGradOp user : backward) {
      b.setInsertionPoint(user);
      b.setLoc(user.getLoc());
      auto [query, key, value, mask] = lowering->backward(user);
      if (!mask)
        mask = b.constant(typeOf(out).clone(attention.scores()), 0);
      for (auto [wanted, gradient] :
           llvm::zip(user.getResults(), std::array{query, key, value, mask}))
        wanted.replaceAllUsesWith(conform(gradient, wanted));
      user.erase();
    }
    op.replaceAllUsesWith(out);
    op.erase();
  }

  DenseMap<std::tuple<Value, int, int>, MaskStructure> structures;
};
} // namespace
} // namespace ampc
