// A convolution as integer products with its patches. A patch is what one
// output position reads: a row with a column for each tap of each input
// channel. Only one block of the patches exists at a time.

#include "ConvolutionCall.h"
#include "Library/Matmul/Blocking.h"
#include "Library/Matmul/IntegerProduct.h"
#include "ampc/Runtime/Convolution.h"

namespace ampc::runtime::cpu {
namespace {

using enum ConvolutionShape::Direction;

constexpr int64_t kBf16Bytes = 2, kFloatBytes = sizeof(float);
/// A block of patches, and its quantized copy, stay in the L2 cache.
constexpr int64_t kMostLines = 256, kGradientBytes = 256 << 10;

Axis blocksOf(int64_t size, int64_t most) {
  return divide(size, ceilDiv(size, most), kLanes);
}

/// The product that computes the result of the shape's direction.
ProductSizes productOf(const ConvolutionShape &shape) {
  int64_t positions = shape.batch * volumeOf(shape, &ConvolutionAxis::output);
  int64_t outputs = shape.outputChannels;
  int64_t columns = weightElements(shape) / outputs;
  if (shape.direction == Output)
    return {positions, outputs, columns};
  if (shape.direction == InputGradient)
    return {positions, columns, outputs};
  return {outputs, columns, positions};
}

/// Some rows and columns of the patches.
struct Block {
  int64_t top, rows, left, columns;
};

class Patches {
public:
  explicit Patches(const ConvolutionShape &shape)
      : axes(threeAxes(shape)), channels(shape.inputChannels) {}

  /// Returns the block, which it copies into `buffer`.
  Matrix gather(const std::byte *input, Block block, std::byte *buffer) const {
    Matrix patches{buffer, AMPC_BF16, block.columns};
    std::memset(buffer, 0, block.rows * block.columns * kBf16Bytes);
    forEachRun(block, [&](int64_t row, int64_t column, int64_t element,
                          int64_t length) {
      std::memcpy(patches.at(row, column), input + element * kBf16Bytes,
                  length * kBf16Bytes);
    });
    return patches;
  }

  /// Adds the block's gradient to that of the input.
  void scatter(Matrix gradient, Block block, std::byte *input) const {
    forEachRun(block, [&](int64_t row, int64_t column, int64_t element,
                          int64_t length) {
      addTo(input + element * kFloatBytes, gradient.at(row, column), length);
    });
  }

private:
  /// Calls `visit(row, column, element, length)` for each run of the block that
  /// lies contiguously in the input, from `element` on. Padding is in no run.
  void forEachRun(Block block, auto visit) const {
    const auto &[depth, height, width] = axes;
    // A line of taps is those along the last axis.
    int64_t lineColumns = width.kernel * channels;
    int64_t right = block.left + block.columns;
    int64_t tapsInRun = width.dilation == 1 ? width.kernel : 1;
    for (int64_t line = block.left / lineColumns; line * lineColumns < right;
         ++line) {
      int64_t zTap = line / height.kernel, yTap = line % height.kernel;
      for (int64_t row = 0; row < block.rows;) {
        int64_t position = block.top + row, x = position % width.output;
        int64_t end = std::min(block.rows, row + width.output - x);
        position /= width.output;
        int64_t y = inputOf(height, position % height.output, yTap);
        position /= height.output;
        int64_t z = inputOf(depth, position % depth.output, zTap);
        int64_t image = position / depth.output;
        if (y < 0 || y >= height.input || z < 0 || z >= depth.input)
          row = end;
        int64_t start =
            ((image * depth.input + z) * height.input + y) * width.input;
        for (; row < end; ++row, ++x) {
          for (int64_t tap = 0; tap < width.kernel; tap += tapsInRun) {
            int64_t at = inputOf(width, x, tap);
            int64_t column = line * lineColumns + tap * channels;
            int64_t first =
                std::max({column, column - at * channels, block.left});
            int64_t last = std::min(
                column + std::min(tapsInRun, width.input - at) * channels,
                right);
            if (first < last)
              visit(row, first - block.left,
                    (start + at) * channels + first - column, last - first);
          }
        }
      }
    }
  }

