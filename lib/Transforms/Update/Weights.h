// How a step reads and writes its parameters: f32 masters, their 16-bit copies,
// and at O3 weights that are 16-bit themselves.

#ifndef AMPC_LIB_TRANSFORMS_UPDATE_WEIGHTS_H
#define AMPC_LIB_TRANSFORMS_UPDATE_WEIGHTS_H

#include "ModuleUtils.h"
#include "ampc/Dialect/Builders/TensorBuilder.h"
#include "ampc/Transforms/Passes.h"
#include "llvm/ADT/MapVector.h"

namespace ampc {

class Weights {
public:
  Weights(mlir::ModuleOp module, StateTable &states,
          const ExpandOptimizerOptions &options)
      : module(module), states(states), level(options.level),
        narrowType(getFloatType(module.getContext(), options.dtype)),
        keepsCopies(options.weightCopies) {}

  /// Has the forward and backward passes read the weights as the level asks.
  void redirectReads(mlir::Block &body);

  /// The weight that an update starts from, which at O3 has 16 bits, and
  /// else 32.
  Tensor load(TensorBuilder &b, StateOp parameter);
  /// Where `applied` holds, gives the parameter and its copy the f32 `next`.
  void store(StateOp parameter, Tensor next, Tensor applied);

  /// Adds the function that rebuilds the 16-bit copies, if there are any.
  void buildRefresh();

private:
  void readNarrowCopies(mlir::Block &body);
  void readRoundedWeights(mlir::Block &body);
  StateOp masterOf(StateOp parameter) const;
  StateOp addedMasterOf(StateOp parameter);
  mlir::Type precisionOf(mlir::Value master) const;

  mlir::ModuleOp module;
  StateTable &states;
  OptLevel level;
  mlir::FloatType narrowType;
  bool keepsCopies;
  llvm::MapVector<StateOp, StateOp> narrowCopies;
  llvm::DenseMap<mlir::Operation *, StateOp> addedMasters;
};

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_UPDATE_WEIGHTS_H
