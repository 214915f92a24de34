#include "ModuleUtils.h"
#include "ampc/Analysis/Logits.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Precision/Widths.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_CHOOSEFP8
#include "ampc/Transforms/Passes.h.inc"

/// The harmonic mean of a product's three sizes.
static double meanSizeOf(MatmulOp op) {
  ArrayRef<int64_t> lhs = shapeOf(op.getLhs());
  auto m = double(lhs[0]), k = double(lhs[1]), n = double(shapeOf(op)[1]);
  return 3 * m * n * k / (m * n + n * k + k * m);
}

namespace {
struct ChooseFp8Pass : impl::ChooseFp8Base<ChooseFp8Pass> {
  using Base::Base;

  bool isCandidate(MatmulOp op) const {
    std::optional<Width> width = widthOf(op);
    if (!width || width == Width::Wide || shapeOf(op).size() != 2)
      return false;
    if (auto asked = op->getAttrOfType<BoolAttr>(names::kUseFp8))
      return asked.getValue();
    // The operands of an unscaled op are gradients, for which E4M3 is too
    // tight.
    return size > 0 && meanSizeOf(op) >= double(size) &&
           isAsNarrowAsItsLevel(cast<MatrixOp>(*op)) &&
           !op->hasAttr(names::kUnscaled) && !matchLogits(op);
  }

  void mark(MatmulOp op, StringRef name) const {
    bool isAsked = op->hasAttr(names::kUseFp8);
    StringRef recipe = names::kFp8Tensor;
    std::string reason =
        isAsked ? "FP8 was asked for" : "it is large enough for FP8";
    if (llvm::is_contained(noFp8, name) && !isAsked) {
      recipe = names::kFp8Off;
      reason = "repaired after it erred too much in FP8";
    } else if (llvm::is_contained(rowScales, name) ||
               llvm::is_contained(noFp8, name)) {
      recipe = names::kFp8Rows;
      reason += "; repaired with a scale for each row";
    }
    Builder b(op);
    op->setAttr(names::kFp8, b.getStringAttr(recipe));
    op->setAttr(names::kReason, b.getStringAttr(reason));
  }

  void runOnOperation() override {
    ModuleOp module = getOperation();
    SmallVector<MatmulOp> candidates;
    for (auto function : module.getOps<func::FuncOp>())
      for (MatmulOp op : function.getOps<MatmulOp>())
        if (!isHelper(function) && isCandidate(op))
          candidates.push_back(op);
    if (candidates.empty())
      return;
    if (!target.getValue().hasFp8())
      return addFallback(module, "FP8 needs sm_89 or later, such as an L4 or "
                                 "an H100, but the target is " +
                                     target.getValue().name() +
                                     ". So every product keeps 16 bits");
    SmallVector<Attribute> marked, forced;
    for (MatmulOp op : candidates) {
      marked.push_back(op->getAttr(names::kOpName));
      mark(op, cast<StringAttr>(marked.back()));
      if (op->hasAttr(names::kUseFp8))
        forced.push_back(marked.back());
    }
    module->setAttr(names::kFp8Ops, ArrayAttr::get(&getContext(), marked));
    if (!forced.empty())
      module->setAttr(names::kForcedFp8Ops,
                      ArrayAttr::get(&getContext(), forced));
  }
};
} // namespace
} // namespace ampc
