#include "CallGraph.h"

#include "ampc/Dialect/IR/Names.h"

using namespace mlir;
using namespace ampc;

static constexpr size_t kMostOps = 500'000, kDeepestCall = 64;

namespace {
/// The part of a step that a function's ops end up in.
enum class Part { ForwardPass, BackwardPass, Update };

class CallWalker {
public:
  CallWalker(func::FuncOp entry, const StateTable &states)
      : entry(entry), states(states) {}

  LogicalResult walk(func::FuncOp function, Part part) {
    opCount += function.front().getOperations().size();
    if (opCount > kMostOps)
      return emitError(entry.getLoc(), "the step has at least ")
             << opCount << " ops, and the limit is " << kMostOps;
    callers.insert(function);
    for (Operation &op : function.front())
      if (failed(check(&op, part)))
        return failure();
    callers.pop_back();
    return success();
  }

  LogicalResult walkRule(OptimizerOp owner) {
    optimizer = owner.getSymNameAttr();
    return enter(owner, *owner.getRule(), Part::Update);
  }

private:
  LogicalResult enter(Operation *caller, StringRef name, Part part) {
    auto function = states.lookup<func::FuncOp>(name);
    if (!isHelper(function))
      return emitError(caller->getLoc(), "expected a private function, found @")
             << name;
    if (callers.contains(function))
      return emitError(caller->getLoc(), "@") << name << " calls itself";
    if (callers.size() > kDeepestCall)
      return emitError(caller->getLoc(), "calls are nested more than ")
             << kDeepestCall << " deep";
    return walk(function, part);
  }

  LogicalResult check(Operation *op, Part part) {
    if (auto call = dyn_cast<CallOp>(op))
      return checkCall(call, part);
    if (auto store = dyn_cast<StoreOp>(op))
      return checkStore(store, part);
    // A region's status cannot wait for the backward pass.
    if (isa<AssertOp>(op) && part == Part::BackwardPass)
      return emitError(op->getLoc(), "a backward function cannot assert");
    return success();
  }

  LogicalResult checkCall(CallOp call, Part part) {
    if (call.getRecompute() && entry.getName() == names::kForward)
      return emitError(call.getLoc(), "recompute needs a whole step, @train");
    if (failed(enter(call, call.getCallee(), part)))
      return failure();
    return call.getBackward()
               ? enter(call, *call.getBackward(), Part::BackwardPass)
               : success();
  }

  LogicalResult checkStore(StoreOp store, Part part) {
    StateOp state = states.lookup(store.getState());
    if (part == Part::BackwardPass)
      return emitError(store.getLoc(), "a backward function cannot store");
    if (part == Part::ForwardPass && state.getRole() != Role::Buffer)
      return emitError(store.getLoc(), "only a buffer can be stored, but ")
             << store.getStateAttr() << " is a "
             << stringifyRole(state.getRole());
    if (part == Part::Update && state.getRole() != Role::Moment &&
        state.getOptimizer() != optimizer.getValue())
      return emitError(store.getLoc(), "an update rule stores only moments and "
                                       "its optimizer's parameters, found ")
             << store.getStateAttr();
    if (!stored.insert(state).second)
      return emitError(store.getLoc())
             << store.getStateAttr() << " is stored twice";
    return success();
  }

  func::FuncOp entry;
  const StateTable &states;
  /// The one whose rule is being walked.
  StringAttr optimizer;
  SetVector<Operation *> callers;
  DenseSet<Operation *> stored;
  size_t opCount = 0;
};
} // namespace

LogicalResult ampc::verifyCallGraph(func::FuncOp entry,
                                    const StateTable &states) {
  CallWalker walker(entry, states);
  if (failed(walker.walk(entry, Part::ForwardPass)))
    return failure();
  for (auto optimizer : entry->getBlock()->getOps<OptimizerOp>())
    if (optimizer.getRule() && failed(walker.walkRule(optimizer)))
      return failure();
  return success();
}
