// Verifiers of pooling and resampling.

#include "Detail.h"
#include "Rules/Picking.h"
#include "Rules/Taps.h"

using namespace mlir;
using namespace ampc;

/// These bound the tables of taps, which the compiler builds in host memory.
static constexpr int64_t kLongestAxis = 1 << 24, kMostTaps = 1 << 26;

static LogicalResult verifyDistinctDims(Operation *op, ArrayRef<int64_t> dims) {
  for (auto [number, dim] : llvm::enumerate(dims)) {
    if (failed(verifyDim(op, dim, op->getOperand(0))))
      return failure();
    if (llvm::is_contained(dims.take_front(number), dim))
      return op->emitOpError("dimension ") << dim << " is named twice";
  }
  return success();
}

/// Checks that the result differs from the source only along `dims`.
static LogicalResult verifyAxes(Operation *op, ArrayRef<int64_t> dims) {
  Value source = op->getOperand(0), result = op->getResult(0);
  if (dims.empty())
    return op->emitOpError("expected at least one dimension");
  if (failed(verifyDistinctDims(op, dims)))
    return failure();
  Shape expected(shapeOf(source));
  for (int64_t dim : dims) {
    if (failed(verifyDim(op, dim, result)))
      return failure();
    for (int64_t length : {expected[dim], shapeOf(result)[dim]})
      if (length < 1 || length > kLongestAxis)
        return op->emitOpError("expected from 1 to ")
               << kLongestAxis << " positions along dimension " << dim
               << ", found " << length;
    expected[dim] = shapeOf(result)[dim];
  }
  return expectShape(op, "a result", result, expected);
}

static LogicalResult verifyCount(Operation *op, StringRef name, size_t count,
                                 size_t dims) {
  if (count == dims)
    return success();
  return op->emitOpError("expected ")
         << dims << " numbers in " << name << ", found " << count;
}

template <typename Op>
static LogicalResult verifySettings(Op op) {
  if (failed(verifyAxes(op, op.getDims())))
    return failure();
  using Setting = std::tuple<StringRef, std::optional<ArrayRef<int64_t>>, int>;
  for (auto [name, numbers, least] :
       {Setting{"window", op.getWindow(), 1},
        Setting{"strides", op.getStrides(), 1},
        Setting{"padding", op.getPadding(), 0},
        Setting{"dilation", op.getDilation(), 1}}) {
    if (!numbers)
      continue;
    if (!op.getWindow())
      return op.emitOpError("has ") << name << ", but no window";
    if (failed(verifyCount(op, name, numbers->size(), op.getDims().size())))
      return failure();
    for (int64_t number : *numbers)
      if (number < least || number > kLongestAxis)
        return op.emitOpError("expected ")
               << name << " from " << least << " to " << kLongestAxis
               << ", found " << number;
  }
  return success();
}

/// The last window may run past the padding, by less than a stride.
static LogicalResult verifyWindowCount(Operation *op, const Window &window,
                                       int64_t dim, int64_t length,
                                       int64_t count) {
  int64_t slack =
      length + window.padding - 1 - window.position(0, window.size - 1);
  int64_t whole = llvm::divideFloorSigned(slack, window.stride) + 1;
  if (count != whole &&
      count != llvm::divideCeilSigned(slack, window.stride) + 1)
    return op->emitOpError("expected ")
           << std::max<int64_t>(whole, 0) << " windows along dimension " << dim
           << ", found " << count;
  if (count * window.size > kMostTaps)
    return op->emitOpError("the windows along dimension ")
           << dim << " hold " << count * window.size
           << " elements in all, but the limit is " << kMostTaps;
  return success();
}

static bool holdsAnElement(const Window &window, int64_t number,
                           int64_t length) {
  int64_t start = std::min<int64_t>(window.position(number, 0), 0);
  int64_t first = llvm::divideCeilSigned(-start, window.dilation);
  return first < window.size && window.position(number, first) < length;
}

template <typename Op>
static LogicalResult verifyPool(Op op) {
  if (failed(verifySettings(op)))
    return failure();
  if (!op.getWindow())
    return success();
  for (auto [axis, dim] : llvm::enumerate(op.getDims())) {
    Window window = Window::of(op, axis);
    int64_t length = shapeOf(op.getSource())[dim], count = shapeOf(op)[dim];
    if (failed(verifyWindowCount(op, window, dim, length, count)))
      return failure();
    for (int64_t number : llvm::seq(count))
      if (!holdsAnElement(window, number, length))
        return op.emitOpError("window ") << number << " along dimension " << dim
                                         << " holds nothing but padding";
  }
  return success();
}

LogicalResult MaxPoolOp::verify() { return verifyPool(*this); }

LogicalResult ArgMaxPoolOp::verify() { return verifyPool(*this); }

LogicalResult AvgPoolOp::verify() {
  if (getDivisor() == 0U)
    return emitOpError("expected a divisor other than zero");
  return verifyPool(*this);
}

template <typename Op>
static LogicalResult verifyUnfolding(Op op, Value whole, Value windows) {
  if (!op.getWindow())
    return op.emitOpError("expected a window");
  if (failed(verifySettings(op)))
    return failure();
  for (auto [axis, dim] : llvm::enumerate(op.getDims())) {
    Window window = Window::of(op, axis);
    int64_t length = shapeOf(windows)[dim];
    if (length % window.size != 0)
      return op.emitOpError("expected whole windows of ")
             << window.size << " along dimension " << dim << ", found "
             << length << " positions";
    if (failed(verifyWindowCount(op, window, dim, shapeOf(whole)[dim],
                                 length / window.size)))
      return failure();
  }
  return success();
}

LogicalResult UnfoldOp::verify() {
  return verifyUnfolding(*this, getSource(), getResult());
}

LogicalResult FoldOp::verify() {
  return verifyUnfolding(*this, getResult(), getSource());
}

LogicalResult ResizeOp::verify() {
  if (failed(verifyAxes(*this, getDims())))
    return failure();
  if ((getAlignCorners() || getAntialias()) &&
      getSampling() != Sampling::Linear && getSampling() != Sampling::Cubic)
    return emitOpError("only linear and cubic sampling can align corners or "
                       "antialias");
  std::optional<ArrayRef<double>> scales = getScales();
  if (!scales)
    return success();
  if (failed(verifyCount(*this, "scales", scales->size(), getDims().size())))
    return failure();
  for (auto [dim, scale] : llvm::zip(getDims(), *scales)) {
    int64_t from = shapeOf(getSource())[dim], to = shapeOf(getResult())[dim];
    double excess = double(from) * scale - double(to);
    if (std::isnan(excess) || excess < -0.5 || excess > 1)
      return emitOpError("a scale of ")
             << scale << " does not make " << to << " positions of " << from;
  }
  return success();
}

LogicalResult ReflectPadOp::verify() {
  if (failed(verifyAxes(*this, getDims())) ||
      failed(
          verifyCount(*this, "before", getBefore().size(), getDims().size())))
    return failure();
  for (auto [dim, before] : llvm::zip(getDims(), getBefore())) {
    int64_t length = shapeOf(getSource())[dim];
    if (before >= length || before <= shapeOf(getResult())[dim] - 2 * length)
      return emitOpError("expected less padding than the ")
             << length << " positions along dimension " << dim;
  }
  return success();
}

LogicalResult ReverseOp::verify() {
  return verifyDistinctDims(*this, getDims());
}
