// A binary search, unrolled into elementwise ops and gathers.

#include "Picking.h"

using namespace mlir;
using namespace ampc;

/// It probes the bounds that PyTorch does, so the two also agree on bounds that
/// hold a NaN.
Value SearchSortedOp::decompose(TensorBuilder &b) {
  Tensor bounds = b(getBounds()), values = b(getValues());
  int64_t dim = typeOf(bounds).getRank() - 1, length = shapeOf(bounds)[dim];
  Tensor first = b.constant(typeOf(values).clone(b.getI32Type()), 0);
  Tensor end = first.filled(double(length));
  for (int64_t left = length; left > 0; left /= 2) {
    Tensor middle = shiftRight(first + end, 1);
    Tensor bound = gather(bounds, middle, dim);
    Tensor isBefore = getRight() ? less(values, bound) : atLeast(bound, values);
    // A search that has ended stays where it is.
    first = select(isBefore, first, minimum(middle + 1, end));
    end = select(isBefore, middle, end);
  }
  return first.to(elementOf(getResult()));
}
