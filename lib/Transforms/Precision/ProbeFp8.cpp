#include "Measurements.h"
#include "ModuleUtils.h"
#include "Quantize.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/IR/Origin.h"
#include "ampc/Dialect/Rules/Adjoints.h"
#include "ampc/Transforms/Passes.h"
#include "mlir/Pass/PassManager.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_PROBEFP8
#include "ampc/Transforms/Passes.h.inc"

/// Of the result's rows, and of its columns.
static constexpr int64_t kSampledLines = 64;

/// bf16 holds these exactly.
static Tensor dequantized(TensorBuilder &b, Quantized quantized) {
  return (b(quantized.bytes).widened() * b(quantized.scale))
      .to(b.getBF16Type());
}

/// The mean of the lines' relative errors, by rows or by columns, whichever is
/// worse. Adam gives a weight's small gradients as much say as its large ones.
static Tensor errorOf(Tensor rounded, Tensor exact) {
  Tensor differences = (rounded - exact).apply<math::AbsFOp>();
  Tensor sizes = exact.apply<math::AbsFOp>();
  auto meanOver = [&](int64_t dim) {
    Tensor size = sizes.reduce(Combiner::Sum, {dim});
    Tensor isEmpty = equal(size, 0);
    Tensor errors = minimum(differences.reduce(Combiner::Sum, {dim}) / size, 1);
    Tensor count = logicalNot(isEmpty).widened().reduceAll(Combiner::Sum);
    return select(isEmpty, 0, errors).reduceAll(Combiner::Sum) /
           maximum(count, 1);
  };
  return maximum(meanOver(0), meanOver(1));
}

namespace {
/// Some rows of an operand: as they are, and as each recipe leaves them.
struct Sample {
  Sample(MatmulOp product, unsigned number) {
    Fp8Operand operand(product, number);
    TensorBuilder b(product);
    // Taken at once, a sample keeps no activation alive.
    if (!Adjoints::isWeight(operand.stored))
      b.setInsertionPointAfterValue(operand.stored);
    Tensor stored = b(operand.stored);
    Tensor lines = sampleAlong(stored, operand.isTransposed, kSampledLines);
    Tensor rows = operand.isTransposed ? lines.transposeMatrices() : lines;
    exact = rows;
    underTensor = underRows =
        dequantized(b, quantizeRows(rows, operand.format));
    if (operand.isTransposed)
      underTensor = dequantized(
          b, transposeWithOneScale(
                 b, quantize(lines, rowScalesOf(stored, operand.format),
                             operand.format)));
  }

  Value exact, underTensor, underRows;
};

struct ProbeFp8Pass : impl::ProbeFp8Base<ProbeFp8Pass> {
  using Base::Base;

  static void measure(MatmulOp op, Measurements &measurements) {
    Sample lhs(op, 0), rhs(op, 1);
    TensorBuilder b(op);
    auto multiply = [&](Value Sample::*form) {
      return b.matmul(lhs.*form, b(rhs.*form).transposeMatrices(),
                      b.getF32Type());
    };
    bool isGradient = op->hasAttr(names::kFp8Of);
    NamedAttrList label;
    label.set("role", ProbeRoleAttr::get(b.getContext(), ProbeRole::Product));
    label.set("op", b.getStringAttr(plainNameOf(op)));
    label.set("subject",
              op->getAttr(isGradient ? names::kFp8Of : names::kOpName));
    if (isGradient)
      label.set("gradient", b.getUnitAttr());
    if (!op->hasAttr(names::kUseFp8))
      label.set("narrow", b.getUnitAttr());
    Tensor exact = multiply(&Sample::exact);
    Value underTensor = errorOf(multiply(&Sample::underTensor), exact);
    Value underRows = errorOf(multiply(&Sample::underRows), exact);
    measurements.add(label, op.getLoc(), {}, {underTensor, underRows});
  }

  void runOnOperation() override {
    ModuleOp module = getOperation();
    func::FuncOp function = findEntryPoint(module);
    if (!function)
      return signalPassFailure();
    eraseEffects(function);
    detachOutputs(function, *unusedOutputs);
    OpPassManager differentiation(ModuleOp::getOperationName());
    differentiation.addPass(createDifferentiate());
    if (failed(runPipeline(differentiation, module)))
      return signalPassFailure();
    takeOverGradients(function, /*keepsFixedScale=*/true);

    Measurements measurements;
    for (Operation *op :
         llvm::to_vector(llvm::make_pointer_range(function.front()))) {
      if (isa<ProbeOp>(op))
        op->erase();
      else if (isa<MatmulOp>(op) && op->hasAttr(names::kFp8))
        measure(cast<MatmulOp>(op), measurements);
    }
    measurements.returnFrom(function);
  }
};
} // namespace
} // namespace ampc
