#include "ModuleUtils.h"
#include "ampc/Dialect/Builders/TensorBuilder.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Passes.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_CHECKINDICES
#include "ampc/Transforms/Passes.h.inc"

static void assertInRange(Operation *op, StringRef what, Value indices,
                          int64_t limit,
                          std::optional<int64_t> allowed = std::nullopt) {
  while (isa_and_present<BroadcastOp, ReshapeOp, TransposeOp>(
      indices.getDefiningOp()))
    indices = indices.getDefiningOp()->getOperand(0);
  if (auto iota = indices.getDefiningOp<IotaOp>();
      iota && shapeOf(iota)[iota.getDim()] <= limit)
    return;

  TensorBuilder b(op);
  Tensor wide = b(indices).to(b.getI64Type());
  Tensor inRange = atLeast(wide, 0) & less(wide, double(limit));
  if (allowed)
    inRange = inRange | equal(wide, double(*allowed));
  if (!matchPattern(inRange, m_One()))
    AssertOp::create(b, inRange,
                     (what + " is outside [0, " + Twine(limit) + ")").str());
}

namespace {
struct CheckIndicesPass : impl::CheckIndicesBase<CheckIndicesPass> {
  void runOnOperation() override {
    getOperation().walk([](Operation *op) {
      // Only the forward pass can assert.
      if (auto function = dyn_cast_if_present<func::FuncOp>(op->getParentOp());
          (function && isHelper(function)) || op->hasAttr(names::kClamps))
        return;
      TypeSwitch<Operation *>(op)
          .Case<GatherOp, ScatterAddOp, ScatterReduceOp>([](auto op) {
            assertInRange(op, "an index", op.getIndices(),
                          shapeOf(op.getOperand(0))[op.getDim()]);
          })
          .Case([](CrossEntropyOp op) {
            assertInRange(op, "a class label", op.getTargets(),
                          shapeOf(op.getLogits()).back(), op.getIgnore());
          });
    });
  }
};
} // namespace
} // namespace ampc
