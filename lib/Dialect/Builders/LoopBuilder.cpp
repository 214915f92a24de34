#include "ampc/Dialect/Builders/LoopBuilder.h"

using namespace mlir;
using namespace ampc;

static Type stackOf(Value position, int64_t count) {
  Shape shape{count};
  llvm::append_range(shape, shapeOf(position));
  return typeOf(position).clone(shape);
}

LoopBuilder::LoopBuilder(TensorBuilder &outer, int64_t count, bool reverse)
    : outer(outer), inner(outer), count(count), reverse(reverse) {
  inner.setInsertionPointToEnd(block.get());
}

Tensor LoopBuilder::addArgument(size_t position, Type type) {
  return inner(block->insertArgument(position, type, inner.getLoc()));
}

Tensor LoopBuilder::carry(Value initial, Keep keep) {
  Tensor carried = addArgument(initials.size(), initial.getType());
  initials.push_back(initial);
  nextValues.push_back(carried);
  resultTypes.push_back(keep == Keep::History ? stackOf(initial, count + 1)
                                              : initial.getType());
  return carried;
}

Tensor LoopBuilder::over(Value sequence) {
  size_t position = initials.size() + sequences.size();
  sequences.push_back(sequence);
  return addArgument(position,
                     typeOf(sequence).clone(shapeOf(sequence).drop_front()));
}

Tensor LoopBuilder::with(Value invariant) {
  invariants.push_back(invariant);
  return addArgument(block->getNumArguments(), invariant.getType());
}

void LoopBuilder::update(Value carried, Value next) {
  nextValues[cast<BlockArgument>(carried).getArgNumber()] = next;
}

LoopOp LoopBuilder::finish() {
  SmallVector<Value> yielded(nextValues);
  SmallVector<Value> keys(block->getArguments().take_front(initials.size()));
  for (Value value : collected) {
    yielded.push_back(value);
    keys.push_back(value);
    resultTypes.push_back(stackOf(value, count));
  }
  YieldOp::create(inner, yielded);
  auto loop = LoopOp::create(outer, resultTypes, count, reverse, initials,
                             sequences, invariants);
  loop.getRegion().push_back(block.release());
  for (auto [key, result] : llvm::zip_equal(keys, loop.getResults()))
    results[key] = result;
  return loop;
}

Tensor LoopBuilder::resultFor(Value value) const {
  return outer(results.at(value));
}
