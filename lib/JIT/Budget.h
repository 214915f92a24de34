// Holds a module to a budget of bytes.

#ifndef AMPC_LIB_JIT_BUDGET_H
#define AMPC_LIB_JIT_BUDGET_H

#include "mlir/Pass/PassManager.h"

namespace ampc {

/// A pass that sets `names::kLiveLimit` so that the passes after it meet the
/// budget, or else gives an error with the least budget that they can meet.
/// `addRest` adds those passes, up to the memory plan.
std::unique_ptr<mlir::Pass>
createFitBudget(int64_t budget,
                std::function<void(mlir::OpPassManager &)> addRest);

} // namespace ampc

#endif // AMPC_LIB_JIT_BUDGET_H
