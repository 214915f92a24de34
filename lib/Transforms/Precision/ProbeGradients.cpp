#include "Measurements.h"
#include "ModuleUtils.h"
#include "ampc/Analysis/Activity.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/IR/Origin.h"
#include "ampc/Dialect/Rules/Adjoints.h"
#include "ampc/Transforms/Precision/Widths.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_PROBEGRADIENTS
#include "ampc/Transforms/Passes.h.inc"

static void tapGradients(MatrixOp op, ArrayRef<unsigned> operands) {
  TensorBuilder b(op);
  auto tap = [&](Value value, ProbeRole role) {
    return TapOp::create(b, value, role, plainNameOf(op),
                         op->getAttrOfType<StringAttr>(names::kOpName),
                         /*narrow=*/true);
  };
  for (unsigned operand : operands)
    op->setOperand(operand, tap(op->getOperand(operand), ProbeRole::Operand));
  b.setInsertionPointAfter(op);
  TapOp tapped = tap(op->getResult(0), ProbeRole::Product);
  op->getResult(0).replaceAllUsesExcept(tapped, tapped);
}

namespace {
struct ProbeGradientsPass : impl::ProbeGradientsBase<ProbeGradientsPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    func::FuncOp function = findEntryPoint(module);
    if (!function)
      return signalPassFailure();
    eraseEffects(function);
    detachOutputs(function, *unusedOutputs);

    DenseSet<Attribute> narrowed;
    if (auto listed = module->getAttrOfType<ArrayAttr>(names::kNarrowOps))
      narrowed.insert_range(listed);
    // The analysis knows nothing of taps, so all its answers come first.
    Activity activity(module);
    SmallVector<std::pair<MatrixOp, SmallVector<unsigned>>> tapped;
    for (MatrixOp op : function.getOps<MatrixOp>()) {
      if (!narrowed.contains(op->getAttr(names::kOpName)) ||
          !activity.isActive(op->getResult(0)))
        continue;
      SmallVector<unsigned> &operands = tapped.emplace_back().second;
      tapped.back().first = op;
      for (OpOperand &operand : matrixOperandsOf(op))
        if (activity.isActive(operand.get()) &&
            (!Adjoints::isWeight(operand.get()) ||
             writesOperandType(op, target)))
          operands.push_back(operand.getOperandNumber());
    }
    for (auto &[op, operands] : tapped)
      tapGradients(op, operands);
  }
};
} // namespace
} // namespace ampc