  static int64_t inputOf(const ConvolutionAxis &axis, int64_t output,
                         int64_t tap) {
    return output * axis.stride + tap * axis.dilation - axis.padding;
  }

  std::array<ConvolutionAxis, 3> axes;
  int64_t channels;
};

class IntegerCall : public ConvolutionCall {
public:
  ampc_type type() const final { return AMPC_BF16; }
  int64_t scratchBytes() const final { return scratch.bytes; }
  bool packsLike(const ConvolutionCall &call) const final {
    const auto *other = dynamic_cast<const IntegerCall *>(&call);
    return other && other->sizes.n == sizes.n && other->sizes.k == sizes.k;
  }

protected:
  IntegerCall(const ConvolutionShape &shape, int64_t mostRows)
      : patches(shape), sizes(productOf(shape)),
        rows(blocksOf(sizes.m, mostRows)),
        depth(blocksOf(sizes.k, QuantizedLines::kMostDepth)) {
    scratch.add(IntegerProduct::scratchBytes(rows.block, depth.block));
  }

  Patches patches;
  ProductSizes sizes;
  Axis rows, depth;
  /// It starts with that of an `IntegerProduct`.
  ScratchLayout scratch;
};

/// The weight is the right operand. Packed, it is quantized for each block of
/// the depth, and then follows in bf16 for the parts that fall back to f32.
class ActivationCall : public IntegerCall {
public:
  int64_t packedBytes() const final { return plainOffset + plainBytes; }

  void reorder(Worker, const std::byte *from, std::byte *to) const final {
    std::memcpy(to + plainOffset, from, plainBytes);
    for (int64_t step = 0; step < depth.blocks(); ++step)
      weightOf(to, step).quantize();
  }

protected:
  ActivationCall(const ConvolutionShape &shape, int64_t mostRows)
      : IntegerCall(shape, mostRows), isForward(shape.direction == Output) {}

  QuantizedLines weightOf(std::byte *packed, int64_t step) const {
    Matrix plain{packed + plainOffset, AMPC_BF16,
                 isForward ? sizes.k : sizes.n};
    return {(isForward ? plain.transposed() : plain).from(depth.begin(step)),
            depth.length(step), sizes.n,
            packed + step * QuantizedLines::bytes(depth.block, sizes.n)};
  }

private:
  bool isForward;
  int64_t plainOffset =
      depth.blocks() * QuantizedLines::bytes(depth.block, sizes.n);
  int64_t plainBytes = sizes.n * sizes.k * kBf16Bytes;
};

class OutputCall final : public ActivationCall {
public:
  explicit OutputCall(const ConvolutionShape &shape)
      : ActivationCall(shape, kMostLines) {}

  void run(Worker worker, std::byte *input, std::byte *packed,
           std::byte *output) const override {
    for (int64_t down = 0; down < rows.blocks(); ++down) {
      for (int64_t step = 0; step < depth.blocks(); ++step) {
        Block block{rows.begin(down), rows.length(down), depth.begin(step),
                    depth.length(step)};
        IntegerProduct(
            patches.gather(input, block, worker.scratch + blockOffset),
            block.rows, block.columns, worker.scratch)
            .multiply(weightOf(packed, step),
                      Matrix{output, AMPC_F32, sizes.n}.from(block.top),
                      /*accumulates=*/step > 0);
      }
    }
  }

private:
  int64_t blockOffset = scratch.add(rows.block * depth.block * kBf16Bytes);
};

class InputGradientCall final : public ActivationCall {
public:
  explicit InputGradientCall(const ConvolutionShape &shape)
      : ActivationCall(
            shape, std::clamp(kGradientBytes / kFloatBytes / productOf(shape).n,
                              4 * kLanes, kMostLines)),
        inputBytes(shape.batch * volumeOf(shape, &ConvolutionAxis::input) *
                   shape.inputChannels * kFloatBytes) {}

