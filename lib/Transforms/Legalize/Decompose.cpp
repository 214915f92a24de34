#include "ModuleUtils.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/Rules/PartialSums.h"
#include "ampc/Transforms/Passes.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_DECOMPOSE
#include "ampc/Transforms/Passes.h.inc"

/// The length of the pieces that a long row is cut into: one that divides it,
/// if there is one nearby.
static int64_t pieceLength(int64_t columns) {
  constexpr int64_t kLongest = 4096, kShortest = 512, kAlignment = 8;
  for (int64_t length = kLongest; length >= kShortest; length -= kAlignment)
    if (columns % length == 0)
      return length;
  return kLongest;
}

/// Reduces the rows of a matrix. A few long rows are first cut into many short
/// ones, to give every core work.
static Tensor reduceRowsInStages(Tensor matrix, Combiner combiner) {
  constexpr int64_t kLongRow = 16384;
  int64_t rows = shapeOf(matrix)[0], columns = shapeOf(matrix)[1];
  if (columns / rows <= kLongRow)
    return matrix.reduce(combiner, {1});

  int64_t length = pieceLength(columns);
  int64_t pieces = llvm::divideCeilSigned(columns, length);
  if (int64_t missing = pieces * length - columns) {
    // Repeating an element changes no maximum or minimum.
    Tensor filler = matrix.slice(1, 0, 1).broadcast({rows, missing});
    if (combiner == Combiner::Sum)
      filler = filler.filled(0);
    matrix = matrix.getBuilder().concat({matrix, filler}, 1);
  }
  Tensor partial =
      matrix.reshape({rows * pieces, length}).reduce(combiner, {1});
  return reduceRowsInStages(partial.reshape({rows, pieces}), combiner);
}

static Tensor stage(ReduceOp op, TensorBuilder &b) {
  Tensor source = b(op.getSource());
  int64_t kept = sizeOf(op);
  if (op.getCombiner() == Combiner::Sum && elementOf(source).isF32()) {
    Run run(shapeOf(source), op.getDims());
    bool sumsColumns = run.length > 1 && run.inner == kept && kept > 1 &&
                       run.length * kept == sizeOf(source);
    // If the last dimension is summed too, a row reduction already reads memory
    // in order, and column sums would gain nothing.
    if (sumsColumns ||
        (run.isAcrossRows() &&
         !llvm::is_contained(op.getDims(), typeOf(source).getRank() - 1)))
      source = sumRun(source, run);
  }
  int64_t reduced = sizeOf(source) / kept;
  if (reduced == 1)
    return source;

  // Move the reduced dimensions last. Those of size one may stand anywhere, so
  // they never force a transpose.
  Shape order, keptDims, reducedDims;
  for (auto [dim, size] : llvm::enumerate(shapeOf(source)))
    (size == 1                                        ? order
     : llvm::is_contained(op.getDims(), int64_t(dim)) ? reducedDims
                                                      : keptDims)
        .push_back(int64_t(dim));
  if (!keptDims.empty() && keptDims.back() > reducedDims.front()) {
    llvm::append_range(order, llvm::concat<int64_t>(keptDims, reducedDims));
    source = source.transpose(order);
  }
  return reduceRowsInStages(source.reshape({kept, reduced}), op.getCombiner());
}

static Tensor withOneBatchDimension(MatmulOp op, TensorBuilder &b) {
  auto flatten = [](Value matrices) -> Shape {
    ArrayRef<int64_t> shape = shapeOf(matrices);
    return {llvm::product_of(shape.drop_back(2)), shape.end()[-2],
            shape.back()};
  };
  Value lhs = b(op.getLhs()).reshape(flatten(op.getLhs()));
  Value rhs = b(op.getRhs()).reshape(flatten(op.getRhs()));
  return b(MatmulOp::create(b, op.getType().clone(flatten(op)),
                            ValueRange{lhs, rhs}, op->getAttrs()));
}

/// Replaces each op of a kind with what `build` gives, reshaped to fit. Returns
/// whether there were any.
template <typename Op>
static bool replaceEach(ModuleOp module,
                        function_ref<Value(Op, TensorBuilder &)> build) {
  SmallVector<Op> ops;
  module.walk([&](Op op) { ops.push_back(op); });
  for (Op op : ops) {
    TensorBuilder b(op);
    Value old = op->getResult(0);
    old.replaceAllUsesWith(b(build(op, b)).reshape(shapeOf(old)));
    op->erase();
  }
  return !ops.empty();
}

namespace {
struct DecomposePass : impl::DecomposeBase<DecomposePass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    StateTable states(module);
    auto decompose = [&](Composite op, TensorBuilder &b) {
      if (isa<RandomKeyOp>(op)) {
        states.declareCounter(control::kSeed);
        states.declareCounter(control::kCounter);
      }
      return op.decompose(b);
    };
    // Decompositions nest: dropout gives random numbers, and those give a key.
    while (replaceEach<Composite>(module, decompose)) {
    }
    replaceEach<DetachOp>(
        module, [](DetachOp op, TensorBuilder &) { return op.getSource(); });
    replaceEach<ReduceOp>(module, stage);
    replaceEach<MatmulOp>(module, withOneBatchDimension);
  }
};
} // namespace
} // namespace ampc
