#include "ShardedUpdate.h"

#include "Buckets.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace ampc;

static constexpr bool kSplit = true, kWhole = false;

ShardedUpdate::ShardedUpdate(TensorBuilder &b, UpdateOp update,
                             const StateTable &states, const Shards &shards)
    : b(b), update(update), states(states), shards(shards) {
  for (Value gradient : update.getGradients())
    gradients.push_back(b(gradient));
  for (StringRef name :
       update.getParameters().getAsValueRange<FlatSymbolRefAttr>())
    areSplit.push_back(shards.splits(states.lookup(name)));
}

SmallVector<Tensor> ShardedUpdate::where(bool isSplit,
                                         ArrayRef<Tensor> tensors) const {
  SmallVector<Tensor> found;
  for (auto [splits, tensor] : llvm::zip(areSplit, tensors))
    if (splits == isSplit)
      found.push_back(tensor);
  return found;
}

void ShardedUpdate::putWhere(bool isSplit, MutableArrayRef<Tensor> tensors,
                             ArrayRef<Tensor> replacements) const {
  for (auto [splits, tensor] : llvm::zip(areSplit, tensors))
    if (splits == isSplit)
      tensor = replacements.consume_front();
}

SmallVector<Tensor> ShardedUpdate::partsOfMean() {
  SmallVector<Tensor> parts = gradients;
  putWhere(kSplit, parts, shards.reduceScatter(b, where(kSplit, parts)));
  putWhere(kWhole, parts,
           sumInBuckets(b, where(kWhole, parts), shards.bucketSize()));
  for (Tensor &part : parts)
    part = part * (1.0 / double(shards.count()));
  return parts;
}

Tensor ShardedUpdate::sumOfSquares(ArrayRef<Tensor> parts, StepStatus &status) {
  Tensor own = ampc::sumOfSquares(b, where(kSplit, parts));
  Tensor totals = b.make<SumRanksOp>(
      b.concat({own.reshape({1}), status.failureCounts()}, 0));
  status.agree(totals.slice(0, 1, sizeOf(totals) - 1));
  Tensor split = totals.slice(0, 0, 1).reshape({});
  return split + ampc::sumOfSquares(b, where(kWhole, parts));
}

SmallVector<Tensor> ShardedUpdate::gathered(ArrayRef<Tensor> parts) {
  auto types = llvm::map_to_vector(
      where(kSplit, gradients), [](Tensor whole) { return whole.getType(); });
  SmallVector<Tensor> wholes(parts);
  putWhere(
      kSplit, wholes,
      shards.allGather(b, where(kSplit, parts), types, update->getPrevNode()));
  return wholes;
}

void ShardedUpdate::gatherAndThenStore(Weights &weights, ArrayRef<Tensor> parts,
                                       Operation *judged, Tensor applied) {
  auto ops = llvm::to_vector(llvm::make_pointer_range(llvm::make_range(
      std::next(judged->getIterator()), update->getIterator())));
  Operation *earliest = *llvm::find_if(
      llvm::reverse(ops), llvm::IsaPred<PublishOp, FinishExchangeOp>);
  Tensor one = weights.gather(applied, earliest);
  // The factor keeps CSE from merging the two computations.
  IRMapping later;
  auto renew = [&](Value value) { later.map(value, Value(b(value) * one)); };
  llvm::for_each(where(kSplit, parts), renew);
  for (Operation *op : ops) {
    if (auto load = dyn_cast<LoadOp>(op);
        load && states.lookup(load.getState()).getRole() == Role::Moment &&
        sizeOf(load) > 1 && elementOf(load).isF32())
      renew(load);
    if (op->hasTrait<OpTrait::Elementwise>() || isa<StoreOp>(op)) {
      if (llvm::none_of(op->getOperands(),
                        [&](Value operand) { return later.contains(operand); }))
        continue;
      b.clone(*op, later);
      if (isa<StoreOp>(op))
        op->erase();
    }
  }
}
