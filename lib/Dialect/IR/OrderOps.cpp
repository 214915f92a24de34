// Verifiers of sorts, searches and scans.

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

static LogicalResult verifySort(Operation *op, int64_t dim,
                                std::optional<int64_t> count = std::nullopt) {
  Value source = op->getOperand(0), result = op->getResult(0);
  if (failed(expectAlike(op, "a result", result, source, dim)))
    return failure();
  int64_t length = shapeOf(source)[dim];
  int64_t kept = count.value_or(shapeOf(result)[dim]);
  if (kept < 1 || kept > length)
    return op->emitOpError("cannot keep ")
           << kept << " of " << length << " elements";
  return verifyLength(op, dim);
}

LogicalResult SortOp::verify() { return verifySort(*this, getDim()); }

LogicalResult ArgSortOp::verify() { return verifySort(*this, getDim()); }

LogicalResult SortPlacesOp::verify() {
  return verifySort(*this, getDim(), getKept());
}

LogicalResult SortRowsOp::verify() {
  if (typeOf(getKeys()).getRank() != 2)
    return emitOpError("expected a matrix, found ") << getKeys().getType();
  return verifySort(*this, 1);
}

LogicalResult SearchSortedOp::verify() {
  int64_t last = std::max<int64_t>(typeOf(getBounds()).getRank() - 1, 0);
  if (failed(expectAlike(*this, "values", getValues(), getBounds(), last)))
    return failure();
  return verifyLength(*this, last);
}

LogicalResult ScanOp::verify() {
  if (getKind() == ScanKind::LogSumExp && !elementOf(getSource()).isF32())
    return emitOpError("expected f32 for logsumexp, found ")
           << elementOf(getSource());
  if (failed(verifyDim(*this, getDim(), getSource())))
    return failure();
  return verifyLength(*this, getDim());
}
