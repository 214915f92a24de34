// Tells a comparison that joins the pieces of a continuous function, as a
// ReLU's does, from one that makes a value jump.

#ifndef AMPC_ANALYSIS_PIECEWISE_H
#define AMPC_ANALYSIS_PIECEWISE_H

#include "ampc/Analysis/Ranges.h"

namespace ampc {

/// Whether a small error in the operands may change much of what follows.
bool causesJump(mlir::arith::CmpFOp comparison, const Ranges &ranges);

} // namespace ampc

#endif // AMPC_ANALYSIS_PIECEWISE_H
