// Which ops can work on a chunk of rows at a time.
//
// A tensor has rows if some of its leading dimensions multiply to their count.
// So with 6 rows, both 6x8 and 2x3x8 have rows of 8, and 2x3 has rows of one
// number.

#ifndef AMPC_LIB_TRANSFORMS_MEMORY_ROWWISE_H
#define AMPC_LIB_TRANSFORMS_MEMORY_ROWWISE_H

#include "ampc/Dialect/Builders/TensorBuilder.h"

namespace ampc {

struct Rows {
  /// How an op takes part in a loop over chunks.
  enum class Kind {
    /// It needs its operands whole.
    Whole,
    /// Each row of its result comes from the same row of its operands.
    Map,
    /// It reduces each row to a number, and then some of those numbers.
    Total,
    /// It sums over all rows: the columns of a tensor, or in a product.
    Sum,
    /// A transpose that only such products read.
    Transpose
  };

  /// The fewest leading dimensions that make the rows. Zero if none do.
  size_t leadingDims(mlir::Value value) const;
  llvm::ArrayRef<int64_t> shapeOfRow(mlir::Value value) const {
    return shapeOf(value).drop_front(leadingDims(value));
  }
  /// Whether its rows are nearly as long as those of the logits.
  bool isLong(mlir::Value value) const;
  Kind kindOf(mlir::Operation *op) const;
  /// Whether a loop would read the operand a chunk at a time.
  bool readsInChunks(mlir::OpOperand &operand) const;

  int64_t count, classes;

private:
  bool isMap(mlir::Operation *op) const;
  Kind kindOfReduction(ReduceOp op) const;
  bool sumsOverRows(mlir::Operation *op) const;
};

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_MEMORY_ROWWISE_H