  void run(Worker worker, std::byte *input, std::byte *packed,
           std::byte *output) const override {
    std::memset(input, 0, inputBytes);
    Matrix gradient{worker.scratch + blockOffset, AMPC_F32, sizes.n};
    for (int64_t down = 0; down < rows.blocks(); ++down) {
      Block block{rows.begin(down), rows.length(down), 0, sizes.n};
      for (int64_t step = 0; step < depth.blocks(); ++step)
        IntegerProduct(Matrix{output, AMPC_BF16, sizes.k}.from(
                           block.top, depth.begin(step)),
                       block.rows, depth.length(step), worker.scratch)
            .multiply(weightOf(packed, step), gradient,
                      /*accumulates=*/step > 0);
      patches.scatter(gradient, block, input);
    }
  }

private:
  int64_t inputBytes;
  int64_t blockOffset = scratch.add(rows.block * sizes.n * kFloatBytes);
};

/// The packed gradient is the plain one.
class WeightGradientCall final : public IntegerCall {
public:
  explicit WeightGradientCall(const ConvolutionShape &shape)
      : IntegerCall(shape, IntegerProduct::kMostRows) {}

  int64_t packedBytes() const override {
    return sizes.m * sizes.n * kFloatBytes;
  }

  void reorder(Worker, const std::byte *from, std::byte *to) const override {
    std::memcpy(to, from, packedBytes());
  }

  void run(Worker worker, std::byte *input, std::byte *packed,
           std::byte *output) const override {
    Matrix gradient = Matrix{output, AMPC_BF16, sizes.m}.transposed();
    Matrix result{packed, AMPC_F32, sizes.n};
    for (int64_t down = 0; down < rows.blocks(); ++down) {
      for (int64_t step = 0; step < depth.blocks(); ++step) {
        IntegerProduct product(
            gradient.from(rows.begin(down), depth.begin(step)),
            rows.length(down), depth.length(step), worker.scratch);
        for (int64_t strip = 0; strip < strips.blocks(); ++strip) {
          Block block{depth.begin(step), depth.length(step),
                      strips.begin(strip), strips.length(strip)};
          QuantizedLines lines(
              patches.gather(input, block, worker.scratch + blockOffset),
              block.rows, block.columns, worker.scratch + linesOffset);
          lines.quantize();
          product.multiply(lines, result.from(rows.begin(down), block.left),
                           /*accumulates=*/step > 0);
        }
      }
    }
  }

private:
  Axis strips = blocksOf(sizes.n, kMostLines);
  int64_t blockOffset = scratch.add(depth.block * strips.block * kBf16Bytes);
  int64_t linesOffset =
      scratch.add(QuantizedLines::bytes(depth.block, strips.block));
};

/// The output channels must repay the copying and quantizing of each patch.
/// Fewer do with a stride, which slows oneDNN down.
bool repaysPatches(const ConvolutionShape &shape) {
  constexpr int64_t kFewestOutputs = 96, kFewestStridedOutputs = 64,
                    kFewestStridedInputs = 32;
  return shape.outputChannels >= kFewestOutputs ||
         (volumeOf(shape, &ConvolutionAxis::stride) > 1 &&
          shape.outputChannels >= kFewestStridedOutputs &&
          (shape.inputChannels >= kFewestStridedInputs ||
           shape.direction == InputGradient));
}

} // namespace

std::unique_ptr<ConvolutionCall>
prepareIntegerCall(const ConvolutionShape &shape) {
  if (shape.groups > 1 || !repaysPatches(shape) ||
      !gainsFromIntegers(shape.type, productOf(shape)))
    return nullptr;
  if (shape.direction == Output)
    return std::make_unique<OutputCall>(shape);
  if (shape.direction == InputGradient)
    return std::make_unique<InputGradientCall>(shape);
  return std::make_unique<WeightGradientCall>(shape);
}

} // namespace ampc::runtime::cpu
