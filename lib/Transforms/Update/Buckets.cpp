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
/// move with it. It stays after `previous`.
static void hoist(Operation *start, Operation *previous) {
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

/// Takes the first tensors, until they have `bucketBytes`.
static SmallVector<Value> takeBucket(ArrayRef<Tensor> &tensors,
                                     int64_t bucketBytes) {
  SmallVector<Value> pieces;
  for (int64_t bytes = 0; bytes < bucketBytes && !tensors.empty();) {
    pieces.push_back(tensors.consume_front());
    bytes += bytesOf(pieces.back());
  }
  return pieces;
}

SmallVector<Tensor> ampc::sumInBuckets(TensorBuilder &b,
                                       ArrayRef<Tensor> tensors,
                                       int64_t bucketBytes) {
  SmallVector<StartSumOp> starts;
  while (!tensors.empty()) {
    auto start = StartSumOp::create(b, takeBucket(tensors, bucketBytes));
    hoist(start, starts.empty() ? StartSumOp() : starts.back());
    starts.push_back(start);
  }
  SmallVector<Tensor> sums;
  for (StartSumOp start : starts)
    for (Value sum : FinishSumOp::create(b, start.getSums()).getSums())
      sums.push_back(b(sum));
  return sums;
}

SmallVector<Tensor> ampc::exchangeInBuckets(TensorBuilder &b, Exchange kind,
                                            ArrayRef<Tensor> sources,
                                            int64_t ranks, int64_t bucketBytes,
                                            Operation *earliest) {
  bool gathers = kind == Exchange::All_Gather;
  SmallVector<Tensor> received;
  FinishExchangeOp finish;
  while (!sources.empty()) {
    SmallVector<Value> bucket =
        takeBucket(sources, gathers ? 1 + bucketBytes / ranks : bucketBytes);
    auto types = llvm::map_to_vector(bucket, [&](Value source) -> Type {
      int64_t length = shapeOf(source).back();
      return typeOf(source).clone(gathers ? Shape{ranks, length}
                                          : Shape{length});
    });
    auto start = StartExchangeOp::create(b, types, kind, bucket);
    hoist(start, finish ? finish.getStart() : earliest);
    if (finish)
      finish->moveBefore(start);
    finish = FinishExchangeOp::create(b, types, start.getPending(), bucket);
    for (Value each : finish.getReceived())
      received.push_back(b(each));
  }
  return received;
}
