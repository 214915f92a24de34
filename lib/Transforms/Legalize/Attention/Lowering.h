// The ways to compute an attention in both directions.

#ifndef AMPC_LIB_TRANSFORMS_LEGALIZE_ATTENTION_LOWERING_H
#define AMPC_LIB_TRANSFORMS_LEGALIZE_ATTENTION_LOWERING_H

#include "ampc/Analysis/MaskStructure.h"

namespace ampc {

/// Sixteen bytes of 16-bit elements.
inline constexpr int64_t kAlignedElements = 8;
/// cuDNN's backward pass needs two bytes for each score of a call, and a call
/// takes at least one head of keys.
inline constexpr int64_t kMostScoresInCall = 1 << 30;

/// An `amp.attention` with its mask taken apart.
struct Attention {
  int64_t batch() const { return shapeOf(query)[0]; }
  int64_t queries() const { return shapeOf(query)[1]; }
  int64_t heads() const { return shapeOf(query)[2]; }
  int64_t keys() const { return shapeOf(key)[1]; }
  Shape scores() const { return {batch(), heads(), queries(), keys()}; }

  Tensor query, key, value, randomKey;
  MaskStructure mask;
  double scale, softCap, dropout;
  mlir::Type resultElement;
  bool hasLearnedMask;
};

/// Of any float type. The mask's has the shape of the scores.
struct Gradients {
  Tensor query, key, value, mask;
};

/// It builds wherever the tensors' builder stands at each call.
class Lowering {
public:
  explicit Lowering(const Attention &attention)
      : attention(attention), b(attention.query.getBuilder()) {}
  virtual ~Lowering() = default;

  virtual Tensor forward() = 0;
  /// Follows `forward`. `op` tells which types are wanted.
  virtual Gradients backward(AttentionGradOp op) = 0;

protected:
  const Attention attention;
  TensorBuilder &b;
};

inline bool wantsMaskGradient(AttentionGradOp op) {
  return op.getMaskGradient() && !op.getMaskGradient().use_empty();
}

/// Adds zeros to a dimension, up to a multiple of `kAlignedElements`.
inline Tensor aligned(Tensor tensor, int64_t dim) {
  int64_t size = shapeOf(tensor)[dim];
  return tensor.pad(dim, 0,
                    int64_t(llvm::alignTo(size, kAlignedElements)) - size);
}

/// Gives each head of a group its own copy of their key or value.
inline Tensor repeatHeads(Tensor shared, int64_t groupSize) {
  llvm::ArrayRef<int64_t> s = shapeOf(shared);
  return shared.reshape({s[0], s[1], s[2], 1, s[3]})
      .broadcast({s[0], s[1], s[2], groupSize, s[3]})
      .reshape({s[0], s[1], s[2] * groupSize, s[3]});
}

/// Only `lowerToCudnn` takes grouped heads.
std::unique_ptr<Lowering> lowerToBlocks(const Attention &attention);
std::unique_ptr<Lowering> lowerToCpuCall(const Attention &attention);
std::unique_ptr<Lowering> lowerToCudnn(const Attention &attention);

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_LEGALIZE_ATTENTION_LOWERING_H
