// Reorders and repeats commands, so that less is in the arena at once.

#include "Fusion/StoredValues.h"
#include "ModuleUtils.h"
#include "ampc/Transforms/Passes.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_SHORTENLIVES
#include "ampc/Transforms/Passes.h.inc"

/// A launch with smaller results is not moved, as it may join a launch batch
/// where it is.
static constexpr int64_t kFewestBytes = 1 << 20;

static bool isInArena(Value value) {
  return !isa_and_present<LoadOp, StridedOp>(value.getDefiningOp()) &&
         !isa<BlockArgument>(value);
}

static int64_t resultBytes(Operation *op) {
  int64_t bytes = 0;
  for (Value result : llvm::make_filter_range(op->getResults(), isInArena))
    bytes += bytesOf(result);
  return bytes;
}

/// The operands that read the values, themselves or through a view, with their
/// owners in the program's order.
static SmallVector<OpOperand *> readsOf(ValueRange values) {
  SmallVector<OpOperand *> reads;
  for (Value value : values) {
    for (OpOperand &use : value.getUses()) {
      if (auto view = dyn_cast<StridedOp>(use.getOwner()))
        llvm::append_range(reads, llvm::make_pointer_range(view->getUses()));
      else
        reads.push_back(&use);
    }
  }
  llvm::sort(reads, [](OpOperand *lhs, OpOperand *rhs) {
    return lhs->getOwner()->isBeforeInBlock(rhs->getOwner());
  });
  return reads;
}

/// Whether a value with these reads is stored to a state or returned. It then
/// lies in that memory, and not in the arena.
static bool isHandedOver(ArrayRef<OpOperand *> reads) {
  return llvm::any_of(reads, [](OpOperand *read) {
    return isa<StoreOp, func::ReturnOp>(read->getOwner());
  });
}

static int64_t peakBytes(Block &body) {
  DenseMap<Operation *, int64_t> freedAfter;
  int64_t live = 0, peak = 0;
  for (Operation &op : body) {
    for (Value result : llvm::make_filter_range(op.getResults(), isInArena)) {
      SmallVector<OpOperand *> reads = readsOf(result);
      if (reads.empty() || isHandedOver(reads))
        continue;
      live += bytesOf(result);
      freedAfter[reads.back()->getOwner()] += bytesOf(result);
    }
    peak = std::max(peak, live);
    live -= freedAfter.lookup(&op);
  }
  return peak;
}

static bool hasCallBetween(Operation *first, Operation *last) {
  return first != last &&
         std::any_of(std::next(first->getIterator()), last->getIterator(),
                     [](Operation &op) { return isa<Command>(op); });
}

/// A copy of a weight in a library's layout would live from the forward pass to
/// the backward pass. If such copies fill an eighth of the arena or more, the
/// backward pass makes its own instead.
static void repeatWeightCopies(Block &body,
                               function_ref<bool(Operation *)> staysPut) {
  constexpr int64_t kLeastShare = 8;
  auto isMadeOfStates = [&](LaunchOp launch) {
    return !staysPut(launch) && launch.getNumResults() == 1 &&
           launch.getNumOperands() > 0 && resultBytes(launch) >= kFewestBytes &&
           llvm::all_of(
               launch.getOperands(),
               [](Value operand) { return operand.getDefiningOp<LoadOp>(); }) &&
           !isHandedOver(readsOf(launch.getResults()));
  };
  auto copies = llvm::filter_to_vector(body.getOps<LaunchOp>(), isMadeOfStates);
  int64_t bytes = 0;
  for (LaunchOp copy : copies)
    bytes += resultBytes(copy);
  if (bytes == 0 || bytes * kLeastShare < peakBytes(body))
    return;

  for (LaunchOp copy : copies) {
    SmallVector<OpOperand *> reads = readsOf(copy.getResults());
    if (reads.size() != 2 ||
        !hasCallBetween(reads[0]->getOwner(), reads[1]->getOwner()))
      continue;
    OpBuilder builder(beforeViewsOf(reads[1]->getOwner()));
    Value again = builder.clone(*copy)->getResult(0);
    if (auto view = reads[1]->get().getDefiningOp<StridedOp>())
      again = StridedOp::create(builder, view.getLoc(), view.getType(), again,
                                view.getOffset(), view.getStrides());
    Operation *earlier = reads[1]->get().getDefiningOp();
    reads[1]->set(again);
    if (earlier->use_empty())
      earlier->erase();
  }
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
    if (isInArena(operand) &&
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
  using Base::Base;

  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    // On CUDA, --amp-batch-launches makes one launch of these casts.
    auto staysPut = [&](Operation *op) {
      auto launch = dyn_cast<LaunchOp>(op);
      return target.isGPU() && launch && isWeightCast(launch, symbols);
    };
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      for (Block &body : function) {
        repeatWeightCopies(body, staysPut);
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
