// Convolutions of 3 or 3 by 3 taps with a half or a quarter of the products.
//
// Only 16-bit operands take this path. They have to be widened anyway, and
// their rounding is hundreds of times the error that the transforms add. Tiles
// are processed in rounds. All threads transform a round's tiles into shared
// planes, one matrix for each point of a tile. Then each task multiplies at
// every point, for one vector of the result's channels.

#include "Library/Matmul/Blocking.h"
#include "Library/Matmul/RegisterProduct.h"
#include "WinogradTiles.h"
#include "ampc/Runtime/Convolution.h"

namespace ampc::runtime::cpu {
namespace {

using namespace winograd;
using enum ConvolutionShape::Direction;

/// A round's planes should stay in the last-level cache, and a task's in L2.
constexpr int64_t kRoundBytes = 4 << 20, kTaskBytes = 224 << 10;
constexpr int64_t kFewestRoundTiles = 96, kMostRoundTiles = 256;

/// The number of tiles along an axis. With dilation, the outputs of one tile
/// lie `dilation` apart, so that many tiles interleave.
int64_t tilesAlong(const ConvolutionAxis &axis) {
  return axis.dilation * ceilDiv(ceilDiv(axis.output, axis.dilation), kOutputs);
}

/// An input's gradient is a convolution too, with the taps in reverse.
std::vector<ConvolutionAxis> tiledAxes(const ConvolutionShape &shape) {
  std::vector<ConvolutionAxis> axes = shape.axes;
  for (ConvolutionAxis &axis : axes) {
    if (shape.direction != InputGradient)
      break;
    std::swap(axis.input, axis.output);
    axis.padding = extentOf(axis) - 1 - axis.padding;
  }
  return axes;
}

int64_t countTiles(const ConvolutionShape &shape) {
  int64_t tiles = shape.batch;
  for (const ConvolutionAxis &axis : tiledAxes(shape))
    tiles *= tilesAlong(axis);
  return tiles;
}

int64_t countPoints(const ConvolutionShape &shape) {
  return shape.axes.size() == 1 ? kPoints : kPoints * kPoints;
}

Axis evenBlocks(int64_t size, int64_t most, int64_t unit) {
  return {size, roundUp(ceilDiv(size, ceilDiv(size, most)), unit)};
}

/// Planes in scratch memory. Rows and planes take an odd number of cache lines,
/// which spreads them over the cache's sets.
struct PlaneBuffer {
  PlaneBuffer(ScratchLayout &layout, int64_t planes, int64_t rows,
              int64_t columns)
      : rowStride(roundUp(columns, kLanes) | kLanes),
        planeStride((rows | 1) * rowStride),
        offset(layout.add(planes * planeStride * int64_t(sizeof(float)))) {}

  Planes in(std::byte *memory) const {
    return {reinterpret_cast<float *>(memory + offset), rowStride, planeStride};
  }

  int64_t rowStride, planeStride, offset;
};

Matrix matrixOf(Planes planes, int64_t point) {
  return {reinterpret_cast<std::byte *>(planes.at(point)), AMPC_F32,
          planes.rowStride};
}

class WinogradOperation : public Operation {
public:
  size_t workspaceBytes() const override {
    return shared.bytes + workers * scratch.bytes;
  }
  bool isParallel() const override { return workers > 1; }

protected:
  /// The shared planes have `channels` columns in all.
  WinogradOperation(const Convolution &convolution, int workers,
                    int64_t channels)
      : convolution(convolution), axes(tiledAxes(convolution)),
        axisCount(int(axes.size())), workers(workers),
        points(countPoints(convolution)),
        taps(volumeOf(convolution, &ConvolutionAxis::kernel)),
        rounds(evenBlocks(
            countTiles(convolution),
            std::clamp(kRoundBytes / (points * channels * kFloatBytes),
                       kFewestRoundTiles, kMostRoundTiles),
            1)),
        taskRows(kTaskBytes / (points * kLanes * kFloatBytes)) {}

  Window windowOf(int64_t tile, bool ofInput) const {
    Window window{};
    int64_t stride = 1;
    for (size_t i = axes.size(); i-- > 0; tile /= tilesAlong(axes[i])) {
      const ConvolutionAxis &axis = axes[i];
      int64_t index = tile % tilesAlong(axis);
      int64_t size = ofInput ? axis.input : axis.output;
      int64_t position = index / axis.dilation * axis.dilation * kOutputs +
                         index % axis.dilation - (ofInput ? axis.padding : 0);
      for (int64_t &row : i + 1 == axes.size() ? window.inner : window.outer) {
        row = position >= 0 && position < size ? position * stride : -1;
        position += axis.dilation;
      }
      stride *= size;
    }
    for (int64_t &row : window.outer)
      row += row < 0 ? 0 : tile * stride;
    return window;
  }

