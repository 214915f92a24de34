// Helpers that the rules and verifiers of pooling, sorts and scans share.

#ifndef AMPC_LIB_DIALECT_RULES_PICKING_H
#define AMPC_LIB_DIALECT_RULES_PICKING_H

#include "ampc/Dialect/Builders/TensorBuilder.h"

namespace ampc {

mlir::LogicalResult verifyDim(mlir::Operation *op, int64_t dim,
                              mlir::Value tensor);

/// Checks that `value` is shaped as `like`, but for its length along `dim`.
mlir::LogicalResult expectAlike(mlir::Operation *op, llvm::StringRef what,
                                mlir::Value value, mlir::Value like,
                                int64_t dim);

/// A kernel clamps a gather's positions, so a position may be out of range if
/// its element goes unused.
inline Tensor gather(Tensor source, Tensor positions, int64_t dim) {
  return source.getBuilder().make<GatherOp>(
      typeOf(source).clone(shapeOf(positions)), source, positions, dim);
}

/// The i32 positions along `dim`, of a tensor like this one but for its length.
inline Tensor positionsAlong(Tensor like, int64_t dim, int64_t length) {
  Shape shape(shapeOf(like));
  shape[dim] = length;
  TensorBuilder &b = like.getBuilder();
  return b.iota(shape, dim, b.getI32Type());
}

inline Tensor isNaN(Tensor x) {
  return x.getBuilder().make<mlir::arith::CmpFOp>(
      mlir::arith::CmpFPredicate::UNO, mlir::Value(x), mlir::Value(x));
}

} // namespace ampc

#endif // AMPC_LIB_DIALECT_RULES_PICKING_H
