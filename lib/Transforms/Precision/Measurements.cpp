#include "Measurements.h"
#include "ModuleUtils.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/IR/Origin.h"
#include "ampc/Transforms/Precision/Widths.h"

#include <numeric>

using namespace mlir;

namespace ampc {

void eraseEffects(func::FuncOp function) {
  for (Operation &op : llvm::make_early_inc_range(function.front()))
    if (isa<AssertOp, StoreOp>(op))
      op.erase();
}

void detachOutputs(func::FuncOp function, ArrayRef<int64_t> numbers) {
  Operation *end = function.front().getTerminator();
  TensorBuilder b(end);
  for (OpOperand &output : end->getOpOperands())
    if (llvm::is_contained(numbers, output.getOperandNumber()))
      output.set(DetachOp::create(b, output.get()));
}

void takeOverGradients(func::FuncOp function, bool keepsFixedScale) {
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

bool onlyMovesElements(Operation *op) {
  return isa_and_present<ReshapeOp, TransposeOp, BroadcastOp>(op);
}

Tensor elementsOf(Tensor value) {
  while (onlyMovesElements(value.getDefiningOp()) ||
         value.getDefiningOp<TapOp>())
    value = value.getBuilder()(value.getDefiningOp()->getOperand(0));
  return value.widened();
}

Tensor sampleAlong(Tensor source, int64_t dim, int64_t count) {
  Shape shape(shapeOf(source));
  int64_t size = std::exchange(shape[dim], count), stride = size / count;
  if (size <= count)
    return source;
  // A stride that is coprime with the size favours no row or column.
  while (std::gcd(stride, size) != 1)
    ++stride;
  TensorBuilder &b = source.getBuilder();
  Shape line(shape.size(), 1);
  line[dim] = count;
  Tensor places = b.iota(line, dim, b.getI64Type()) * double(stride);
  places = b.make<arith::RemSIOp>(places, places.filled(double(size)));
  return b.make<GatherOp>(typeOf(source).clone(shape), source,
                          places.broadcast(shape), dim);
}

Tensor sampleOf(Tensor elements) {
  constexpr int64_t kSampleSize = 16384;
  return sampleAlong(elements.reshape({sizeOf(elements)}), 0, kSampleSize);
}

int64_t Measurements::add(NamedAttrList label, Location loc,
                          ArrayRef<int64_t> parents, ArrayRef<Value> numbers) {
  Builder b(loc.getContext());
  label.set("module", b.getStringAttr(moduleOf(loc)));
  label.set("source", b.getStringAttr(sourceOf(loc)));
  label.set("parents", b.getDenseI64ArrayAttr(parents));
  entries.push_back(label.getDictionary(loc.getContext()));
  llvm::append_range(outputs, numbers);
  return int64_t(entries.size()) - 1;
}

void Measurements::returnFrom(func::FuncOp function) const {
  auto module = function->getParentOfType<ModuleOp>();
  Builder b(module);
  function.front().getTerminator()->setOperands(outputs);
  function.removeResAttrsAttr();
  function.setFunctionType(b.getFunctionType(function.getArgumentTypes(),
                                             ValueRange(outputs).getTypes()));
  function.setName(names::kForward);
  module->setAttr(names::kProbes, b.getArrayAttr(entries));
  eraseUpdate(module);
  eraseDeadOps(function.front());
}

} // namespace ampc
