// Which matrix ops give large terms of a sum that is small by its form: a
// variance, a covariance or a squared distance that has been multiplied out.

#ifndef AMPC_ANALYSIS_CANCELLATION_H
#define AMPC_ANALYSIS_CANCELLATION_H

#include "ampc/Dialect/IR/Ops.h"

namespace ampc {

struct Cancellation {
  enum class Kind { Covariance, Distance };
  Kind kind;
  /// The addition or subtraction in which the terms meet.
  mlir::Operation *sum;
};

/// Has an entry for each such matrix op.
llvm::DenseMap<mlir::Operation *, Cancellation>
findCancellations(mlir::func::FuncOp function);

} // namespace ampc

#endif // AMPC_ANALYSIS_CANCELLATION_H
