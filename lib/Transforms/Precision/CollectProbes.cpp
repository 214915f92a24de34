#include "Measurements.h"
#include "ModuleUtils.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Precision/Widths.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_COLLECTPROBES
#include "ampc/Transforms/Passes.h.inc"

/// Prepares the backward pass for a replay: the update goes, and the gradients
/// of outputs become ordinary inputs. The loss scale becomes a state that the
/// replay sets, or with `keepsFixedScale` may be the module's constant.
static void takeOverGradients(func::FuncOp function, bool keepsFixedScale) {
  Block &body = function.front();
  if (auto seed = findOp<SeedOp>(body)) {
    TensorBuilder b(seed);
    auto module = function->getParentOfType<ModuleOp>();
    auto settings = findOp<LossScaleOp>(*module.getBody());
    Tensor scale =
        keepsFixedScale && settings && settings.getFixed()
            ? b.scalar(b.getF32Type(), settings.getFixed()->convertToDouble())
            : b.load(StateTable(module).declareScalar(
                  Role::Control, control::kScale, b.getF32FloatAttr(1)));
    seed.replaceAllUsesWith(Value(scale * seedBoostOf(module)));
  }
  if (auto update = findOp<UpdateOp>(body))
    update.erase();
  auto builder = OpBuilder::atBlockBegin(&body);
  for (BlockArgument input : body.getArguments())
    if (function.removeArgAttr(input.getArgNumber(), names::kGradientOf))
      ProbeOp::create(builder, input.getLoc(), input, ProbeRole::Given,
                      "output", "", /*narrow=*/false, /*gradient=*/true,
                      /*range=*/nullptr);
}

/// The greatest magnitude, and the mean of those that are not zero.
static SmallVector<Value> sizesOf(Tensor elements) {
  Tensor sizes = elements.apply<math::AbsFOp>();
  Tensor count = less(0, sizes).widened().reduceAll(Combiner::Sum);
  return {sizes.reduceAll(Combiner::Max),
          sizes.reduceAll(Combiner::Sum) / maximum(count, 1)};
}

namespace {
struct CollectProbesPass : impl::CollectProbesBase<CollectProbesPass> {
  using Base::Base;

  int64_t measure(ProbeOp probe, ArrayRef<int64_t> parents,
                  Measurements &measurements) {
    TensorBuilder b(probe);
    Tensor elements = elementsOf(b(probe.getValue()));
    NamedAttrList label(probe->getAttrDictionary());
    if (sizes)
      return measurements.add(label, probe.getLoc(), {}, sizesOf(elements));
    SmallVector<Value> numbers{elements.reduceAll(Combiner::Min),
                               elements.reduceAll(Combiner::Max)};
    if (samples && probe.getRole() == ProbeRole::Product) {
      numbers.push_back(sampleOf(elements));
      label.set("sample", b.getI64IntegerAttr(sizeOf(numbers.back())));
    }
    return measurements.add(label, probe.getLoc(), parents, numbers);
  }

  void runOnOperation() override {
    func::FuncOp function = findEntryPoint(getOperation());
    if (!function)
      return signalPassFailure();
    takeOverGradients(function, /*keepsFixedScale=*/sizes);

    Measurements measurements;
    DenseMap<Value, SmallVector<int64_t>> nearest;
    for (Operation &op : llvm::make_early_inc_range(function.front())) {
      SetVector<int64_t> parents;
      for (Value operand : op.getOperands())
        parents.insert_range(nearest.lookup(operand));
      for (Value result : op.getResults())
        nearest[result] = llvm::to_vector(parents);
      if (auto probe = dyn_cast<ProbeOp>(op)) {
        if (!sizes || probe.getNarrow())
          nearest[probe.getValue()] = {
              measure(probe, parents.getArrayRef(), measurements)};
        probe.erase();
      }
    }
    measurements.returnFrom(function);
  }
};
} // namespace
} // namespace ampc
