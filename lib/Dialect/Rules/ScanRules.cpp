// A scan in linear time. The totals of blocks of 16 elements are scanned
// recursively. Each element then combines the scanned total of the earlier
// blocks with the earlier elements of its own block.

#include "Picking.h"
#include "ampc/Dialect/Rules/Adjoints.h"

#include <limits>

using namespace mlir;
using namespace ampc;

static constexpr int64_t kBlock = 16;
static constexpr double kInfinity = std::numeric_limits<double>::infinity();

static Tensor combine(ScanKind kind, ArrayRef<Tensor> terms) {
  if (terms.size() == 1)
    return terms.front();
  if (kind == ScanKind::LogSumExp) {
    Tensor largest = combine(ScanKind::Max, terms);
    Tensor shift = select(isFinite(largest), largest, 0);
    auto powers = llvm::map_to_vector(terms, [&](Tensor term) {
      return (term - shift).apply<math::ExpOp>();
    });
    return combine(ScanKind::Sum, powers).apply<math::LogOp>() + shift;
  }
  Tensor lhs = combine(kind, terms.take_front(terms.size() / 2));
  Tensor rhs = combine(kind, terms.drop_front(terms.size() / 2));
  if (kind == ScanKind::Sum || kind == ScanKind::Product)
    return kind == ScanKind::Sum ? lhs + rhs : lhs * rhs;
  return kind == ScanKind::Max ? maximum(lhs, rhs) : minimum(lhs, rhs);
}

/// A value that changes no combination that `x` is part of: the identity, or
/// for a maximum or minimum `x` itself.
static Tensor neutralFor(ScanKind kind, Tensor x) {
  if (kind == ScanKind::Max || kind == ScanKind::Min)
    return x;
  return x.filled(kind == ScanKind::LogSumExp ? -kInfinity
                                              : kind == ScanKind::Product);
}

static Tensor scan(ScanKind kind, Tensor x, int64_t dim) {
  int64_t length = shapeOf(x)[dim];
  Tensor place = positionsAlong(x, dim, length), inBlock = place & (kBlock - 1);
  Tensor neutral = neutralFor(kind, x);
  SmallVector<Tensor> terms{x};
  for (int64_t back : llvm::seq<int64_t>(1, std::min(length, kBlock))) {
    Tensor shifted = x.slice(dim, 0, length - back).pad(dim, back, 0);
    terms.push_back(select(atLeast(inBlock, double(back)), shifted, neutral));
  }
  // The last block's total is never needed, so every total is that of a whole
  // block.
  if (int64_t blocks = (length - 1) / kBlock) {
    Tensor starts = positionsAlong(x, dim, blocks) * kBlock;
    SmallVector<Tensor> members;
    for (int64_t offset : llvm::seq(kBlock))
      members.push_back(gather(x, starts + double(offset), dim));
    Tensor totals = scan(kind, combine(kind, members), dim);
    Tensor carried = gather(totals, place / kBlock - 1, dim);
    terms.push_back(select(atLeast(place, kBlock), carried, neutral));
  }
  return combine(kind, terms);
}

Value ScanOp::decompose(TensorBuilder &b) {
  return scan(getKind(), b(getSource()), getDim());
}

static Tensor scanFromEnd(ScanKind kind, Tensor x, int64_t dim) {
  auto reverse = [&](Tensor tensor) {
    return x.getBuilder().make<ReverseOp>(tensor, ArrayRef(dim));
  };
  return reverse(scan(kind, reverse(x), dim));
}

/// A cumulative product's gradient. Before the first zero, an element can be
/// divided out of the products. The first zero needs the products without it,
/// and the elements after it have a gradient of zero.
static Tensor productGradient(Tensor x, Tensor y, Tensor g, int64_t dim) {
  Tensor isZero = equal(x, 0);
  Tensor zeros =
      scan(ScanKind::Sum, isZero.to(x.getBuilder().getI32Type()), dim);
  Tensor isFirstZero = isZero & equal(zeros, 1);
  Tensor without = scan(ScanKind::Product, select(isFirstZero, 1, x), dim);
  return select(
      equal(zeros, 0), scanFromEnd(ScanKind::Sum, g * y, dim) / x,
      select(isFirstZero, scanFromEnd(ScanKind::Sum, g * without, dim), 0));
}

/// Sums `g * exp(x - y)` over later positions. That is done in logarithms, for
/// each sign of `g`, since `exp(-y)` alone may overflow.
static Tensor logSumExpGradient(Tensor x, Tensor y, Tensor g, int64_t dim) {
  auto positivePart = [&](Tensor weights) {
    Tensor isAbsent = atLeast(0, weights) | equal(y, -kInfinity);
    Tensor logs =
        select(isAbsent, -kInfinity, weights.apply<math::LogOp>() - y);
    return (scanFromEnd(ScanKind::LogSumExp, logs, dim) + x)
        .apply<math::ExpOp>();
  };
  return positivePart(g) - positivePart(-g);
}

static Tensor extremeGradient(Tensor x, Tensor y, Tensor g, int64_t dim) {
  Tensor place = positionsAlong(x, dim, shapeOf(x)[dim]);
  Tensor winners =
      scan(ScanKind::Max, select(equal(x, y) | isNaN(x), place, 0), dim);
  return x.getBuilder().make<ScatterAddOp>(x.filled(0), winners, g, dim);
}

void ScanOp::backpropagate(Adjoints &adjoints, Value gradient) {
  TensorBuilder &b = adjoints.builder;
  Tensor x = b(getSource()), y = b(getResult()), g = b(gradient);
  int64_t dim = getDim();
  switch (getKind()) {
  case ScanKind::Sum:
    return adjoints.add(x, scanFromEnd(ScanKind::Sum, g, dim));
  case ScanKind::Product:
    return adjoints.add(x, productGradient(x, y, g, dim));
  case ScanKind::LogSumExp:
    return adjoints.add(x, logSumExpGradient(x, y, g, dim));
  case ScanKind::Max:
  case ScanKind::Min:
    return adjoints.add(x, extremeGradient(x, y, g, dim));
  }
}
