// The first step of fusion: which values exist in memory. All the others are
// recomputed inside each kernel that needs them.

#ifndef AMPC_LIB_TRANSFORMS_FUSION_STOREDVALUES_H
#define AMPC_LIB_TRANSFORMS_FUSION_STOREDVALUES_H

#include "ampc/Dialect/IR/Ops.h"

namespace ampc {

inline bool isF64(mlir::Value value) { return elementOf(value).isF64(); }
/// Whether the op that makes the value has an f64 operand.
inline bool readsF64(mlir::Value value) {
  return llvm::any_of(value.getDefiningOp()->getOperands(), isF64);
}

/// The stored tensor whose memory an operand of a call lies in.
inline mlir::Value storageOf(mlir::Value operand) {
  auto view = operand.getDefiningOp<StridedOp>();
  return view ? view.getSource() : operand;
}

/// The op before which to insert something that `reader` needs. The reader's
/// strided views must stay directly before it.
inline mlir::Operation *beforeViewsOf(mlir::Operation *reader) {
  while (llvm::isa_and_present<StridedOp>(reader->getPrevNode()))
    reader = reader->getPrevNode();
  return reader;
}

/// Whether the launch is a flat map from one f32 parameter to a 16-bit tensor
/// that is no state.
bool isWeightCast(LaunchOp launch, const mlir::SymbolTable &symbols);

class StoredValues {
public:
  /// Also rewrites the operands of calls, stores and the terminator, each into
  /// a stored value or an `amp.strided` of one. A target that `packsOperands`
  /// copies a matmul's right operand anyway, and can narrow it meanwhile.
  explicit StoredValues(mlir::Block &body, bool isUnfused = false,
                        bool packsOperands = false);

  /// Whether fusion is off: every op but a view is then stored, and has a
  /// kernel to itself.
  const bool isUnfused;

  /// Whether a kernel computes the value and may write it.
  bool isRoot(mlir::Value value) const { return roots.contains(value); }
  bool contains(mlir::Value value) const;

private:
  void pinOperands(mlir::Operation *op);
  void pinCopy(mlir::OpOperand &operand);
  void pinView(mlir::OpOperand &operand, OperandLayout layout = {});
  bool isWorthStoring(mlir::Value value) const;
  mlir::Operation *distantLastUser(mlir::Value value) const;

  bool narrowsInProducts;
  int64_t liveLimit = INT64_MAX;
  llvm::DenseSet<mlir::Value> roots;
  llvm::DenseMap<mlir::Operation *, unsigned> callsBefore;
};

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_FUSION_STOREDVALUES_H
