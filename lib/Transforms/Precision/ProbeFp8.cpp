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

/// The relative error of each line along `dim`. A line of zeros has none.
static Tensor errorsAlong(int64_t dim, Tensor rounded, Tensor exact) {
  auto sizesOf = [&](Tensor matrix) {
    return matrix.apply<math::AbsFOp>().reduce(Combiner::Sum, {dim});
  };
  Tensor sizes = sizesOf(exact);
  return select(equal(sizes, 0), 0,
                minimum(sizesOf(rounded - exact) / sizes, 1));
}

/// The mean of the lines' errors, by rows or by columns, whichever is worse.
static Tensor errorOf(Tensor rounded, Tensor exact) {
  auto meanAlong = [&](int64_t dim) {
    Tensor isEmpty =
        equal(exact.apply<math::AbsFOp>().reduce(Combiner::Sum, {dim}), 0);
    Tensor count = logicalNot(isEmpty).widened().reduceAll(Combiner::Sum);
    return errorsAlong(dim, rounded, exact).reduceAll(Combiner::Sum) /
           maximum(count, 1);
  };
  return maximum(meanAlong(0), meanAlong(1));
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
    worstColumn = b.scalar(b.getF32Type(), 0);
    if (!operand.isTransposed)
      return;
    Tensor scales = rowScalesOf(stored, operand.format);
    auto withOne = [&](Tensor matrix) {
      return dequantized(
          b, withOneScale(b, quantize(matrix, scales, operand.format)));
    };
    underTensor = withOne(lines).transposeMatrices();
    worstColumn = errorsAlong(0, withOne(stored).widened(), stored.widened())
                      .reduceAll(Combiner::Max);
  }

  Value exact, underTensor, underRows;
  /// The worst error that one scale gives any column of the whole operand. Adam
  /// gives the gradient of one faint feature as much say as any other.
  Value worstColumn;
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
    Tensor exact = multiply(&Sample::exact);
    Value underTensor =
        maximum(errorOf(multiply(&Sample::underTensor), exact),
                maximum(b(lhs.worstColumn), b(rhs.worstColumn)));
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
