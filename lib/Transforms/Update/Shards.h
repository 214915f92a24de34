// How ranks split a tensor among them.
//
// A tensor is split along its first dimension of which every rank gets a part,
// as `torch.chunk` cuts it. So four ranks take 3, 3, 3 and 2 rows of an 11x8
// tensor, and 2 columns each of a 5x8 one. One with no such dimension stays
// whole. python/ampc/_distributed/shards.py has the same rule.

#ifndef AMPC_LIB_TRANSFORMS_UPDATE_SHARDS_H
#define AMPC_LIB_TRANSFORMS_UPDATE_SHARDS_H

#include "ampc/Dialect/Builders/TensorBuilder.h"
#include "ampc/Transforms/Passes.h"
#include "llvm/ADT/StringSet.h"

namespace ampc {

class Shards {
public:
  explicit Shards(const ExpandOptimizerOptions &options)
      : ranks(options.shard ? options.ranks : 1), rank(options.rank),
        bucketBytes(options.bucketBytes),
        unsharded(llvm::from_range, options.unsharded) {}

  int64_t count() const { return ranks; }
  int64_t bucketSize() const { return bucketBytes; }
  bool isSharded() const { return ranks > 1; }
  /// Whether ranks split that optimizer's state and its parameters' gradients.
  bool splitsStateOf(llvm::StringRef optimizer) const {
    return isSharded() && !unsharded.contains(optimizer);
  }
  bool splits(StateOp parameter) const {
    return parameter.getOptimizer() &&
           splitsStateOf(*parameter.getOptimizer()) &&
           cutOf(parameter.getType());
  }

  /// A tensor with no dimension to split is its own part.
  mlir::RankedTensorType partOf(mlir::Type whole) const;
  Tensor partOf(Tensor whole) const;

  /// This rank's part of each tensor's sum over the ranks.
  llvm::SmallVector<Tensor> reduceScatter(TensorBuilder &b,
                                          llvm::ArrayRef<Tensor> wholes) const;
  /// The tensors whose shapes are those of `wholes`, from each rank's parts. No
  /// bucket starts before `earliest`.
  llvm::SmallVector<Tensor> allGather(TensorBuilder &b,
                                      llvm::ArrayRef<Tensor> parts,
                                      mlir::TypeRange wholes,
                                      mlir::Operation *earliest) const;

private:
  struct Cut {
    int64_t dim;
    /// The product of the sizes before `dim`.
    int64_t outer;
    /// Along `dim`: the size of the whole, of every part but the last, and of
    /// this rank's.
    int64_t size, chunk, own;
  };
  std::optional<Cut> cutOf(mlir::Type whole) const;
  Cut requireCut(mlir::Type whole) const;

  int64_t ranks, rank, bucketBytes;
  llvm::StringSet<> unsharded;
};

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_UPDATE_SHARDS_H
