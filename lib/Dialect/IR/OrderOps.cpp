// Verifiers of sorts and scans.

#include "Rules/Picking.h"

using namespace mlir;
using namespace ampc;

/// Positions are i32, and a merge adds several of them.
static LogicalResult verifyLength(Operation *op, int64_t dim) {
  constexpr int64_t kLongest = 1 << 28;
  int64_t length = shapeOf(op->getOperand(0))[dim];
  if (length <= kLongest)
    return success();
  return op->emitOpError("expected at most ")
         << kLongest << " positions along dimension " << dim << ", found "
         << length;
}

template <typename Op>
static LogicalResult verifySort(Op op) {
  int64_t dim = op.getDim();
  if (failed(expectAlike(op, "a result", op.getResult(), op.getSource(), dim)))
    return failure();
  int64_t length = shapeOf(op.getSource())[dim], kept = shapeOf(op)[dim];
  if (kept < 1 || kept > length)
    return op.emitOpError("cannot keep ")
           << kept << " of " << length << " elements";
  return verifyLength(op, dim);
}

LogicalResult SortOp::verify() { return verifySort(*this); }

LogicalResult ArgSortOp::verify() { return verifySort(*this); }

LogicalResult ScanOp::verify() {
  if (getKind() == ScanKind::LogSumExp && !elementOf(getSource()).isF32())
    return emitOpError("expected f32 for logsumexp, found ")
           << elementOf(getSource());
  if (failed(verifyDim(*this, getDim(), getSource())))
    return failure();
  return verifyLength(*this, getDim());
}
