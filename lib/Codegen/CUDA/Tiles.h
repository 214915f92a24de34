// Transposed reads. A block fetches a square tile with its threads along the
// rows, where memory is contiguous, and reads it back along the columns.

#ifndef AMPC_CODEGEN_CUDA_TILES_H
#define AMPC_CODEGEN_CUDA_TILES_H

#include "CUDA/Collectives.h"
#include "Common/Emitter.h"

namespace ampc::codegen {

inline int64_t elementBytes(mlir::Value valueOrBuffer) {
  return mlir::getElementTypeOrSelf(valueOrBuffer).getIntOrFloatBitWidth() / 8;
}

/// The reads whose stride is one along the rows and large along the columns.
/// Empty if the kernel's rows cannot be cut into tiles.
llvm::SmallVector<GetOp> findTransposedReads(const KernelAnalysis &analysis);
int64_t tileBytes(GetOp read, int64_t side);
/// The most rows that one aligned access can fetch.
int64_t rowsPerFetch(GetOp read, int64_t side, int64_t rowMultiple);

class Tiles {
public:
  Tiles(const ThreadLayout &layout, Collectives &threads);

  /// Fills the tiles that start at (`row`, `column`), up to `rowEnd` and
  /// `columnEnd`. The caller emits the barriers.
  void fetch(Emitter launch, Term row, Term rowEnd, Term column,
             Term columnEnd);
  /// Binds the transposed reads of `vector` to its elements in the tiles.
  void supply(Emitter &vector) const;

private:
  const ThreadLayout &layout;
  Collectives &threads;
  llvm::SmallVector<Buffer> buffers;
  Term firstRow, firstColumn;
};

} // namespace ampc::codegen

#endif // AMPC_CODEGEN_CUDA_TILES_H
