// Convolutions with one input and one output in each group.
//
// oneDNN has fast kernels for only some of their sizes, and takes the others a
// channel at a time. Here the channels are the lanes of a vector, and 16-bit
// operands are widened as they are loaded.

#include "Library/Matrix.h"
#include "Library/Simd.h"
#include "ampc/Runtime/Convolution.h"

#include <algorithm>

namespace ampc::runtime::cpu {
namespace {

using enum ConvolutionShape::Direction;

constexpr double kMinWorkerMultiplyAdds = 1e5;
constexpr int64_t kTasksPerWorker = 4;
/// Sums of this many vectors hide the latency of an addition.
constexpr int kUnroll = 4;

/// A kernel element and the image position that it meets, as offsets in
/// elements: from the start of the transposed weight, and of an image.
struct Tap {
  int64_t weight, source;
};

/// The convolution walks over the output, or for an input's gradient over the
/// input. This lists, for each index along one axis of that tensor, the taps
/// that it reads in the other. `strides` are the axis's strides in the weight
/// and in that other tensor.
std::vector<std::vector<Tap>> listTaps(const ConvolutionAxis &axis,
                                       bool walksInput, Tap strides) {
  std::vector<std::vector<Tap>> taps(walksInput ? axis.input : axis.output);
  for (int64_t output = 0; output < axis.output; ++output)
    for (int64_t k = 0; k < axis.kernel; ++k) {
      int64_t input = output * axis.stride + k * axis.dilation - axis.padding;
      if (input >= 0 && input < axis.input)
        taps[walksInput ? input : output].push_back(
            {k * strides.weight,
             (walksInput ? output : input) * strides.source});
    }
  return taps;
}

/// One position's work. `weights` is [tap, channel].
struct Window {
  std::span<const Tap> taps;
  Matrix image, walked;
  float *weights;

  template <ampc_type Type>
  AMPC_INLINE Floats read(const Tap &tap, int64_t channel) const {
    return loadFloats<Type>(image.data +
                            (tap.source + channel) * int64_t(byteWidth(Type)));
  }

  template <ampc_type Type, int Vectors>
  AMPC_INLINE void convolve(int64_t channel) const {
    Floats sums[Vectors] = {};
    for (const Tap &tap : taps)
#pragma unroll
      for (int i = 0; i < Vectors; ++i)
        sums[i] += read<Type>(tap, channel + i * kLanes) *
                   load<Floats>(weights + tap.weight + channel + i * kLanes);
#pragma unroll
    for (int i = 0; i < Vectors; ++i)
      if (walked.type == Type)
        storeFloats<Type>(
            walked.data + (channel + i * kLanes) * byteWidth(Type), sums[i]);
      else
        store(walked.data + (channel + i * kLanes) * sizeof(float), sums[i]);
  }

  /// Adds to the weight's gradient, except in the first `done` lanes.
  template <ampc_type Type, int Vectors>
  AMPC_INLINE void correlate(int64_t channel, uint32_t done) const {
    constexpr Words kLane{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Floats gradients[Vectors];
#pragma unroll
    for (int i = 0; i < Vectors; ++i)
      gradients[i] = loadFloats<Type>(walked.data +
                                      (channel + i * kLanes) * byteWidth(Type));
    gradients[0] = kLane < done ? Floats(0) : gradients[0];
    for (Tap tap : taps)
#pragma unroll
      for (int i = 0; i < Vectors; ++i) {
        float *sum = weights + tap.weight + channel + i * kLanes;
        store(sum, load<Floats>(sum) +
                       read<Type>(tap, channel + i * kLanes) * gradients[i]);
      }
  }

  /// The last vector overlaps the one before it, so that every load is whole.
  template <ampc_type Type>
  AMPC_INLINE void run(int64_t channels, bool forWeight) const {
    int64_t channel = 0;
    for (; channel + kUnroll * kLanes <= channels; channel += kUnroll * kLanes)
      forWeight ? correlate<Type, kUnroll>(channel, 0)
                : convolve<Type, kUnroll>(channel);
    for (; channel < channels; channel += kLanes) {
      int64_t first = std::min(channel, channels - kLanes);
      forWeight ? correlate<Type, 1>(first, channel - first)
                : convolve<Type, 1>(first);
    }
  }
};

class DepthwiseOperation final : public Operation {
public:
  DepthwiseOperation(const Convolution &convolution, int available)
      : convolution(convolution), channels(convolution.groups),
        tapCount(volumeOf(convolution, &ConvolutionAxis::kernel)),
        forWeight(convolution.direction == WeightGradient),
        walksInput(convolution.direction == InputGradient),
        workers(int(std::clamp<double>(multiplyAddsOf(convolution) /
                                           kMinWorkerMultiplyAdds,
                                       1, available))),
        tasks(forWeight ? workers : workers * kTasksPerWorker),
        positions(convolution.batch) {
    std::array axes = threeAxes(convolution);
    Tap strides{channels, channels};
    for (size_t i = axes.size(); i-- > 0;) {
      taps[i] = listTaps(axes[i], walksInput, strides);
      strides.weight *= axes[i].kernel;
      strides.source *= walksInput ? axes[i].output : axes[i].input;
      positions *= int64_t(taps[i].size());
    }
    imageElements = strides.source;
    // The workspace holds one transposed weight. For a weight's gradient it
    // holds a partial sum for each task instead, and room to transpose their
    // total.
    weightElements = roundUp(strides.weight, kLanes);
    listsOffset = (forWeight ? tasks + 1 : 1) * weightElements * sizeof(float);
    listBytes = roundUp(tapCount * sizeof(Tap), 64);
  }

