// The decompositions and gradients of resampling and mirroring. Sample points
// are worked out in f32, as PyTorch's are, so that both round them alike.

#include "Picking.h"
#include "Taps.h"
#include "ampc/Dialect/Rules/Adjoints.h"

#include <cmath>

using namespace mlir;
using namespace ampc;

static float triangle(float distance) {
  return std::max(1 - std::abs(distance), 0.0F);
}

/// Keys' cubic, whose slope at a distance of one is `a`.
static float cubic(float distance, float a) {
  float x = std::abs(distance);
  if (x <= 1)
    return ((a + 2) * x - (a + 3)) * x * x + 1;
  return x < 2 ? ((a * x - 5 * a) * x + 8 * a) * x - 4 * a : 0;
}

/// The distance between samples, in positions of the source.
static float stepOf(ResizeOp op, size_t number, const Axis &axis) {
  int64_t from = axis.sourceSize, to = axis.resultSize();
  if (op.getAlignCorners())
    return to > 1 ? float(from - 1) / float(to - 1) : 0;
  if (std::optional<ArrayRef<double>> scales = op.getScales())
    return float(1 / (*scales)[number]);
  return float(from) / float(to);
}

/// Widens the filter to the step, and cuts it off at the edges.
static void addAntialiased(Axis &axis, int64_t result, float step,
                           bool isCubic) {
  float stretch = std::max(step, 1.0F),
        reach = stretch * (isCubic ? 2.0F : 1.0F);
  float centre = step * (float(result) + 0.5F), total = 0;
  auto edge = [&](float at) {
    return std::clamp<int64_t>(std::lround(at), 0, axis.sourceSize);
  };
  for (int64_t position :
       llvm::seq(edge(centre - reach), edge(centre + reach))) {
    float distance = (float(position) + 0.5F - centre) / stretch;
    float weight = isCubic ? cubic(distance, -0.5F) : triangle(distance);
    axis.add(result, position, weight);
    total += weight;
  }
  for (Tap &tap : axis.taps[result])
    tap.weight /= total;
}

static void addSample(ResizeOp op, Axis &axis, int64_t result, float step) {
  auto add = [&](float position, float weight) {
    axis.add(result,
             std::clamp<int64_t>(int64_t(position), 0, axis.sourceSize - 1),
             weight);
  };
  float start = step * float(result), centre = step * (float(result) + 0.5F);
  float point = op.getAlignCorners() ? start : centre - 0.5F;
  float below = std::floor(point), fraction = point - below;
  switch (op.getSampling()) {
  case Sampling::Nearest:
    return add(start, 1);
  case Sampling::Nearest_Exact:
    return add(centre, 1);
  case Sampling::Linear:
    add(below, 1 - fraction);
    return add(below + 1, fraction);
  case Sampling::Cubic:
    for (float offset : {-1.0F, 0.0F, 1.0F, 2.0F})
      add(below + offset, cubic(fraction - offset, -0.75F));
  }
}

static Axes samplesOf(ResizeOp op) {
  Axes axes;
  for (auto [number, dim] : llvm::enumerate(op.getDims())) {
    Axis &axis =
        axes.emplace_back(dim, shapeOf(op.getSource())[dim], shapeOf(op)[dim]);
    float step = stepOf(op, number, axis);
    for (int64_t result : llvm::seq(axis.resultSize())) {
      if (axis.sourceSize == axis.resultSize())
        axis.add(result, result);
      else if (op.getAntialias())
        addAntialiased(axis, result, step, op.getSampling() == Sampling::Cubic);
      else
        addSample(op, axis, result, step);
    }
  }
  return axes;
}

Value ResizeOp::decompose(TensorBuilder &b) {
  return sumTaps(b(getSource()), samplesOf(*this));
}

void ResizeOp::backpropagate(Adjoints &adjoints, Value gradient) {
  adjoints.add(getSource(), sumTaps(adjoints.builder(gradient),
                                    transposed(samplesOf(*this))));
}

static Axes reflectionsOf(ReflectPadOp op) {
  Axes axes;
  for (auto [dim, before] : llvm::zip(op.getDims(), op.getBefore())) {
    int64_t last = shapeOf(op.getSource())[dim] - 1;
    Axis &axis = axes.emplace_back(dim, last + 1, shapeOf(op)[dim]);
    for (int64_t result : llvm::seq(axis.resultSize()))
      axis.add(result, last - std::abs(last - std::abs(result - before)));
  }
  return axes;
}

Value ReflectPadOp::decompose(TensorBuilder &b) {
  return sumTaps(b(getSource()), reflectionsOf(*this));
}

void ReflectPadOp::backpropagate(Adjoints &adjoints, Value gradient) {
  adjoints.add(getSource(), sumTaps(adjoints.builder(gradient).widened(),
                                    transposed(reflectionsOf(*this))));
}

Value ReverseOp::decompose(TensorBuilder &b) {
  Tensor x = b(getSource());
  for (int64_t dim : getDims()) {
    Tensor positions = b.iota(shapeOf(x), dim, b.getI64Type());
    x = gather(x, double(shapeOf(x)[dim] - 1) - positions, dim);
  }
  return x;
}

void ReverseOp::backpropagate(Adjoints &adjoints, Value gradient) {
  adjoints.add(getSource(),
               adjoints.builder.make<ReverseOp>(gradient, getDims()));
}
