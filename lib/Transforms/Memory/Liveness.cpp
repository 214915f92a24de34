#include "ampc/Transforms/Memory/Liveness.h"
#include "Fusion/StoredValues.h"
#include "ampc/Dialect/IR/Names.h"
#include "llvm/ADT/MapVector.h"

using namespace mlir;
using namespace ampc;

bool ampc::isComputed(Value value) {
  return !isa_and_present<LoadOp, StridedOp>(value.getDefiningOp()) &&
         !isa<BlockArgument>(value);
}

SmallVector<OpOperand *> ampc::readsOf(ValueRange values) {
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

bool ampc::isHandedOver(ArrayRef<OpOperand *> reads) {
  return llvm::any_of(reads, [](OpOperand *read) {
    return isa<StoreOp, func::ReturnOp, YieldOp>(read->getOwner());
  });
}

bool ampc::isBase(OpOperand &read) {
  Operation *op = read.getOwner();
  if (auto loop = dyn_cast<LoopOp>(op))
    return loop->hasAttr(names::kChunks) &&
           read.getOperandNumber() < loop.getInitial().size();
  if (auto finish = dyn_cast<FinishExchangeOp>(op))
    return read.getOperandNumber() < finish.getPending().size();
  auto launch = dyn_cast<LaunchOp>(op);
  return launch ? launch.getBase() == read.get()
                : isa<StartSumOp, FinishSumOp>(op);
}

bool ampc::readsInPlace(OpOperand &input, OpResult result,
                        const SymbolTable &symbols) {
  auto launch = cast<LaunchOp>(input.getOwner());
  auto kernel = symbols.lookup<KernelOp>(launch.getKernel());
  ValueRange buffers = kernel.getBuffers();
  Value output = buffers[launch.getInputs().size() + result.getResultNumber()];
  if (!kernel.getOps<RowReduceOp>().empty() || !output.hasOneUse())
    return false;
  auto put = dyn_cast<PutOp>(*output.user_begin());
  if (!put || !(put.getIndex().isFunctionOfDim(1) || kernel.getColumns() == 1))
    return false;
  return llvm::all_of(buffers[input.getOperandNumber()].getUsers(),
                      [&](Operation *user) {
                        auto get = dyn_cast<GetOp>(user);
                        return get && get.getIndex() == put.getIndex();
                      });
}

SmallVector<Value> ampc::findOverwritten(LaunchOp launch,
                                         const SymbolTable &symbols) {
  // A smaller tensor would only lengthen an allocation's life.
  constexpr int64_t kFewestBytes = 1 << 16;
  SmallVector<Value> found(launch.getNumResults());
  for (OpOperand &input : launch.getInputsMutable()) {
    Value old = input.get();
    if (!isComputed(old) || bytesOf(old) < kFewestBytes)
      continue;
    SmallVector<OpOperand *> reads = readsOf(old);
    if (reads.back() != &input || isHandedOver(reads) ||
        (reads.size() > 1 && reads.end()[-2]->getOwner() == launch))
      continue;
    for (auto [result, donor] : llvm::zip(launch->getResults(), found)) {
      if (!donor && sizeOf(result) == sizeOf(old) &&
          elementOf(result) == elementOf(old) &&
          !isHandedOver(readsOf(result)) &&
          readsInPlace(input, result, symbols)) {
        donor = old;
        break;
      }
    }
  }
  return found;
}

SmallVector<Value> ampc::findTakenOver(Operation *op,
                                       const SymbolTable &symbols) {
  SmallVector<Value> found;
  if (auto launch = dyn_cast<LaunchOp>(op))
    found = findOverwritten(launch, symbols);
  llvm::erase(found, Value());
  for (OpOperand &operand : op->getOpOperands())
    if (Value stored = storageOf(operand.get());
        isBase(operand) && isComputed(stored) &&
        readsOf(stored).back() == &operand)
      found.push_back(stored);
  return found;
}

SmallVector<Value> ampc::findLiveAtPeak(Block &body,
                                        const SymbolTable &symbols) {
  // Each tensor, with the last op during which it takes room of its own.
  llvm::MapVector<Value, Operation *> lives;
  for (Operation &op : body) {
    for (Value old : findTakenOver(&op, symbols))
      if (lives.contains(old))
        lives[old] = op.getPrevNode();
    for (Value result : llvm::make_filter_range(op.getResults(), isComputed))
      if (SmallVector<OpOperand *> reads = readsOf(result);
          !reads.empty() && !isHandedOver(reads))
        lives[result] = reads.back()->getOwner();
  }
  DenseMap<Operation *, int64_t> change;
  for (auto [value, last] : lives) {
    change[value.getDefiningOp()] += bytesOf(value);
    change[last->getNextNode()] -= bytesOf(value);
  }

  SmallVector<Value> found;
  Operation *peakOp = &body.front();
  int64_t live = 0, peak = 0;
  for (Operation &op : body) {
    live += change.lookup(&op);
    SmallVector<Value> inner;
    if (auto loop = dyn_cast<LoopOp>(op))
      inner = findLiveAtPeak(*loop.getBody(), symbols);
    if (int64_t bytes = live + llvm::sum_of(llvm::map_range(inner, bytesOf));
        bytes > peak) {
      peak = bytes;
      peakOp = &op;
      found = inner;
    }
  }
  for (auto [value, last] : lives)
    if (!peakOp->isBeforeInBlock(value.getDefiningOp()) &&
        !last->isBeforeInBlock(peakOp))
      found.push_back(value);
  return found;
}
