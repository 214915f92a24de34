#include "Buckets.h"

#include "ampc/Analysis/IndexSpace.h"

using namespace mlir;
using namespace ampc;

/// Whether fusion would compute the op within its user's kernel, wherever the
/// op stands.
static bool isMovable(Operation *op) {
  return op->hasTrait<OpTrait::Elementwise>() || isView(op) ||
         isa<arith::ConstantOp, LoadOp>(op);
}

/// Moves `start` up to just after the last op that it needs and that cannot
/// move with it. It stays after the previous bucket's start.
static void hoist(StartSumOp start, StartSumOp previous) {
  DenseSet<Operation *> needed{start};
  SmallVector<Operation *> moved;
  Operation *op = start;
  for (; op && op != previous; op = op->getPrevNode()) {
    if (!needed.contains(op))
      continue;
    if (op != start && !isMovable(op))
      break;
    moved.push_back(op);
    for (Value operand : op->getOperands())
      needed.insert(operand.getDefiningOp());
  }
  Block *block = start->getBlock();
  for (Operation *each : moved)
    each->moveBefore(block, op ? std::next(op->getIterator()) : block->begin());
}

SmallVector<Tensor> ampc::sumInBuckets(TensorBuilder &b,
                                       ArrayRef<Tensor> tensors,
                                       int64_t bucketBytes) {
  SmallVector<StartSumOp> starts;
  while (!tensors.empty()) {
    SmallVector<Value> pieces;
    for (int64_t bytes = 0; bytes < bucketBytes && !tensors.empty();) {
      pieces.push_back(tensors.consume_front());
      bytes += bytesOf(pieces.back());
    }
    auto start = StartSumOp::create(b, pieces);
    hoist(start, starts.empty() ? StartSumOp() : starts.back());
    starts.push_back(start);
  }
  SmallVector<Tensor> sums;
  for (StartSumOp start : starts)
    for (Value sum : FinishSumOp::create(b, start.getSums()).getSums())
      sums.push_back(b(sum));
  return sums;
}