  /// Calls `body(tile, row)`, where `row` counts within the round.
  void forEachTile(const Frame &frame, int64_t round, auto body) const {
    constexpr int64_t kTilesPerTask = 4;
    Axis tasks{rounds.length(round), kTilesPerTask};
    frame.team.forEachTask(tasks.blocks(), workers, [&](int64_t task, int) {
      int64_t first = tasks.begin(task);
      for (int64_t row = first; row < first + tasks.length(task); ++row)
        body(rounds.begin(round) + row, row);
    });
  }

  std::byte *scratchOf(const Frame &frame, int worker) const {
    return frame.workspace + shared.bytes + worker * scratch.bytes;
  }

  static constexpr int64_t kFloatBytes = sizeof(float);

  const Convolution &convolution;
  std::vector<ConvolutionAxis> axes;
  int axisCount, workers;
  int64_t points, taps;
  Axis rounds;
  /// The most rows of a task's own planes.
  int64_t taskRows;
  ScratchLayout shared, scratch;
};

/// Computes the output or the input's gradient. A task transforms the weights
/// that it needs as it goes. A wide layer's transformed weights would not fit
/// the cache, and would take longer to read back than to make again.
class ActivationOperation final : public WinogradOperation {
public:
  ActivationOperation(const Convolution &convolution, int workers)
      : WinogradOperation(convolution, workers,
                          convolution.direction == Output
                              ? convolution.inputChannels
                              : convolution.outputChannels) {}

  void run(const Frame &frame) override {
    Matrix source{frame[isForward ? convolution.input : convolution.output],
                  convolution.type, depth.size};
    Planes inputs = inputBuffer.in(frame.workspace);
    for (int64_t round = 0; round < rounds.blocks(); ++round) {
      forEachTile(frame, round, [&](int64_t tile, int64_t row) {
        transformInputs(axisCount, source, windowOf(tile, /*ofInput=*/true),
                        depth.size, inputs.from(row));
      });
      Axis rows{rounds.length(round), blockRows};
      frame.team.forEachTask(
          rows.blocks() * columns.blocks(), workers,
          [&](int64_t task, int worker) {
            int64_t block = task / columns.blocks(), first = rows.begin(block);
            compute(frame, scratchOf(frame, worker), inputs.from(first),
                    rounds.begin(round) + first, rows.length(block),
                    task % columns.blocks());
          });
    }
  }

private:
  void gatherTaps(const Frame &frame, int64_t step, int64_t panel,
                  Planes to) const {
    int64_t width = convolution.inputChannels;
    Matrix weight{frame[convolution.weight], convolution.type, taps * width};
    for (int64_t tap = 0; tap < taps; ++tap) {
      Matrix from = weight.from(0, (isForward ? tap : taps - 1 - tap) * width);
      if (isForward)
        from = from.transposed();
      copyMatrix(from.from(depth.begin(step), columns.begin(panel)),
                 matrixOf(to, tap), depth.length(step), columns.length(panel));
    }
  }

  void compute(const Frame &frame, std::byte *own, Planes inputs,
               int64_t firstTile, int64_t tiles, int64_t panel) const {
    Planes weights = weightBuffer.in(own), sums = sumBuffer.in(own);
    for (int64_t step = 0; step < depth.blocks(); ++step) {
      gatherTaps(frame, step, panel, tapBuffer.in(own));
      transformWeights(axisCount, tapBuffer.in(own), depth.length(step),
                       weights);
      for (int64_t point = 0; point < points; ++point)
        multiplyInRegisters(matrixOf(inputs.from(0, depth.begin(step)), point),
                            {weights.at(point), weights.rowStride, 0},
                            matrixOf(sums, point),
                            {tiles, kLanes, depth.length(step)}, step > 0);
    }
    Matrix result{frame[isForward ? convolution.output : convolution.input],
                  convolution.resultType, columns.size};
    for (int64_t row = 0; row < tiles; ++row)
      recoverOutputs(axisCount, sums.from(row),
                     windowOf(firstTile + row, /*ofInput=*/false),
                     columns.length(panel),
                     result.from(0, columns.begin(panel)));
  }

