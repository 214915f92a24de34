// The collectives of an update whose ranks split the optimizer's state.

#ifndef AMPC_LIB_TRANSFORMS_UPDATE_SHARDEDUPDATE_H
#define AMPC_LIB_TRANSFORMS_UPDATE_SHARDEDUPDATE_H

#include "StepStatus.h"
#include "Weights.h"

namespace ampc {

/// Each list of tensors has one for each of the update's parameters. The part
/// of a parameter that is not split is the whole.
class ShardedUpdate {
public:
  ShardedUpdate(TensorBuilder &b, UpdateOp update, const StateTable &states,
                const Shards &shards);

  /// This rank's parts of the gradients' mean over the ranks.
  llvm::SmallVector<Tensor> partsOfMean();
  /// Of the whole gradients. The same sum makes the ranks' statuses agree.
  Tensor sumOfSquares(llvm::ArrayRef<Tensor> parts, StepStatus &status);
  llvm::SmallVector<Tensor> gathered(llvm::ArrayRef<Tensor> parts);

  /// Gathers the weights, and computes anew what the ops after `judged` store
  /// for split tensors. Nothing is then written before the last bucket has
  /// arrived, and no moment's next value takes memory meanwhile.
  void gatherAndThenStore(Weights &weights, llvm::ArrayRef<Tensor> parts,
                          mlir::Operation *judged, Tensor applied);

private:
  llvm::SmallVector<Tensor> where(bool isSplit,
                                  llvm::ArrayRef<Tensor> tensors) const;
  void putWhere(bool isSplit, llvm::MutableArrayRef<Tensor> tensors,
                llvm::ArrayRef<Tensor> replacements) const;

  TensorBuilder &b;
  UpdateOp update;
  const StateTable &states;
  const Shards &shards;
  llvm::SmallVector<Tensor> gradients;
  llvm::SmallVector<bool> areSplit;
};

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_UPDATE_SHARDEDUPDATE_H
