#include "SavedValues.h"

#include "Fusion/StoredValues.h"
#include "ModuleUtils.h"
#include "RecomputePlanner.h"
#include "ampc/Analysis/IndexSpace.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Memory/Liveness.h"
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

DenseSet<Operation *> ampc::findForwardOps(Block &body, unsigned outputs) {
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

/// The values that fusion would store if both passes were one step.
static DenseSet<Value> findStoredValues(func::FuncOp joint) {
  IRMapping copies;
  OwningOpRef<func::FuncOp> copy = joint.clone(copies);
  StoredValues stored(copy->front());
  DenseSet<Value> found(llvm::from_range, joint.getArguments());
  for (Operation &op : joint.front())
    for (Value result : op.getResults())
      if (stored.contains(copies.lookup(result)))
        found.insert(result);
  return found;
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

/// Has the planner drop more of the `saved` values, until the limits hold. Its
/// commands are the ops that make `stored` values. The inputs are no part of
/// the plan, and those that must be saved stay so.
static void dropToFit(func::FuncOp joint, unsigned outputs,
                      const DenseSet<Value> &stored,
                      const SavingOptions &options, DenseSet<Value> &saved) {
  DenseSet<Operation *> forward = findForwardOps(joint.front(), outputs);
  auto isStored = [&](Value value) { return stored.contains(value); };
  RecomputePlanner planner;
  planner.holdsKept = true;
  SmallVector<Value> values;
  DenseMap<Value, unsigned> numbers;
  auto addCommand = [&](Operation &op) {
    RecomputePlanner::Command command;
    command.cost = arithmeticCostOf(&op, options.target);
    for (Value source : findFrontier(op.getOperands(), isStored)) {
      command.cost += double(bytesOf(source));
      if (numbers.contains(source))
        command.operands.push_back(numbers.at(source));
    }
    for (Value result : op.getResults()) {
      command.cost += double(bytesOf(result));
      command.results.push_back(numbers[result] = values.size());
      values.push_back(result);
      bool isTheHosts = !forward.contains(&op) && isHandedOver(readsOf(result));
      planner.tensors.push_back({.bytes = isTheHosts ? 0 : bytesOf(result),
                                 .command = unsigned(planner.commands.size()),
                                 .mayBeDropped = isMemoryEffectFree(&op)});
    }
    planner.commands.push_back(std::move(command));
  };
  for (bool isForward : {true, false}) {
    planner.cut = planner.commands.size();
    for (Operation &op : joint.front())
      if (forward.contains(&op) == isForward && !isa<LoadOp>(op) &&
          llvm::any_of(op.getResults(), isStored))
        addCommand(op);
  }
  if (values.empty())
    return;
  for (auto [value, tensor] : llvm::zip(values, planner.tensors))
    planner.dropped.push_back(tensor.command < planner.cut &&
                              tensor.mayBeDropped && !saved.contains(value));
  planner.fit(
      {.live = options.liveLimit.value_or(INT64_MAX),
       .kept = int64_t(options.share * double(planner.simulate().keptBytes))});

  auto isSaved = [&](Value value) {
    auto number = numbers.find(value);
    return number == numbers.end()
               ? isa<BlockArgument>(value) || value.getDefiningOp<LoadOp>()
               : planner.tensors[number->second].command < planner.cut &&
                     !planner.dropped[number->second];
  };
  saved = {llvm::from_range,
           findFrontier(
               joint.front().getTerminator()->getOperands().drop_front(outputs),
               isSaved)};
}

SmallVector<Value> ampc::chooseSavedValues(func::FuncOp joint, unsigned outputs,
                                           const SavingOptions &options) {
  DenseSet<Value> stored = findStoredValues(joint);
  DenseSet<Value> lasting = findLastingValues(joint);
  // A CPU rounds most weights as it packs them, and needs no copy at all.
  if (!options.target.isGPU())
    for (Value value : llvm::to_vector(stored))
      if (isWeightCopy(value, joint, lasting))
        stored.erase(value);
  DenseSet<Operation *> forward = findForwardOps(joint.front(), outputs);
  auto isKept = [&](Value value) {
    Operation *op = value.getDefiningOp();
    return stored.contains(value) &&
           (!op || isa<LoadOp>(op) || forward.contains(op));
  };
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
  if (options.liveLimit || options.share < 1)
    dropToFit(joint, outputs, stored, options, needed);
  llvm::erase_if(values, [&](Value value) {
    return !needed.contains(value) || lasting.contains(value);
  });
  return values;
}
