#include "ModuleUtils.h"
#include "ampc/Dialect/Builders/TensorBuilder.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/IR/Origin.h"
#include "ampc/Transforms/Precision/Widths.h"

#include <numeric>

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_COLLECTPROBES
#include "ampc/Transforms/Passes.h.inc"

/// The elements of `value` as an f32 vector, in memory order. Views that change
/// no minimum or maximum are skipped.
static Tensor elementsOf(Tensor value) {
  while (isa_and_present<ReshapeOp, TransposeOp, BroadcastOp, TapOp>(
      value.getDefiningOp()))
    value = value.getBuilder()(value.getDefiningOp()->getOperand(0));
  return value.widened().reshape({sizeOf(value)});
}

/// An evenly spaced sample of the elements. The stride is coprime with their
/// number, so it favours no row or column.
static Tensor sampleOf(Tensor elements) {
  constexpr int64_t kSampleSize = 16384;
  int64_t size = sizeOf(elements), stride = size / kSampleSize;
  if (size <= kSampleSize)
    return elements;
  while (std::gcd(stride, size) != 1)
    ++stride;
  TensorBuilder &b = elements.getBuilder();
  Tensor places = b.iota({kSampleSize}, 0, b.getI64Type()) * double(stride);
  places = b.make<arith::RemSIOp>(places, places.filled(double(size)));
  return b.make<GatherOp>(typeOf(elements).clone({kSampleSize}), elements,
                          places, 0);
}

/// Prepares the backward pass for a replay: the loss scale becomes a state that
/// the replay sets, the update goes, and the gradients of outputs become
/// ordinary inputs.
static void takeOverGradients(func::FuncOp function) {
  Block &body = function.front();
  if (auto seed = findOp<SeedOp>(body)) {
    TensorBuilder b(seed);
    auto module = function->getParentOfType<ModuleOp>();
    StateOp scale = StateTable(module).declareScalar(
        Role::Control, control::kScale, b.getF32FloatAttr(1));
    seed.replaceAllUsesWith(Value(b.load(scale) * seedBoostOf(module)));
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

namespace {
struct CollectProbesPass : impl::CollectProbesBase<CollectProbesPass> {
  using Base::Base;

  /// Adds the probe's outputs, and returns its description.
  DictionaryAttr measure(ProbeOp probe, ArrayRef<int64_t> parents,
                         SmallVector<Value> &outputs) {
    TensorBuilder b(probe);
    Tensor elements = elementsOf(b(probe.getValue()));
    outputs.push_back(elements.reduceAll(Combiner::Min));
    outputs.push_back(elements.reduceAll(Combiner::Max));
    NamedAttrList entry(probe->getAttrDictionary());
    if (samples && probe.getRole() == ProbeRole::Product) {
      outputs.push_back(sampleOf(elements));
      entry.set("sample", b.getI64IntegerAttr(sizeOf(outputs.back())));
    }
    entry.set("module", b.getStringAttr(moduleOf(probe.getLoc())));
    entry.set("source", b.getStringAttr(sourceOf(probe.getLoc())));
    entry.set("parents", b.getDenseI64ArrayAttr(parents));
    return entry.getDictionary(&getContext());
  }

  void runOnOperation() override {
    ModuleOp module = getOperation();
    func::FuncOp function = findEntryPoint(module);
    if (!function)
      return signalPassFailure();
    takeOverGradients(function);
    eraseUpdateRules(module);

    SmallVector<Attribute> entries;
    SmallVector<Value> outputs;
    DenseMap<Value, SmallVector<int64_t>> nearest;
    for (Operation &op : llvm::make_early_inc_range(function.front())) {
      SetVector<int64_t> parents;
      for (Value operand : op.getOperands())
        parents.insert_range(nearest.lookup(operand));
      for (Value result : op.getResults())
        nearest[result] = llvm::to_vector(parents);
      if (auto probe = dyn_cast<ProbeOp>(op)) {
        nearest[probe.getValue()] = {int64_t(entries.size())};
        entries.push_back(measure(probe, parents.getArrayRef(), outputs));
        probe.erase();
      }
    }

    Builder builder(module);
    function.front().getTerminator()->setOperands(outputs);
    function.removeResAttrsAttr();
    function.setFunctionType(builder.getFunctionType(
        function.getArgumentTypes(), ValueRange(outputs).getTypes()));
    function.setName(names::kForward);
    module->setAttr(names::kProbes, builder.getArrayAttr(entries));
    eraseDeadOps(function.front());
  }
};
} // namespace
} // namespace ampc
