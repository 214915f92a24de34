// Reorders commands, so that less is in the arena at once.

#include "Fusion/StoredValues.h"
#include "ModuleUtils.h"
#include "ampc/Transforms/Memory/Liveness.h"
#include "ampc/Transforms/Passes.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_SHORTENLIVES
#include "ampc/Transforms/Passes.h.inc"

/// A launch with smaller results is not moved, as it may join a launch batch
/// where it is.
static constexpr int64_t kFewestBytes = 1 << 20;

static int64_t resultBytes(Operation *op) {
  int64_t bytes = 0;
  for (Value result : llvm::make_filter_range(op->getResults(), isComputed))
    bytes += bytesOf(result);
  return bytes;
}

static bool hasCallBetween(Operation *first, Operation *last) {
  return first != last &&
         std::any_of(std::next(first->getIterator()), last->getIterator(),
                     [](Operation &op) { return isa<Command>(op); });
}

/// The op before which `op` could run at the latest, or null if it should not
/// move. A library call is not put between launches, which may become a batch.
static Operation *latestPlaceFor(Operation *op, Operation *status) {
  SmallVector<OpOperand *> reads = readsOf(op->getResults());
  if (reads.empty() || isHandedOver(reads))
    return nullptr;
  Operation *place = reads.front()->getOwner();
  // An op never moves past the step's status, since the update that follows may
  // overwrite the states that the op reads.
  if (status && status->isBeforeInBlock(place))
    return nullptr;
  if (!hasCallBetween(op, place))
    return nullptr;
  while (isa<Command>(op) && !isa<Command>(place->getPrevNode()))
    place = place->getPrevNode();
  return beforeViewsOf(place);
}

/// Moves an op down to its first reader, if its results are at least twice as
/// large as the operands that must then stay alive. So with a small batch, the
/// large weight gradients are computed last.
static void postpone(Operation *op, Operation *status) {
  auto command = dyn_cast<Command>(op);
  bool isMovable = command
                       ? command.mayBePostponed()
                       : isa<LaunchOp>(op) && resultBytes(op) >= kFewestBytes;
  Operation *place = isMovable ? latestPlaceFor(op, status) : nullptr;
  if (!place)
    return;
  int64_t keptBytes = 0;
  for (Value operand : llvm::map_range(op->getOperands(), storageOf))
    if (isComputed(operand) &&
        readsOf(operand).back()->getOwner()->isBeforeInBlock(place))
      keptBytes += bytesOf(operand);
  if (2 * keptBytes > resultBytes(op))
    return;

  op->moveBefore(place);
  for (Value result : op->getResults())
    for (Operation *user : result.getUsers())
      if (user->isBeforeInBlock(op))
        user->moveAfter(op);
}

namespace {
struct ShortenLivesPass : impl::ShortenLivesBase<ShortenLivesPass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      for (Block &body : function) {
        Operation *status = findOp<PublishOp>(body);
        for (Operation *op :
             llvm::to_vector(llvm::make_pointer_range(llvm::reverse(body))))
          postpone(op, status);
      }
    }
  }
};
} // namespace
} // namespace ampc
