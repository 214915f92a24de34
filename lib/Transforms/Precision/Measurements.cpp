#include "Measurements.h"
#include "ModuleUtils.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/IR/Origin.h"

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

bool onlyMovesElements(Operation *op) {
  return isa_and_present<ReshapeOp, TransposeOp, BroadcastOp>(op);
}

Tensor elementsOf(Tensor value) {
  while (onlyMovesElements(value.getDefiningOp()) ||
         value.getDefiningOp<TapOp>())
    value = value.getBuilder()(value.getDefiningOp()->getOperand(0));
  return value.widened();
}

Tensor sampleOf(Tensor elements) {
  constexpr int64_t kSampleSize = 16384;
  int64_t size = sizeOf(elements), stride = size / kSampleSize;
  elements = elements.reshape({size});
  if (size <= kSampleSize)
    return elements;
  // A stride that is coprime with the size favours no row or column.
  while (std::gcd(stride, size) != 1)
    ++stride;
  TensorBuilder &b = elements.getBuilder();
  Tensor places = b.iota({kSampleSize}, 0, b.getI64Type()) * double(stride);
  places = b.make<arith::RemSIOp>(places, places.filled(double(size)));
  return b.make<GatherOp>(typeOf(elements).clone({kSampleSize}), elements,
                          places, 0);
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
