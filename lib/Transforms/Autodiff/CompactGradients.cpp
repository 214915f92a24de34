// A batch touches few rows of a large table. Their gradients are summed in a
// short tensor, and whatever reads the whole gradient looks its rows up there.

#include "ModuleUtils.h"
#include "Simplify/Patterns.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Passes.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_COMPACTGRADIENTS
#include "ampc/Transforms/Passes.h.inc"

namespace {
/// A lookup's contribution to a gradient: a row of `updates` for each token.
struct Contribution {
  Value tokens, updates;
};
} // namespace

/// Whether the gradient is nothing but rows added to zeros. Lists those.
static bool findContributions(Value gradient,
                              SmallVectorImpl<Contribution> &contributions) {
  if (!gradient.hasOneUse())
    return false;
  if (auto sum = gradient.getDefiningOp<arith::AddFOp>())
    return findContributions(sum.getLhs(), contributions) &&
           findContributions(sum.getRhs(), contributions);
  auto scatter = gradient.getDefiningOp<ScatterAddOp>();
  if (!scatter || scatter.getDim() != 0 || shapeOf(scatter).size() != 2 ||
      matchSplat(scatter.getBase()) != 0)
    return false;
  auto repeated = scatter.getIndices().getDefiningOp<BroadcastOp>();
  if (!repeated || shapeOf(repeated.getSource()) !=
                       ArrayRef<int64_t>{shapeOf(repeated)[0], 1})
    return false;
  contributions.push_back({repeated.getSource(), scatter.getUpdates()});
  return true;
}

static Tensor lookUp(Tensor table, Tensor tokens) {
  Shape shape{shapeOf(tokens)[0], shapeOf(table)[1]};
  return table.getBuilder().make<GatherOp>(typeOf(table).clone(shape), table,
                                           tokens.broadcast(shape), 0);
}

/// Numbers the rows that a token names, from one. The others get zero.
static Tensor numberRows(TensorBuilder &b, ArrayRef<Contribution> contributions,
                         int64_t rows) {
  Tensor counts = b.scalar(b.getF32Type(), 0).broadcast({rows, 1});
  for (auto [tokens, updates] : contributions)
    counts = b.make<ScatterAddOp>(
        counts, tokens, b.scalar(b.getF32Type(), 1).broadcast(shapeOf(tokens)),
        0);
  Tensor isNamed = less(0, counts).reshape({rows});
  Tensor numbers = b.make<ScanOp>(ScanKind::Sum, isNamed.to(b.getI32Type()), 0);
  return select(isNamed, numbers, 0).reshape({rows, 1});
}

static void compact(Value gradient) {
  // Numbering takes a few launches, and some work for each row.
  constexpr int64_t kFewestBytes = 1 << 20, kFewestColumns = 16;
  SmallVector<Contribution> contributions;
  if (!findContributions(gradient, contributions))
    return;
  int64_t rows = shapeOf(gradient)[0], columns = shapeOf(gradient)[1];
  int64_t kept = 1;
  for (const Contribution &contribution : contributions)
    kept += sizeOf(contribution.tokens);
  if (2 * kept > rows || rows > INT32_MAX || columns < kFewestColumns ||
      bytesOf(gradient) < kFewestBytes)
    return;

  TensorBuilder b(gradient.getDefiningOp());
  Tensor numbers = numberRows(b, contributions, rows);
  Tensor sums = b.constant(typeOf(gradient).clone({kept, columns}), 0);
  for (auto [tokens, updates] : contributions)
    sums = b.make<ScatterAddOp>(
        sums, lookUp(numbers, b(tokens)).broadcast(shapeOf(updates)), updates,
        0);
  Tensor whole = lookUp(sums, numbers);
  whole.getDefiningOp()->setAttr(names::kSparseGradient, b.getUnitAttr());
  gradient.replaceAllUsesWith(whole);
}

namespace {
struct CompactGradientsPass : impl::CompactGradientsBase<CompactGradientsPass> {
  void runOnOperation() override {
    if (findForward(getOperation()))
      return;
    UpdateOp update = findUpdate(getOperation());
    if (!update)
      return signalPassFailure();
    for (Value gradient : llvm::to_vector(update.getGradients())) {
      auto unscaled = gradient.getDefiningOp<arith::MulFOp>();
      compact(unscaled ? unscaled.getLhs() : gradient);
    }
    eraseDeadOps(*update->getBlock());
  }
};
} // namespace
} // namespace ampc