  size_t workspaceBytes() const override {
    return listsOffset + workers * listBytes;
  }
  bool isParallel() const override { return workers > 1; }

  void run(const Frame &frame) override {
    Matrix weights{frame.workspace, AMPC_F32, weightElements};
    std::byte *stored = frame[convolution.weight];
    if (!forWeight)
      copyMatrix({stored, convolution.type, 1, tapCount},
                 {weights.data, AMPC_F32, channels}, tapCount, channels);
    frame.team.forEachTask(tasks, workers, [&](int64_t task, int worker) {
      std::byte *own = weights.at(forWeight ? task : 0);
      if (forWeight)
        std::memset(own, 0, weightElements * sizeof(float));
      walk(frame, task, reinterpret_cast<float *>(own),
           reinterpret_cast<Tap *>(frame.workspace + listsOffset +
                                   worker * listBytes));
    });
    if (!forWeight)
      return;
    addRows(weights, weights, tasks, tapCount * channels);
    copyMatrix({weights.data, AMPC_F32, 1, channels},
               {weights.at(tasks), AMPC_F32, tapCount}, channels, tapCount);
    copyMatrix(weights.from(tasks), {stored, convolution.resultType, 0}, 1,
               tapCount * channels);
  }

private:
  void walk(const Frame &frame, int64_t task, float *weights, Tap *list) const {
    Matrix images{frame[walksInput ? convolution.output : convolution.input],
                  convolution.type, imageElements};
    Matrix walked{frame[walksInput ? convolution.input : convolution.output],
                  forWeight ? convolution.type : convolution.resultType,
                  channels};
    auto depth = int64_t(taps[0].size()), height = int64_t(taps[1].size()),
         width = int64_t(taps[2].size());
    int64_t position = positions * task / tasks;
    int64_t end = positions * (task + 1) / tasks;
    vectorized([&]() AMPC_INLINE {
      withFloatType(convolution.type, [&]<ampc_type Type>() AMPC_INLINE {
        for (int64_t row = position / width; position < end; ++row) {
          const auto &planes = taps[0][row / height % depth];
          const auto &lines = taps[1][row % height];
          Matrix image = images.from(row / height / depth);
          for (; position < std::min(end, (row + 1) * width); ++position) {
            Tap *next = list;
            for (Tap z : planes)
              for (Tap y : lines)
                for (Tap x : taps[2][position - row * width])
                  *next++ = {z.weight + y.weight + x.weight,
                             z.source + y.source + x.source};
            Window{{list, next}, image, walked.from(position), weights}
                .run<Type>(channels, forWeight);
          }
        }
      });
    });
  }

  const Convolution &convolution;
  int64_t channels, tapCount;
  bool forWeight, walksInput;
  int workers;
  int64_t tasks, positions, imageElements = 0;
  std::array<std::vector<std::vector<Tap>>, 3> taps;
  // The workspace holds the weights, then each worker's list of taps.
  int64_t weightElements = 0, listsOffset = 0, listBytes = 0;
};

} // namespace

std::unique_ptr<Operation> prepareDepthwise(const Convolution &convolution,
                                            int workers) {
  if (convolution.groups < kLanes ||
      convolution.inputChannels != convolution.groups ||
      convolution.outputChannels != convolution.groups)
    return nullptr;
  return std::make_unique<DepthwiseOperation>(convolution, workers);
}

} // namespace ampc::runtime::cpu
