// The decomposition and the gradients of `amp.scatter_reduce`. The gradients
// are PyTorch's, also at ties, zeros and NaNs.

#include "Picking.h"
#include "ampc/Dialect/Rules/Adjoints.h"

#include <limits>

using namespace mlir;
using namespace ampc;

/// For each position of the base, the sum of the `terms` that go to it.
static Tensor sumAtPositions(ScatterReduceOp op, Tensor terms) {
  TensorBuilder &b = terms.getBuilder();
  Tensor zeros = b.constant(op.getType().clone(b.getF32Type()), 0);
  return b.make<ScatterAddOp>(zeros, op.getIndices(), terms.widened(),
                              op.getDim());
}

/// `x`, but `other` where the op excludes its base.
static Tensor unlessExcluded(ScatterReduceOp op, Tensor x, Operand other) {
  if (!op.getExcludeBase())
    return x;
  TensorBuilder &b = x.getBuilder();
  Tensor ones = b.constant(typeOf(op.getUpdates()).clone(b.getF32Type()), 1);
  return select(equal(sumAtPositions(op, ones), 0), x, other);
}

static Tensor identityOf(ScatterKind kind, Type element, TensorBuilder &b) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (kind == ScatterKind::Sum || kind == ScatterKind::Product)
    return b.scalar(element, kind == ScatterKind::Product);
  if (element.isF32())
    return b.scalar(element, kind == ScatterKind::Max ? -kInfinity : kInfinity);
  uint64_t least = uint64_t(1) << (element.getIntOrFloatBitWidth() - 1);
  return b.integer(element, kind == ScatterKind::Max ? least : least - 1);
}

Value ScatterReduceOp::decompose(TensorBuilder &b) {
  Tensor base = unlessExcluded(*this, b(getBase()),
                               identityOf(getKind(), elementOf(*this), b));
  return b.make<ScatterCombineOp>(getKind(), base, getIndices(), getUpdates(),
                                  getDim());
}

namespace {
struct Gradients {
  Tensor base, updates;
};
} // namespace

static Gradients extremeGradients(ScatterReduceOp op, Tensor g) {
  TensorBuilder &b = g.getBuilder();
  auto picked = [&](Tensor x) {
    return gather(x, b(op.getIndices()), op.getDim());
  };
  Tensor stays = equal(b(op.getBase()), b(op)).widened();
  Tensor wins = equal(b(op.getUpdates()), picked(b(op))).widened();
  Tensor share = g / (stays + sumAtPositions(op, wins));
  return {stays * share, wins * picked(share)};
}

/// A factor is divided out of the product, unless it is zero. A lone zero needs
/// the product without it, and several zeros have a gradient of zero.
static Gradients productGradients(ScatterReduceOp op, Tensor g) {
  TensorBuilder &b = g.getBuilder();
  auto picked = [&](Tensor x) {
    return gather(x, b(op.getIndices()), op.getDim());
  };
  auto product = [&](Tensor base, Tensor updates) {
    return b.make<ScatterReduceOp>(op.getKind(), base, op.getIndices(), updates,
                                   op.getDim(), op.getExcludeBase());
  };
  Tensor base = b(op.getBase()), updates = b(op.getUpdates());
  Tensor nonzeroBase = select(equal(base, 0), 1, base);
  Tensor isZero = equal(updates, 0);
  Tensor isLoneZero = isZero & equal(picked(sumAtPositions(op, isZero)), 1);
  Tensor without = product(base, select(isLoneZero, 1, updates));
  return {g * product(nonzeroBase, updates) / nonzeroBase,
          select(isLoneZero, picked(g * without),
                 picked(g * b(op)) / select(isZero, 1, updates))};
}

void ScatterReduceOp::backpropagate(Adjoints &adjoints, Value gradient) {
  TensorBuilder &b = adjoints.builder;
  Tensor g = b(gradient);
  Gradients gradients = getKind() == ScatterKind::Sum
                            ? Gradients{g, gather(g, b(getIndices()), getDim())}
                        : getKind() == ScatterKind::Product
                            ? productGradients(*this, g)
                            : extremeGradients(*this, g);
  adjoints.add(getBase(), unlessExcluded(*this, gradients.base, 0));
  adjoints.add(getUpdates(), gradients.updates);
}
