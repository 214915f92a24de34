#include "Measurements.h"
#include "ModuleUtils.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Precision/Widths.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_COLLECTPROBES
#include "ampc/Transforms/Passes.h.inc"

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
