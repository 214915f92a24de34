#include "ModuleUtils.h"
#include "ampc/Dialect/Builders/TensorBuilder.h"
#include "ampc/Transforms/Passes.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_EMULATEFP8
#include "ampc/Transforms/Passes.h.inc"

/// Converts beneath a transpose, which the CPU's products read for free.
static Tensor inBf16(Tensor bytes) {
  TensorBuilder &b = bytes.getBuilder();
  if (auto view = bytes.getDefiningOp<TransposeOp>())
    return inBf16(b(view.getSource())).transpose(view.getPermutation());
  return bytes.widened().to(b.getBF16Type());
}

static void emulate(ScaledMatmulOp op) {
  TensorBuilder b(op);
  Value lhs = inBf16(b(op.getLhs()));
  Value rhs = inBf16(b(op.getRhs())).transposeMatrices();
  Tensor result = b.matmul(
      lhs, rhs, elementOf(op).isBF16() ? b.getBF16Type() : b.getF32Type());
  for (Value scale : {Value(op.getLhsScale()), Value(op.getRhsScale())})
    if (scale)
      result = result.widened() * b(scale);
  op.replaceAllUsesWith(Value(result.to(elementOf(op))));
  op.erase();
}

namespace {
struct EmulateFp8Pass : impl::EmulateFp8Base<EmulateFp8Pass> {
  void runOnOperation() override { getOperation().walk(emulate); }
};
} // namespace
} // namespace ampc
