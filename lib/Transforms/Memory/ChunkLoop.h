// Copies row-wise ops into a loop over chunks of their rows.

#ifndef AMPC_LIB_TRANSFORMS_MEMORY_CHUNKLOOP_H
#define AMPC_LIB_TRANSFORMS_MEMORY_CHUNKLOOP_H

#include "RowWise.h"

namespace ampc {

/// The rows are padded with zeros to `count` chunks of `length`.
struct Chunks {
  Rows rows;
  int64_t count, length;
  /// Whether 16-bit products get sizes that are multiples of 16 bytes.
  bool alignsProducts;

  int64_t padding() const { return count * length - rows.count; }
};

/// Inserts a loop before `end`, and has the users of `exits` read its results.
/// Its body repeats the ops that the exits need, as far as they are
/// `isWithin`. The users may now come too early.
LoopOp computeInChunks(const Chunks &chunks,
                       llvm::ArrayRef<mlir::Operation *> exits,
                       mlir::Operation *end,
                       llvm::function_ref<bool(mlir::Operation *)> isWithin);

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_MEMORY_CHUNKLOOP_H
