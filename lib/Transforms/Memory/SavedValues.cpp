#include "SavedValues.h"

#include "Fusion/StoredValues.h"
#include "ModuleUtils.h"
#include "ampc/Analysis/IndexSpace.h"
#include "ampc/Dialect/IR/Names.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace ampc;

/// The values that a walk from `pending` to their operands stops at.
static SetVector<Value> findFrontier(SmallVector<Value> pending,
                                     function_ref<bool(Value)> stopsAt) {
  SetVector<Value> frontier;
  DenseSet<Value> visited;
  while (!pending.empty()) {
    Value value = pending.pop_back_val();
    if (!visited.insert(value).second)
      continue;
    if (stopsAt(value))
      frontier.insert(value);
    else
      llvm::append_range(pending, value.getDefiningOp()->getOperands());
  }
  return frontier;
}

static DenseSet<Operation *> findForwardOps(Block &body, unsigned outputs) {
  DenseSet<Operation *> forward;
  auto need = [&](ValueRange values) {
    for (Value value : values)
      forward.insert(value.getDefiningOp());
  };
  need(body.getTerminator()->getOperands().take_front(outputs));
  for (Operation &op : llvm::reverse(body.without_terminator()))
    if (op.getNumResults() == 0 || forward.contains(&op))
      need(op.getOperands());
  return forward;
}

/// The values of the forward pass that fusion would store if both passes were
/// one step. These are the candidates for saving.
static DenseSet<Value> findKeptValues(func::FuncOp joint, unsigned outputs) {
  IRMapping copies;
  OwningOpRef<func::FuncOp> copy = joint.clone(copies);
  StoredValues stored(copy->front());
  DenseSet<Operation *> forward = findForwardOps(joint.front(), outputs);
  DenseSet<Value> kept(llvm::from_range, joint.getArguments());
  for (Operation &op : joint.front())
    for (Value result : op.getResults())
      if (isa<LoadOp>(op) ||
          (forward.contains(&op) && stored.contains(copies.lookup(result))))
        kept.insert(result);
  return kept;
}

/// Whether the backward pass should recompute `value` from `sources`, rather
/// than have it saved. `needed` is what is saved so far.
static bool isWorthRecomputing(Value value, ArrayRef<Value> sources,
                               const DenseSet<Value> &needed) {
  int64_t read = 0, added = 0;
  for (Value source : sources) {
    read += bytesOf(source);
    added += needed.contains(source) ? 0 : bytesOf(source);
  }
  // The slack is for a bias or a row's statistics. The host may change an
  // output, so saving one would take a copy of it.
  int64_t own = bytesOf(value), slack = own / 8;
  bool isOutput = llvm::any_of(value.getUsers(), llvm::IsaPred<func::ReturnOp>);
  return added <= (isOutput ? own - 1 : slack) && read <= 2 * own + slack;
}

/// The inputs and states that nothing changes between the two passes. The
/// backward pass reads them again, so they need no saving.
static DenseSet<Value> findLastingValues(func::FuncOp joint) {
  DenseSet<Value> lasting;
  for (BlockArgument input : joint.getArguments())
    if (!joint.getArgAttr(input.getArgNumber(), names::kOverwritten))
      lasting.insert(input);
  DenseSet<StringRef> changing{control::kSeed, control::kCounter};
  for (StoreOp store : joint.getOps<StoreOp>())
    changing.insert(store.getState());
  for (LoadOp load : joint.getOps<LoadOp>())
    if (!changing.contains(load.getState()))
      lasting.insert(load);
  return lasting;
}

static bool isWeightCopy(Value value, func::FuncOp joint,
                         const DenseSet<Value> &lasting) {
  Operation *op = value.getDefiningOp();
  if (!op)
    return false;
  for (; isView(op) || isa_and_present<arith::TruncFOp>(op);
       op = value.getDefiningOp())
    value = op->getOperand(0);
  auto input = dyn_cast<BlockArgument>(value);
  return input && lasting.contains(input) &&
         joint.getArgAttr(input.getArgNumber(), names::kWeight);
}

SmallVector<Value> ampc::chooseSavedValues(func::FuncOp joint, unsigned outputs,
                                           bool savesWeightCopies) {
  DenseSet<Value> kept = findKeptValues(joint, outputs);
  DenseSet<Value> lasting = findLastingValues(joint);
  if (!savesWeightCopies)
    for (Value value : llvm::to_vector(kept))
      if (isWeightCopy(value, joint, lasting))
        kept.erase(value);
  auto isKept = [&](Value value) { return kept.contains(value); };
  ValueRange gradients =
      joint.front().getTerminator()->getOperands().drop_front(outputs);
  DenseSet<Value> needed(llvm::from_range, findFrontier(gradients, isKept));

  SmallVector<Value> values(joint.getArguments());
  for (Operation &op : joint.front()) {
    llvm::append_range(values, op.getResults());
    bool isCheap = op.hasTrait<OpTrait::Elementwise>() || isView(&op) ||
                   isa<arith::ConstantOp, IotaOp, ConcatOp, GatherOp>(op);
    if (!isCheap || !needed.contains(op.getResult(0)))
      continue;
    SetVector<Value> sources = findFrontier(op.getOperands(), isKept);
    if (isWorthRecomputing(op.getResult(0), sources.getArrayRef(), needed)) {
      needed.erase(op.getResult(0));
      needed.insert_range(sources);
    }
  }
  llvm::erase_if(values, [&](Value value) {
    return !needed.contains(value) || lasting.contains(value);
  });
  return values;
}
