// How a step reads and writes its parameters: f32 masters, their 16-bit copies,
// and at O3 weights that are 16-bit themselves.

#ifndef AMPC_LIB_TRANSFORMS_UPDATE_WEIGHTS_H
#define AMPC_LIB_TRANSFORMS_UPDATE_WEIGHTS_H

#include "ModuleUtils.h"
#include "Shards.h"
#include "ampc/Transforms/Passes.h"
#include "llvm/ADT/MapVector.h"

namespace ampc {

class Weights {
public:
  Weights(mlir::ModuleOp module, StateTable &states, const Shards &shards,
          const ExpandOptimizerOptions &options)
      : module(module), states(states), shards(shards), level(options.level),
        narrowType(getFloatType(module.getContext(), options.dtype)),
        keepsCopies(options.weightCopies) {}

  /// Has the forward and backward passes read the weights as the level asks.
  void redirectReads(mlir::Block &body);

  /// The weight that an update starts from, which at O3 has 16 bits, and
  /// else 32. Of a split weight it is this rank's part, as is `next` below.
  Tensor load(TensorBuilder &b, StateOp parameter);
  /// Where `applied` holds, gives the parameter and its copy the f32 `next`.
  /// A split one has it only after `gather`.
  void store(StateOp parameter, Tensor next, Tensor applied);
  /// Gathers the split weights, after the op `earliest`. Returns a one that
  /// exists only once all have arrived.
  Tensor gather(Tensor applied, mlir::Operation *earliest);

  /// Adds the function that rebuilds the 16-bit copies, if there are any.
  void buildRefresh();

private:
  void readNarrowCopies(mlir::Block &body);
  void readRoundedWeights(mlir::Block &body);
  void storeRounded(StateOp parameter, Tensor next, Tensor applied);
  StateOp masterOf(StateOp parameter) const;
  StateOp addedMasterOf(StateOp parameter);
  mlir::Type precisionOf(mlir::Value master) const;

  mlir::ModuleOp module;
  StateTable &states;
  const Shards &shards;
  OptLevel level;
  mlir::FloatType narrowType;
  bool keepsCopies;
  llvm::MapVector<StateOp, StateOp> narrowCopies;
  llvm::DenseMap<mlir::Operation *, StateOp> addedMasters;
  /// This rank's part of each split weight's next value, rounded.
  llvm::MapVector<StateOp, Tensor> ungathered;
};

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_UPDATE_WEIGHTS_H
