// The arithmetic of the optimizers' updates.

#ifndef AMPC_LIB_TRANSFORMS_UPDATE_UPDATERULES_H
#define AMPC_LIB_TRANSFORMS_UPDATE_UPDATERULES_H

#include "Weights.h"
#include "mlir/IR/IRMapping.h"

namespace ampc {

/// Returns the parameter's next value in f32. Declares the optimizer's state,
/// and stores its next value where `applied` is true.
Tensor applyUpdateRule(StateTable &states, StateOp parameter, Tensor weight,
                       Tensor gradient, Tensor applied);

/// Declares all of an optimizer's hyperparameters.
void declareHyperparameters(StateTable &states, OptimizerOp optimizer);

/// Gives the moments of the custom rules that are split the shapes of this
/// rank's parts. It fails unless those rules are elementwise.
mlir::LogicalResult splitMoments(mlir::ModuleOp module, const Shards &shards);

/// Copies a custom optimizer's rule into the step. That takes two calls, as the
/// step's status waits for the rule's assertions, and its stores for the
/// status.
class CustomRule {
public:
  /// `gradients` is keyed by the parameter's state.
  CustomRule(TensorBuilder &b, StateTable &states, Weights &weights,
             const Shards &shards, OptimizerOp optimizer,
             const llvm::DenseMap<mlir::Operation *, Tensor> &gradients);

  /// Copies the assertions, and the ops that they depend on.
  void copyAssertions();
  /// Copies the other ops, with each store under the condition `applied`.
  void copyUpdate(Tensor applied);

private:
  void copy(mlir::Operation &op);
  Tensor load(StateOp state);

  TensorBuilder &b;
  StateTable &states;
  Weights &weights;
  const Shards &shards;
  bool isSplit;
  mlir::func::FuncOp rule;
  mlir::IRMapping copies;
  /// The ops that `copyAssertions` copies.
  llvm::DenseSet<mlir::Operation *> early;
};

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_UPDATE_UPDATERULES_H