  bool isForward = convolution.direction == Output;
  Axis depth = evenBlocks(isForward ? convolution.inputChannels
                                    : convolution.outputChannels,
                          axisCount == 1 ? 256 : 64, kLanes);
  Axis columns{isForward ? convolution.outputChannels
                         : convolution.inputChannels,
               kLanes};
  int64_t blockRows = evenBlocks(rounds.block, taskRows, 1).block;
  PlaneBuffer inputBuffer{shared, points, rounds.block, depth.size};
  PlaneBuffer tapBuffer{scratch, taps, depth.block, kLanes};
  PlaneBuffer weightBuffer{scratch, points, depth.block, kLanes};
  PlaneBuffer sumBuffer{scratch, points, blockRows, kLanes};
};

/// Each round adds to the result, so the order of the sum is that of the tiles.
class WeightGradientOperation final : public WinogradOperation {
public:
  WeightGradientOperation(const Convolution &convolution, int workers)
      : WinogradOperation(convolution, workers,
                          convolution.inputChannels +
                              convolution.outputChannels) {}

  void run(const Frame &frame) override {
    Matrix input{frame[convolution.input], convolution.type, columns.size};
    Matrix output{frame[convolution.output], convolution.type, rows.size};
    for (int64_t round = 0; round < rounds.blocks(); ++round) {
      forEachTile(frame, round, [&](int64_t tile, int64_t row) {
        transformInputs(axisCount, input, windowOf(tile, /*ofInput=*/true),
                        columns.size,
                        inputBuffer.in(frame.workspace).from(row));
        transformOutputGradients(axisCount, output,
                                 windowOf(tile, /*ofInput=*/false), rows.size,
                                 outputBuffer.in(frame.workspace).from(row));
      });
      frame.team.forEachTask(rows.blocks() * columns.blocks(), workers,
                             [&](int64_t task, int worker) {
                               compute(frame, scratchOf(frame, worker), round,
                                       task / columns.blocks(),
                                       task % columns.blocks());
                             });
    }
  }

private:
  void compute(const Frame &frame, std::byte *own, int64_t round, int64_t block,
               int64_t panel) const {
    Planes inputs =
        inputBuffer.in(frame.workspace).from(0, columns.begin(panel));
    Planes outputs =
        outputBuffer.in(frame.workspace).from(0, rows.begin(block));
    Planes sums = sumBuffer.in(own);
    for (int64_t point = 0; point < points; ++point) {
      multiplyInRegisters(matrixOf(outputs, point).transposed(),
                          {inputs.at(point), inputs.rowStride, 0},
                          matrixOf(sums, point),
                          {rows.length(block), kLanes, rounds.length(round)},
                          /*accumulates=*/false);
    }
    Planes result{reinterpret_cast<float *>(frame[convolution.weight]),
                  taps * columns.size, columns.size};
    recoverWeightGradients(
        axisCount, sums, rows.length(block), columns.length(panel),
        result.from(rows.begin(block), columns.begin(panel)), round > 0);
  }

  Axis rows = evenBlocks(convolution.outputChannels, taskRows, kLanes);
  Axis columns{convolution.inputChannels, kLanes};
  PlaneBuffer inputBuffer{shared, points, rounds.block, columns.size};
  PlaneBuffer outputBuffer{shared, points, rounds.block, rows.size};
  PlaneBuffer sumBuffer{scratch, points, rows.block, kLanes};
};

/// Whether the products saved repay the transforms, which they do not with few
/// channels or few tiles.
bool isWorthwhile(const ConvolutionShape &shape) {
  constexpr int64_t kFewestChannels = 32, kFewestTiles = 8;
  int64_t tiles = countTiles(shape);
  int64_t direct = shape.batch * volumeOf(shape, &ConvolutionAxis::output) *
                   volumeOf(shape, &ConvolutionAxis::kernel);
  return std::min(shape.inputChannels, shape.outputChannels) >=
             kFewestChannels &&
         tiles >= kFewestTiles && 3 * tiles * countPoints(shape) <= 2 * direct;
}

} // namespace

std::unique_ptr<Operation> prepareWinograd(const Convolution &convolution,
                                           int workers) {
  auto fits = [](const ConvolutionAxis &axis) {
    return axis.kernel == kTaps && axis.stride == 1;
  };
  if (convolution.type == AMPC_F32 || convolution.groups > 1 ||
      convolution.axes.size() > 2 ||
      !std::ranges::all_of(convolution.axes, fits) ||
      !isWorthwhile(convolution))
    return nullptr;
  if (convolution.direction != WeightGradient)
    return std::make_unique<ActivationOperation>(convolution, workers);
  if (convolution.resultType != AMPC_F32)
    return nullptr;
  return std::make_unique<WeightGradientOperation>(convolution, workers);
}

} // namespace ampc::runtime::cpu
