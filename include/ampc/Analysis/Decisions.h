// Which matrix ops decide something discrete on the way to the loss: an argmin,
// a top-k, a comparison, a rounding or a cast to an integer.

#ifndef AMPC_ANALYSIS_DECISIONS_H
#define AMPC_ANALYSIS_DECISIONS_H

#include "ampc/Analysis/Ranges.h"

namespace ampc {

/// Maps each such matrix op to the op that makes the decision. Only the nearest
/// matrix ops count: a router does, and the layers before it do not.
///
/// Any function but `@train` may have its loss outside. Its activations are
/// then taken to reach that loss, and its indices and masks too, unless they
/// look like a classifier's predictions.
llvm::DenseMap<mlir::Operation *, mlir::Operation *>
findDecisions(mlir::func::FuncOp function, const Ranges &ranges);

} // namespace ampc

#endif // AMPC_ANALYSIS_DECISIONS_H
