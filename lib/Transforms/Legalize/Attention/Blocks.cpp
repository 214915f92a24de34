// Attention as a loop over blocks of queries, of products and generated
// kernels. A block holds whole rows of scores, so the backward pass computes
// its weights again from the operands alone.

#include "Lowering.h"
#include "ampc/Dialect/Builders/LoopBuilder.h"
#include "ampc/Dialect/Rules/Dropout.h"

using namespace mlir;
using namespace ampc;

/// The scores of a block then take about as much memory as one layer's
/// activations, and more traffic than summing the keys' gradients does.
static constexpr int64_t kMostRows = 256;

namespace {
/// What both directions compute for a block. Each is [batch, head, row, ...].
struct QueryBlock {
  Tensor dropped(Tensor weighted) const {
    return dropout ? weighted * dropout : weighted;
  }

  Tensor query, key, value, weights;
  /// What dropout multiplies by, and the cap's tanh. Each may be null.
  Tensor dropout, squashed;
};

class Blocks final : public Lowering {
public:
  using Lowering::Lowering;

  Tensor forward() override;
  Gradients backward(AttentionGradOp op) override;

private:
  /// From [batch, head, query, ...] to [block, batch, head, row, ...].
  Tensor split(Tensor byQuery) const {
    ArrayRef<int64_t> shape = shapeOf(byQuery);
    return byQuery.pad(2, 0, count * rows - shape[2])
        .reshape({shape[0], shape[1], count, rows, shape[3]})
        .transpose({2, 0, 1, 3, 4});
  }
  Tensor join(Tensor blocks, int64_t columns) const {
    ArrayRef<int64_t> shape = shapeOf(blocks);
    return blocks.transpose({1, 2, 0, 3, 4})
        .reshape({shape[1], shape[2], count * rows, shape[4]})
        .slice(2, 0, attention.queries())
        .slice(3, 0, columns);
  }
  static Tensor swapHeads(Tensor x) { return x.transpose({0, 2, 1, 3}); }
  static Tensor byHead(Tensor operand) {
    return aligned(swapHeads(operand), 3);
  }

  QueryBlock computeBlock(LoopBuilder &loop);
  Tensor hide(Tensor scores, Tensor query, LoopBuilder &loop);
  Tensor drawDropout(Tensor query, LoopBuilder &loop);

  int64_t evenRows = llvm::divideCeilSigned(
      attention.queries(),
      llvm::divideCeilSigned(attention.queries(), kMostRows));
  int64_t rows = int64_t(llvm::alignTo(evenRows, kAlignedElements));
  int64_t count = llvm::divideCeilSigned(attention.queries(), rows);
  Type narrow = elementOf(attention.query), wide = b.getF32Type();
};
} // namespace

/// `query` holds the block's positions, as a column.
Tensor Blocks::hide(Tensor scores, Tensor query, LoopBuilder &loop) {
  const MaskStructure &mask = attention.mask;
  if (mask.rest) {
    Tensor rest = aligned(b(mask.rest), kKeyDim);
    scores = scores + (shapeOf(rest)[kQueryDim] > 1 ? loop.over(split(rest))
                                                    : loop.with(rest));
  }
  int64_t columns = shapeOf(scores).back();
  Tensor key = scores.getBuilder().iota({columns}, 0, b.getI32Type());
  if (columns > attention.keys())
    scores = select(less(key, double(attention.keys())), scores, kHidden);
  return mask.band.hasBounds()
             ? select(mask.band.contains(query, key), scores, kHidden)
             : scores;
}

Tensor Blocks::drawDropout(Tensor query, LoopBuilder &loop) {
  TensorBuilder &inner = query.getBuilder();
  Type i64 = b.getI64Type();
  int64_t batch = attention.batch(), heads = attention.heads();
  Tensor head =
      inner.iota({batch * heads}, 0, i64).reshape({batch, heads, 1, 1});
  Tensor row = head * double(attention.queries()) + query.to(i64);
  Tensor index =
      row * double(attention.keys()) + inner.iota({attention.keys()}, 0, i64);
  return aligned(dropRows(inner.constant(typeOf(index).clone(wide), 1),
                          loop.with(attention.randomKey), attention.dropout,
                          index),
                 kKeyDim);
}

