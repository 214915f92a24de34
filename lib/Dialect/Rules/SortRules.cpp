// A merge sort in which every position finds its own element by bisection. So
// each round of merges is one elementwise kernel, and needs no scatter.

#include "Picking.h"
#include "ampc/Dialect/Rules/Adjoints.h"
#include "ampc/Dialect/Rules/SortKeys.h"

using namespace mlir;
using namespace ampc;

/// An i32 that sorts as the number does. NaN comes last, and -0 equals +0.
static Tensor rankOf(Tensor x) {
  TensorBuilder &b = x.getBuilder();
  if (!elementOf(x).isF32())
    return x;
  Tensor bits =
      b.make<arith::BitcastOp>(typeOf(x).clone(b.getI32Type()), Value(x));
  Tensor magnitude = bits & INT32_MAX;
  return select(isNaN(x), INT32_MAX,
                select(less(bits, 0), 0 - magnitude, magnitude));
}

Tensor ampc::sortKeysOf(Tensor x, bool descending) {
  return descending ? rankOf(x) ^ -1 : rankOf(x);
}

/// Each element's rank, and then its position, in one i64. No two are equal,
/// which makes the sort stable.
static Tensor keysOf(Tensor x, int64_t dim, bool descending) {
  TensorBuilder &b = x.getBuilder();
  Tensor wide = sortKeysOf(x, descending).to(b.getI64Type());
  return b.make<arith::ShLIOp>(Value(wide), Value(wide.filled(32))) |
         b.iota(shapeOf(x), dim, b.getI64Type());
}

static Tensor lowHalf(Tensor keys) {
  return keys.to(keys.getBuilder().getI32Type());
}

/// A binary search: adds to `first` the largest number, up to `reach`, for
/// which `holds` is true. `holds` must be true up to some number, and false
/// from there on.
static Tensor bisect(Tensor first, int64_t reach,
                     function_ref<Tensor(Tensor)> holds) {
  for (uint64_t step = llvm::bit_floor(uint64_t(reach)); step > 0; step /= 2) {
    Tensor further = first + double(step);
    first = select(holds(further), further, first);
  }
  return first;
}

/// Merges each pair of sorted runs of `run` keys, and keeps the first `merged`
/// keys of each result.
static Tensor mergeRuns(Tensor keys, int64_t dim, int64_t run, int64_t merged) {
  int64_t length = shapeOf(keys)[dim], pair = 2 * run;
  Tensor place = positionsAlong(
      keys, dim, length / pair * merged + std::min(length % pair, merged));
  Tensor number = place / double(merged);
  Tensor ahead = place - number * double(merged);
  Tensor start = number * double(pair);
  Tensor middle = minimum(start + double(run), double(length));
  Tensor end = minimum(start + double(pair), double(length));

  // Once `ahead` keys have been merged, the positions of the two runs' next
  // keys add up to `sum`. So a search for the left one also gives the right
  // one.
  Tensor sum = start + middle + ahead;
  Tensor furthest = minimum(start + ahead, middle);
  auto precedes = [&](Tensor left, Tensor right) {
    return less(gather(keys, left, dim), gather(keys, right, dim));
  };
  Tensor left = bisect(
      maximum(start, sum - end), std::min(run, merged - 1), [&](Tensor next) {
        return atLeast(furthest, next) & precedes(next - 1, sum - next);
      });
  Tensor right = sum - left;
  Tensor first = gather(keys, left, dim), second = gather(keys, right, dim);
  Tensor takesFirst =
      less(left, middle) & (atLeast(right, end) | less(first, second));
  return select(takesFirst, first, second);
}

/// The least `kept` keys, in order.
static Tensor sortKeys(Tensor keys, int64_t dim, int64_t kept) {
  for (int64_t run = 1; run < shapeOf(keys)[dim]; run = std::min(2 * run, kept))
    keys = mergeRuns(keys, dim, run, std::min(2 * run, kept));
  return keys;
}

static Tensor orderOf(Tensor x, int64_t dim, bool descending, int64_t kept) {
  if (!elementOf(x).isInteger(64))
    return lowHalf(sortKeys(keysOf(x, dim, descending), dim, kept));
  // An i64 leaves no room in a key for its position. So sort by the low halves,
  // taken as unsigned, and then stably by the high halves.
  Tensor byLow =
      orderOf(lowHalf(x) ^ INT32_MIN, dim, descending, shapeOf(x)[dim]);
  Tensor high = lowHalf(shiftRight(gather(x, byLow, dim), 32));
  return gather(byLow, orderOf(high, dim, descending, kept), dim);
}

Value ArgSortOp::decompose(TensorBuilder &b) {
  int64_t dim = getDim();
  return orderOf(b(getSource()), dim, getDescending(), shapeOf(*this)[dim])
      .to(elementOf(getResult()));
}

Value SortOp::decompose(TensorBuilder &b) {
  int64_t dim = getDim();
  Tensor x = b(getSource());
  return gather(x, orderOf(x, dim, getDescending(), shapeOf(*this)[dim]), dim);
}

/// Each element looks its own key up among the sorted ones, which CSE shares
/// with the forward pass.
Value SortPlacesOp::decompose(TensorBuilder &b) {
  int64_t dim = getDim(), kept = getKept();
  Tensor keys = keysOf(b(getSource()), dim, getDescending());
  Tensor sorted = sortKeys(keys, dim, kept);
  // Past the end, a gather gives the last element.
  Tensor place = bisect(b.constant(getType(), 0), kept - 1, [&](Tensor next) {
    return atLeast(keys, gather(sorted, next, dim));
  });
  return select(equal(gather(sorted, place, dim), keys),
                minimum(place, double(kept - 1)), double(kept));
}

void SortOp::backpropagate(Adjoints &adjoints, Value gradient) {
  TensorBuilder &b = adjoints.builder;
  int64_t dim = getDim(), kept = shapeOf(gradient)[dim];
  Tensor places =
      b.make<SortPlacesOp>(typeOf(getSource()).clone(b.getI32Type()),
                           getSource(), dim, getDescending(), kept);
  adjoints.add(getSource(), select(less(places, double(kept)),
                                   gather(b(gradient), places, dim), 0));
}
