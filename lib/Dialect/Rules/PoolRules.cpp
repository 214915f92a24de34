// The decompositions and gradients of ops over sliding windows.

#include "Picking.h"
#include "Taps.h"
#include "ampc/Dialect/Rules/Adjoints.h"

using namespace mlir;
using namespace ampc;

/// The elements of each window, with a weight of one.
template <typename Op>
static Axes windowsOf(Op op) {
  Axes axes;
  for (auto [number, dim] : llvm::enumerate(op.getDims())) {
    Window window = Window::of(op, number);
    int64_t length = shapeOf(op.getSource())[dim], count = shapeOf(op)[dim];
    Axis &axis = axes.emplace_back(dim, length, count);
    for (int64_t result : llvm::seq(count)) {
      if (window.size == 0)
        for (int64_t position :
             llvm::seq(result * length / count,
                       llvm::divideCeilSigned((result + 1) * length, count)))
          axis.add(result, position);
      for (int64_t tap : llvm::seq(window.size))
        if (int64_t position = window.position(result, tap);
            position >= 0 && position < length)
          axis.add(result, position);
    }
  }
  return axes;
}

namespace {
/// The maxima of one pass, and their row-major positions over its axes. Pooling
/// the last axis first picks the element that one scan of the window would.
struct Winners {
  ArrayRef<Axis> axes;
  Tensor values, positions;
};
} // namespace

static Winners findWinners(Tensor source, ArrayRef<Axis> axes) {
  Neighbourhood around(source.getBuilder(), shapeOf(source), axes);
  SmallVector<Neighbourhood::Term> terms = around.terms();
  Tensor best = around.read(source, terms.front());
  Tensor where = terms.front().positions;
  for (const Neighbourhood::Term &term : llvm::drop_begin(terms)) {
    Tensor next = around.read(source, term);
    Tensor wins = less(best, next) | isNaN(next);
    best = select(wins, next, best);
    where = select(wins, term.positions, where);
  }
  if (Tensor largest = around.reduce(best, Combiner::Max); largest != best) {
    // Finds the winner's position with one minimum. NaNs get negative keys, so
    // the least key is that of the last NaN, or else of the first maximum.
    Tensor ranks = select(isNaN(best), where ^ -1,
                          select(equal(best, largest), where, INT32_MAX));
    Tensor rank = around.reduce(ranks, Combiner::Min);
    where = maximum(rank, rank ^ -1);
    best = largest;
  }
  return {axes, around.finish(best), around.finish(where)};
}

static SmallVector<Winners> findWinnersInPasses(Tensor source,
                                                ArrayRef<Axis> axes) {
  SmallVector<Winners> passes;
  for (ArrayRef<Axis> pass : passesOver(axes))
    source = passes.emplace_back(findWinners(source, pass)).values;
  return passes;
}

Value MaxPoolOp::decompose(TensorBuilder &b) {
  return findWinnersInPasses(b(getSource()), windowsOf(*this)).back().values;
}

Value ArgMaxPoolOp::decompose(TensorBuilder &b) {
  Axes axes = windowsOf(*this);
  Tensor flat;
  int64_t stride = 1;
  for (const Winners &pass : findWinnersInPasses(b(getSource()), axes)) {
    Tensor own = pass.positions.to(elementOf(getResult()));
    flat = flat
               ? own * double(stride) + gather(flat, own, pass.axes.front().dim)
               : own;
    stride *= pass.axes.front().sourceSize;
  }
  return flat;
}

/// A max pool's gradient, as a gather. Each source element sums the gradients
/// of the windows that cover it and in which it was the maximum.
static Tensor giveToWinners(Tensor gradient, Tensor winners,
                            ArrayRef<Axis> axes) {
  Axes covering = transposed(axes);
  Neighbourhood around(gradient.getBuilder(), shapeOf(gradient), covering);
  Tensor own = around.resultPositions(), sum;
  for (const Neighbourhood::Term &term : around.terms()) {
    Tensor asking =
        term.hasGaps ? select(equal(term.weights, 0), -1, own) : own;
    Tensor contribution = select(equal(around.read(winners, term), asking),
                                 around.read(gradient, term), 0);
    sum = sum ? sum + contribution : contribution;
  }
  return around.finish(around.reduce(sum, Combiner::Sum));
}

void MaxPoolOp::backpropagate(Adjoints &adjoints, Value gradient) {
  TensorBuilder &b = adjoints.builder;
  Axes axes = windowsOf(*this);
  SmallVector<Winners> passes = findWinnersInPasses(b(getSource()), axes);
  Tensor contribution = b(gradient);
  for (const Winners &pass : llvm::reverse(passes))
    contribution = giveToWinners(contribution, pass.positions, pass.axes);
  adjoints.add(getSource(), contribution);
}

/// A window's count is the product of its counts along each axis, so the
/// weights of the axes multiply to its reciprocal.
static Axes averagesOf(AvgPoolOp op) {
  Axes axes = windowsOf(op);
  for (auto [number, axis] : llvm::enumerate(axes)) {
    Window window = Window::of(op, number);
    for (auto [result, taps] : llvm::enumerate(axis.taps)) {
      auto count = int64_t(taps.size());
      if (std::optional<uint64_t> divisor = op.getDivisor()) {
        count = number == 0 ? int64_t(*divisor) : 1;
      } else if (op.getCountPadding() && window.size > 0) {
        int64_t room = axis.sourceSize + window.padding -
                       window.position(int64_t(result), 0);
        count = std::min(window.size,
                         llvm::divideCeilSigned(room, window.dilation));
      }
      for (Tap &tap : taps)
        tap.weight = 1 / float(count);
    }
  }
  return axes;
}

Value AvgPoolOp::decompose(TensorBuilder &b) {
  return sumTaps(b(getSource()), averagesOf(*this));
}

void AvgPoolOp::backpropagate(Adjoints &adjoints, Value gradient) {
  adjoints.add(getSource(), sumTaps(adjoints.builder(gradient),
                                    transposed(averagesOf(*this))));
}

/// Where each element of `windows` lies in `whole`.
template <typename Op>
static Axes unfolding(Op op, Value whole, Value windows) {
  Axes axes;
  for (auto [number, dim] : llvm::enumerate(op.getDims())) {
    Window window = Window::of(op, number);
    Axis &axis =
        axes.emplace_back(dim, shapeOf(whole)[dim], shapeOf(windows)[dim]);
    for (int64_t result : llvm::seq(axis.resultSize()))
      if (int64_t position =
              window.position(result / window.size, result % window.size);
          position >= 0 && position < axis.sourceSize)
        axis.add(result, position);
  }
  return axes;
}

Value UnfoldOp::decompose(TensorBuilder &b) {
  return sumTaps(b(getSource()), unfolding(*this, getSource(), getResult()));
}

void UnfoldOp::backpropagate(Adjoints &adjoints, Value gradient) {
  Axes axes = transposed(unfolding(*this, getSource(), getResult()));
  adjoints.add(getSource(), sumTaps(adjoints.builder(gradient), axes));
}

Value FoldOp::decompose(TensorBuilder &b) {
  return sumTaps(b(getSource()),
                 transposed(unfolding(*this, getResult(), getSource())));
}

void FoldOp::backpropagate(Adjoints &adjoints, Value gradient) {
  Axes axes = unfolding(*this, getResult(), getSource());
  adjoints.add(getSource(), sumTaps(adjoints.builder(gradient), axes));
}