QueryBlock Blocks::computeBlock(LoopBuilder &loop) {
  QueryBlock block;
  block.query = loop.over(split(byHead(attention.query)));
  block.key = loop.with(aligned(byHead(attention.key), 2));
  block.value = loop.with(aligned(byHead(attention.value), 2));
  Tensor positions = loop.over(
      b.iota({count * rows}, 0, b.getI32Type()).reshape({count, rows, 1}));

  TensorBuilder &inner = positions.getBuilder();
  Tensor scores =
      inner.matmul(block.query, block.key.transposeMatrices(), wide);
  if (attention.softCap == 0) {
    scores = scores * attention.scale;
  } else {
    block.squashed =
        (scores * (attention.scale / attention.softCap)).apply<math::TanhOp>();
    scores = block.squashed * attention.softCap;
  }
  scores = hide(scores, positions, loop);

  // The sum is at least one, unless the row sees nothing.
  Tensor top = scores.reduceRows(Combiner::Max);
  Tensor powers =
      (scores - select(equal(top, kHidden), 0, top)).apply<math::ExpOp>();
  block.weights = powers * (1 / maximum(powers.reduceRows(Combiner::Sum), 1));
  if (attention.randomKey)
    block.dropout = drawDropout(positions, loop);
  return block;
}

Tensor Blocks::forward() {
  LoopBuilder loop(b, count, /*reverse=*/false);
  QueryBlock block = computeBlock(loop);
  Tensor weights = block.dropped(block.weights).to(narrow);
  Tensor out = weights.getBuilder().matmul(weights, block.value,
                                           attention.resultElement);
  loop.collect(out);
  loop.finish();
  return swapHeads(join(loop.resultFor(out), shapeOf(attention.value)[3]));
}

Gradients Blocks::backward(AttentionGradOp op) {
  LoopBuilder loop(b, count, /*reverse=*/false);
  QueryBlock block = computeBlock(loop);
  Tensor ofOut = loop.over(split(byHead(b(op.getOutGradient()))));
  TensorBuilder &inner = ofOut.getBuilder();

  Tensor ofWeights =
      block.dropped(inner.matmul(ofOut, block.value.transposeMatrices(), wide));
  Tensor ofScores =
      block.weights *
      (ofWeights - (ofWeights * block.weights).reduceRows(Combiner::Sum));
  Tensor ofProducts = ofScores * attention.scale;
  if (block.squashed)
    ofProducts = ofProducts * (1 - block.squashed * block.squashed);
  ofProducts = ofProducts.to(narrow);

  Tensor ofQuery =
      inner.matmul(ofProducts, block.key, elementOf(op.getQueryGradient()));
  loop.collect(ofQuery);
  auto sumOverBlocks = [&](Tensor scores, Tensor byRow, Value gradient) {
    Tensor share = inner.matmul(scores.transposeMatrices(), byRow,
                                count == 1 ? elementOf(gradient) : wide);
    if (count == 1) {
      loop.collect(share);
      return share;
    }
    Tensor sum =
        loop.carry(b.constant(typeOf(share), 0), LoopBuilder::Keep::Last);
    loop.update(sum, sum + share);
    return sum;
  };
  Tensor ofKey = sumOverBlocks(ofProducts, block.query, op.getKeyGradient());
  Tensor ofValue = sumOverBlocks(block.dropped(block.weights).to(narrow), ofOut,
                                 op.getValueGradient());
  if (wantsMaskGradient(op))
    loop.collect(ofScores);
  loop.finish();

  auto byPosition = [&](Tensor sum, Tensor operand) {
    return swapHeads(loop.resultFor(sum).reshape(shapeOf(sum)))
        .slice(1, 0, attention.keys())
        .slice(3, 0, shapeOf(operand)[3]);
  };
  return {
      swapHeads(join(loop.resultFor(ofQuery), shapeOf(attention.query)[3])),
      byPosition(ofKey, attention.key), byPosition(ofValue, attention.value),
      wantsMaskGradient(op) ? join(loop.resultFor(ofScores), attention.keys())
                            : Tensor()};
}

std::unique_ptr<Lowering> ampc::lowerToBlocks(const Attention &attention) {
  return std::make_unique<Blocks>(attention);
}
