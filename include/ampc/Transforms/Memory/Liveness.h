// Which tensors of a fused function take room in the arena, and until when.

#ifndef AMPC_TRANSFORMS_MEMORY_LIVENESS_H
#define AMPC_TRANSFORMS_MEMORY_LIVENESS_H

#include "ampc/Dialect/IR/Ops.h"

namespace ampc {

/// Whether a command computes the value.
bool isComputed(mlir::Value value);

/// The operands that read the values, themselves or through a view, with their
/// owners in the program's order.
llvm::SmallVector<mlir::OpOperand *> readsOf(mlir::ValueRange values);

/// Whether a value with these reads is stored to a state or returned. It then
/// lies in that memory, and not in the arena.
bool isHandedOver(llvm::ArrayRef<mlir::OpOperand *> reads);

/// Whether a result of the reader starts as this operand, as a scatter's does.
bool isBase(mlir::OpOperand &read);

/// Whether each point of a launch's kernel reads `input` only where it alone
/// writes `result`, and before it does.
bool readsInPlace(mlir::OpOperand &input, mlir::OpResult result,
                  const mlir::SymbolTable &symbols);

/// For each result, an input that nothing reads later and whose memory it can
/// be computed in, or null.
llvm::SmallVector<mlir::Value>
findOverwritten(LaunchOp launch, const mlir::SymbolTable &symbols);

/// The operands whose memory the op's results take over.
llvm::SmallVector<mlir::Value> findTakenOver(mlir::Operation *op,
                                             const mlir::SymbolTable &symbols);

/// The tensors in the arena when their bytes are most. Those within a loop that
/// runs then are among them.
llvm::SmallVector<mlir::Value> findLiveAtPeak(mlir::Block &body,
                                              const mlir::SymbolTable &symbols);

} // namespace ampc

#endif // AMPC_TRANSFORMS_MEMORY_LIVENESS_H
