// The arithmetic of the optimizers' updates.

#ifndef AMPC_LIB_TRANSFORMS_UPDATE_UPDATERULES_H
#define AMPC_LIB_TRANSFORMS_UPDATE_UPDATERULES_H

#include "Weights.h"

namespace ampc {

/// Returns the parameter's next value in f32. Declares the optimizer's state,
/// and stores its next value where `applied` is true.
Tensor applyUpdateRule(StateTable &states, StateOp parameter, Tensor weight,
                       Tensor gradient, Tensor applied);

/// Declares all of an optimizer's hyperparameters.
void declareHyperparameters(StateTable &states, OptimizerOp optimizer);

/// Copies a custom optimizer's rule, with each of its stores under the
/// condition `applied`. `gradients` is keyed by the parameter's state.
void applyCustomRule(StateTable &states, Weights &weights,
                     mlir::func::FuncOp rule,
                     const llvm::DenseMap<mlir::Operation *, Tensor> &gradients,
                     Tensor applied);

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_UPDATE_UPDATERULES_H
