// The arithmetic of one parameter's update.

#ifndef AMPC_LIB_TRANSFORMS_UPDATE_UPDATERULES_H
#define AMPC_LIB_TRANSFORMS_UPDATE_UPDATERULES_H

#include "ModuleUtils.h"
#include "ampc/Dialect/Builders/TensorBuilder.h"

namespace ampc {

/// Returns the parameter's next value in f32. Declares the optimizer's state,
/// and stores its next value where `applied` is true.
Tensor applyUpdateRule(StateTable &states, StateOp parameter, Tensor weight,
                       Tensor gradient, Tensor applied);

/// Declares all of an optimizer's hyperparameters.
void declareHyperparameters(StateTable &states, OptimizerOp optimizer);

/// Rounds up or down at random, so that updates smaller than the type's
/// spacing survive on average. A number that the type holds stays as it is.
Tensor roundStochastically(Tensor wide, mlir::FloatType type, int64_t stream);

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_UPDATE_UPDATERULES_H
