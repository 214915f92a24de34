// Norms over any dimensions. As for the other layers, each rule builds the
// statistics that it needs, and CSE leaves one copy.

#include "Detail.h"
#include "ampc/Dialect/Rules/Adjoints.h"
#include "ampc/Dialect/Rules/PartialSums.h"

using namespace mlir;
using namespace ampc;

static LogicalResult verifyDims(Operation *op, ArrayRef<int64_t> dims) {
  int64_t rank = typeOf(op->getOperand(0)).getRank();
  if (llvm::all_of(dims, [&](int64_t dim) {
        return dim >= 0 && dim < rank && llvm::count(dims, dim) == 1;
      }))
    return success();
  return op->emitOpError("expected distinct dimensions below ")
         << rank << ", found [" << dims << "]";
}

static Shape collapsed(Value tensor, ArrayRef<int64_t> dims) {
  Shape shape(shapeOf(tensor));
  for (int64_t dim : dims)
    shape[dim] = 1;
  return shape;
}

template <typename Op>
static LogicalResult verifyMoment(Op op) {
  if (failed(verifyDims(op, op.getDims())))
    return failure();
  return expectShape(op, "a result", op.getResult(),
                     collapsed(op.getSource(), op.getDims()));
}

LogicalResult MeanOp::verify() { return verifyMoment(*this); }
LogicalResult VarianceOp::verify() { return verifyMoment(*this); }

LogicalResult NormalizeOp::verify() {
  if (!llvm::equal(
          shapeOf(getScale()), shapeOf(getSource()),
          [](int64_t own, int64_t full) { return own == 1 || own == full; }))
    return emitOpError("expected a scale that has the rank of [")
           << shapeOf(getSource()) << "] and broadcasts to it, found ["
           << shapeOf(getScale()) << "]";
  return verifyDims(*this, getDims());
}

static double countOver(Value tensor, ArrayRef<int64_t> dims) {
  int64_t count = 1;
  for (int64_t dim : dims)
    count *= shapeOf(tensor)[dim];
  return double(count);
}

/// Sums along rows, wherever the dimensions lie. That suits a small tensor,
/// since the arithmetic on the sums can then join their kernel.
static Tensor sumAlongRows(Tensor x, ArrayRef<int64_t> dims) {
  Shape order;
  for (bool isSummed : {false, true})
    for (int64_t dim : llvm::seq(typeOf(x).getRank()))
      if (llvm::is_contained(dims, dim) == isSummed)
        order.push_back(dim);
  Shape kept = collapsed(x, dims);
  int64_t rows = llvm::product_of(kept);
  return x.transpose(order)
      .reshape({rows, sizeOf(x) / rows})
      .reduce(Combiner::Sum, {1})
      .reshape(kept);
}

/// A sum that keeps its dimensions, and reads a large tensor in order.
static Tensor sumOver(Tensor x, ArrayRef<int64_t> dims) {
  Run run(shapeOf(x), dims);
  return sumAlongRows(run.isAcrossRows() ? sumBlocks(x, run) : x, dims);
}

namespace {
/// The variance is the mean square distance from a guess at the mean, less the
/// square of that guess's error. With a good guess, little cancels.
struct Moments {
  Moments(Tensor x, ArrayRef<int64_t> dims) {
    Tensor sample = sampleOf(x, Run(shapeOf(x), dims));
    Tensor guess = sumAlongRows(sample, dims) / countOver(sample, dims);
    Tensor distance = x - guess;
    Tensor sum = sumOver(distance, dims);
    Tensor squares = sumOver(distance * distance, dims);
    Tensor error = sum / countOver(x, dims);
    mean = guess + error;
    variance = maximum(squares / countOver(x, dims) - error * error, 0);
  }

  /// Evenly spaced positions of a run that is costly to read twice.
  static Tensor sampleOf(Tensor x, const Run &run) {
    constexpr int64_t kSamples = 16;
    if (!run.isAcrossRows() || run.length <= kSamples)
      return x;
    // An odd step less often stays in one column of an image.
    int64_t step = (run.length / kSamples - 1) | 1;
    return x.reshape({run.outer, run.length, run.inner})
        .slice(1, 0, kSamples * step)
        .reshape({run.outer, kSamples, step, run.inner})
        .slice(2, step / 2, 1)
        .reshape(run.resized(kSamples));
  }

  Tensor inverseDeviation(const APFloat &eps) const {
    return (variance + eps.convertToDouble()).apply<math::RsqrtOp>();
  }

  Tensor mean, variance;
};
} // namespace

Value MeanOp::decompose(TensorBuilder &b) {
  return Moments(b(getSource()), getDims()).mean;
}

void MeanOp::backpropagate(Adjoints &adjoints, Value gradient) {
  Tensor contribution =
      adjoints.builder(gradient) / countOver(getSource(), getDims());
  adjoints.add(getSource(), contribution.broadcast(shapeOf(getSource())));
}

Value VarianceOp::decompose(TensorBuilder &b) {
  return Moments(b(getSource()), getDims()).variance;
}

void VarianceOp::backpropagate(Adjoints &adjoints, Value gradient) {
  Tensor x = adjoints.builder(getSource()), g = adjoints.builder(gradient);
  adjoints.add(getSource(), (x - Moments(x, getDims()).mean) *
                                (g * (2 / countOver(x, getDims()))));
}

Value NormalizeOp::decompose(TensorBuilder &b) {
  Moments moments(b(getSource()), getDims());
  Tensor factor = moments.inverseDeviation(getEps()) * b(getScale());
  return (b(getSource()) - moments.mean) * factor + b(getShift());
}

/// All four sums follow from two, over the dimensions along which neither the
/// statistics nor the scale vary.
void NormalizeOp::backpropagate(Adjoints &adjoints, Value gradient) {
  TensorBuilder &b = adjoints.builder;
  Tensor x = b(getSource()), g = b(gradient), scale = b(getScale());
  Shape shared, common;
  for (auto [dim, size] : llvm::enumerate(shapeOf(scale))) {
    if (size > 1)
      continue;
    shared.push_back(int64_t(dim));
    if (llvm::is_contained(getDims(), int64_t(dim)))
      common.push_back(int64_t(dim));
  }
  Moments moments(x, getDims());
  Tensor inverse = moments.inverseDeviation(getEps());
  Tensor centered = x - moments.mean;
  Tensor plain = sumOver(g, common);
  Tensor weighted = sumOver(g * centered, common) * inverse;
  auto total = [&](Tensor sums) {
    return sums.reduce(Combiner::Sum, shared).reshape(shapeOf(scale));
  };
  adjoints.add(getShift(), total(plain));
  adjoints.add(getScale(), total(weighted));

  auto average = [&](Tensor sums) {
    return sumAlongRows(sums * scale, getDims()) / countOver(x, getDims()) *
           inverse;
  };
  adjoints.add(getSource(), g * (inverse * scale) - average(plain) -
                                centered * (average(weighted) * inverse));
}
