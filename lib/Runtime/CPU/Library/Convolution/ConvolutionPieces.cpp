#include "ConvolutionPieces.h"
#include "Library/Matmul/Blocking.h"
#include "ampc/Runtime/Convolution.h"

namespace ampc::runtime::cpu {
namespace {

using enum ConvolutionShape::Direction;

/// The f32 input and output of a piece should stay in the L2 cache.
constexpr int64_t kPieceBytes = 512 << 10;
/// A piece reads or writes all of its weights, so it needs at least this many
/// output positions to repay that.
constexpr int64_t kMinPositions = 256, kMinGradientPositions = 1024;
/// Bands need more primitives than whole images do, so an image is kept whole
/// up to this many times the size of a piece.
constexpr int64_t kImageSlack = 16;
constexpr int64_t kChannelUnit = 64, kGroupUnit = 16;
constexpr double kMinWorkerMultiplyAdds = 1e6;

/// A part of an axis, and the padding before it.
struct Band {
  Range input, output;
  int64_t padding;
};

/// The whole axis as one band. oneDNN accepts unread inputs at the end only if
/// they are fewer than the stride, so any more are cut off.
Band wholeAxis(const ConvolutionAxis &axis) {
  int64_t after = paddingAfter(axis);
  return {{0, after + axis.stride > 0 ? axis.input : axis.input + after},
          {0, axis.output},
          axis.padding};
}

/// The band that computes the outputs from `begin` to `end`. For an input's
/// gradient, the band computes the inputs from the start of window `begin` to
/// the start of window `end`.
Band bandOf(const ConvolutionAxis &axis, ConvolutionShape::Direction direction,
            int64_t begin, int64_t end) {
  auto start = [&](int64_t output) {
    return output * axis.stride - axis.padding;
  };
  int64_t first = std::max<int64_t>(start(begin), 0);
  int64_t last = wholeAxis(axis).input.size;
  if (end < axis.output)
    last = direction == InputGradient ? start(end)
                                      : start(end - 1) + extentOf(axis);
  if (direction == InputGradient)
    begin = std::max<int64_t>(begin - (extentOf(axis) - 1) / axis.stride, 0);
  return {{first, last - first}, {begin, end - begin}, first - start(begin)};
}

/// Up to `count` bands, each longer than the kernel and than the padding.
std::vector<Band> cutAxis(const ConvolutionAxis &axis,
                          ConvolutionShape::Direction direction,
                          int64_t count) {
  int64_t reach = std::max({extentOf(axis), axis.padding, paddingAfter(axis)});
  int64_t length = std::max(axis.output / count, 2 * reach);
  count = std::max<int64_t>(axis.output / length, 1);
  std::vector<Band> bands;
  bands.reserve(count);
  for (int64_t i = 0; i < count; ++i)
    bands.push_back(bandOf(axis, direction, i * length,
                           i + 1 < count ? (i + 1) * length : axis.output));
  return bands;
}

/// Cuts the batch into runs of up to `most` images. Equal runs share a
/// primitive, so a smaller run that divides the batch is preferred.
Axis cutBatch(int64_t batch, int64_t most) {
  most = std::clamp<int64_t>(most, 1, batch);
  for (int64_t images = most; 2 * images > most; --images)
    if (batch % images == 0)
      return {batch, images};
  return {batch, ceilDiv(batch, ceilDiv(batch, most))};
}

struct Slice {
  int64_t groups;
  Range inputs, outputs;
  WeightSlice weight;
};

/// Cuts the groups if there are several, and otherwise the result's channels.
std::vector<Slice> cutChannels(const ConvolutionShape &shape, int64_t count) {
  bool grouped = shape.groups > 1;
  bool cutsInputs = grouped || shape.direction == InputGradient;
  bool cutsOutputs = grouped || !cutsInputs;
  int64_t size = grouped      ? shape.groups
                 : cutsInputs ? shape.inputChannels
                              : shape.outputChannels;
  Axis axis{size,
            roundUp(ceilDiv(size, count), grouped ? kGroupUnit : kChannelUnit)};
  int64_t taps = volumeOf(shape, &ConvolutionAxis::kernel);

  std::vector<Slice> slices;
  for (int64_t i = 0; i < axis.blocks(); ++i) {
    auto part = [&](bool isCut, int64_t channels) -> Range {
      if (!isCut)
        return {0, channels};
      return {channels / size * axis.begin(i),
              channels / size * axis.length(i)};
    };
    Range inputs = part(cutsInputs, shape.inputChannels);
    Range outputs = part(cutsOutputs, shape.outputChannels);
    slices.push_back(
        {grouped ? axis.length(i) : 1,
         inputs,
         outputs,
         {{outputs.begin * taps, outputs.size * taps},
          grouped ? Range{0, shape.inputChannels / shape.groups} : inputs}});
  }
  return slices;
}

ConvolutionPiece makePiece(const ConvolutionShape &shape, const Slice &slice,
                           Range images, const Band &first) {
  ConvolutionPiece piece{shape, {}, {}};
  piece.shape.batch = images.size;
  piece.shape.groups = slice.groups;
  piece.shape.inputChannels = slice.inputs.size;
  piece.shape.outputChannels = slice.outputs.size;
  piece.input.front() = piece.output.front() = images;
  piece.input.back() = slice.inputs;
  piece.output.back() = slice.outputs;
  for (size_t i = 0; i < shape.axes.size(); ++i) {
    Band band = i == 0 ? first : wholeAxis(shape.axes[i]);
    piece.input[4 - shape.axes.size() + i] = band.input;
    piece.output[4 - shape.axes.size() + i] = band.output;
    piece.shape.axes[i].input = band.input.size;
    piece.shape.axes[i].output = band.output.size;
    piece.shape.axes[i].padding = band.padding;
  }
  return piece;
}

Box wholeTensor(const ConvolutionShape &shape, int64_t ConvolutionAxis::*size,
                int64_t channels) {
  auto [depth, height, width] = threeAxes(shape);
  return {{{0, shape.batch},
           {0, depth.*size},
           {0, height.*size},
           {0, width.*size},
           {0, channels}}};
}

} // namespace

ConvolutionPieces cutConvolution(const ConvolutionShape &shape, int workers) {
  ConvolutionPieces cut;
  cut.input = wholeTensor(shape, &ConvolutionAxis::input, shape.inputChannels);
  cut.output =
      wholeTensor(shape, &ConvolutionAxis::output, shape.outputChannels);
  for (const ConvolutionAxis &axis : shape.axes) {
    if (axis.input + paddingAfter(axis) <= 0)
      return cut;
    cut.skipsInput |= wholeAxis(axis).input.size < axis.input;
  }
  cut.workers = int(std::clamp<double>(
      multiplyAddsOf(shape) / kMinWorkerMultiplyAdds, 1, workers));

  // Threads split the positions as long as each gets enough, and split the
  // channels beyond that.
  int64_t perImage = volumeOf(shape, &ConvolutionAxis::output);
  int64_t positions = shape.batch * perImage;
  int64_t fewest =
      shape.direction == WeightGradient ? kMinGradientPositions : kMinPositions;
  int64_t sliceCount =
      ceilDiv(cut.workers, std::max<int64_t>(positions / fewest, 1));
  // With few positions the weight is larger than the images, so it is cut into
  // slices that fit the cache.
  if (positions <= fewest)
    sliceCount = std::max(
        sliceCount,
        ceilDiv(weightElements(shape) * int64_t(sizeof(float)), kPieceBytes));
  std::vector<Slice> slices = cutChannels(shape, sliceCount);
  int64_t parts = ceilDiv(cut.workers, slices.size());

  int64_t imageBytes =
      int64_t(sizeof(float)) *
      (volumeOf(shape, &ConvolutionAxis::input) * slices[0].inputs.size +
       perImage * slices[0].outputs.size);
  int64_t cached = std::max(kPieceBytes * perImage / imageBytes, fewest);
  int64_t bandCount = std::max(ceilDiv(parts, shape.batch),
                               ceilDiv(perImage, kImageSlack * cached));
  Axis images =
      cutBatch(shape.batch, std::min(cached / perImage, shape.batch / parts));
  std::vector<Band> bands = cutAxis(shape.axes[0], shape.direction, bandCount);

  for (const Slice &slice : slices) {
    cut.slices.push_back(slice.weight);
    for (int64_t i = 0; i < images.blocks(); ++i)
      for (const Band &band : bands)
        cut.pieces.push_back(
            makePiece(shape, slice, {images.begin(i), images.length(i)}, band));
  }
  return cut;
}

} // namespace ampc::runtime::cpu
