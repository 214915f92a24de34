// Rewrites a batch of products with rows that were looked up in one small
// table, such as a relative-position embedding. The product is taken with the
// table itself. The lookup then moves one number for each row, and the rows are
// never stored. For example, `q @ table[ids].T` becomes `(q @ table.T)[:,
// ids]`.

#include "Patterns.h"
#include "ampc/Analysis/IndexSpace.h"

using namespace mlir;

namespace ampc {

/// Whether `matrices` holds the lookup's rows in order, as its rows or columns.
static bool holdsRowsOf(GatherOp lookup, Value matrices, bool asColumns) {
  ArrayRef<int64_t> shape = shapeOf(matrices);
  int64_t count = shape[asColumns ? 2 : 1], width = shape[asColumns ? 1 : 2];
  if (width != shapeOf(lookup)[1] || sizeOf(matrices) != sizeOf(lookup))
    return false;
  IndexSpace space(matrices.getContext(), shape);
  AffineExpr index = space.flat();
  for (Value view = matrices; view != lookup;
       view = view.getDefiningOp()->getOperand(0)) {
    if (!view.hasOneUse())
      return false;
    index = space.throughView(view.getDefiningOp(), index);
  }
  LinearForm form(index);
  return form.terms.size() == 3 && form.constant == 0 &&
         form.factorOf(space.dim(0)) == count * width &&
         form.factorOf(space.dim(asColumns ? 2 : 1)) == width &&
         form.factorOf(space.dim(asColumns ? 1 : 2)) == 1;
}

LogicalResult multiplyTable(MatmulOp product, PatternRewriter &rewriter) {
  Value rows = product.getRhs();
  auto lookup = stripViews(rows).getDefiningOp<GatherOp>();
  if (!lookup || lookup.getDim() != 0 || shapeOf(lookup).size() != 2 ||
      !lookup->hasOneUse() || shapeOf(rows).size() != 3 ||
      !elementOf(rows).isF32() || !elementOf(product).isF32())
    return failure();
  auto repeated = lookup.getIndices().getDefiningOp<BroadcastOp>();
  bool asColumns = holdsRowsOf(lookup, rows, /*asColumns=*/true);
  if (!repeated ||
      shapeOf(repeated.getSource()) !=
          ArrayRef<int64_t>{shapeOf(lookup)[0], 1} ||
      (!asColumns && !holdsRowsOf(lookup, rows, /*asColumns=*/false)))
    return failure();
  int64_t batch = shapeOf(product)[0], height = shapeOf(product)[1];
  int64_t count = shapeOf(rows)[asColumns ? 2 : 1];
  int64_t entries = shapeOf(lookup.getSource())[0], width = shapeOf(lookup)[1];
  // The rewrite must enlarge neither the product nor the lookup.
  if (entries > count || height >= width)
    return failure();

  PatternBuilder b(product, rewriter);
  Tensor table = b(lookup.getSource()), lhs = b(product.getLhs());
  Tensor tokens = b(repeated.getSource())
                      .reshape({batch, 1, count})
                      .broadcast({batch, height, count});
  auto multiply = [&](Tensor left, Tensor right) {
    Tensor flat = b.matmul(left.reshape({batch * height, shapeOf(right)[0]}),
                           right, b.getF32Type());
    flat.getDefiningOp()->setAttrs(product->getAttrs());
    return flat.reshape({batch, height, shapeOf(right)[1]});
  };
  // The new gather or scatter gets the lookup's location, so that an index out
  // of range is still reported at the lookup's line.
  if (asColumns) {
    Tensor all = multiply(lhs, table.transposeMatrices());
    b.setLoc(lookup.getLoc());
    rewriter.replaceOp(product,
                       b.make<GatherOp>(product.getType(), all, tokens, 2));
    return success();
  }
  b.setLoc(lookup.getLoc());
  Tensor zeros = b.constant(typeOf(lhs).clone({batch, height, entries}), 0);
  Tensor weights = b.make<ScatterAddOp>(zeros, tokens, lhs, 2);
  b.setLoc(product.getLoc());
  rewriter.replaceOp(product, multiply(weights, table));
  return success();
}

} // namespace ampc
