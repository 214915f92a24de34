// A convolution as single-threaded calls on cache-sized pieces.
//
// An operand is read in place if its piece is dense and of a type that the CPU
// multiplies. Otherwise one copy both gathers and widens it.

#include "ampc/Runtime/Convolution.h"
#include "ConvolutionPieces.h"
#include "Library/Matrix.h"
#include "Library/PrimitiveCache.h"

#include <algorithm>
#include <cstring>

namespace ampc::runtime::cpu {
namespace {

using enum ConvolutionShape::Direction;

int64_t elementsOf(const Box &box) {
  int64_t elements = 1;
  for (Range range : box)
    elements *= range.size;
  return elements;
}

/// The input or the output.
struct Activation {
  Address address;
  ampc_type type;
  Box whole;

  /// Whether a call can use the box where it is, as `wanted`.
  bool holds(const Box &box, ampc_type wanted) const {
    size_t i = 0;
    while (i < box.size() && box[i].size == 1)
      ++i;
    while (++i < box.size())
      if (box[i].size < whole[i].size)
        return false;
    return type == wanted;
  }

  /// The box's channels as a matrix, with a row for each position from these
  /// offsets on.
  Matrix at(const Frame &frame, const Box &box,
            std::array<int64_t, 4> offsets = {}) const {
    int64_t position = 0;
    for (size_t i = 0; i < offsets.size(); ++i)
      position = position * whole[i].size + box[i].begin + offsets[i];
    return Matrix{frame[address], type, whole.back().size}.from(
        position, box.back().begin);
  }

  /// Copies the box to or from `dense`, a run of adjacent positions at a time.
  void copy(const Frame &frame, const Box &box, Matrix dense,
            bool stores) const {
    size_t outer = 3;
    int64_t run = box[outer].size, channels = box.back().size;
    for (; outer > 0 && box[outer].size == whole[outer].size; --outer)
      run *= box[outer - 1].size;
    for (int64_t done = 0; done * channels < elementsOf(box); done += run) {
      std::array<int64_t, 4> offsets{};
      int64_t rest = done / run;
      for (size_t i = outer; i-- > 0; rest /= box[i].size)
        offsets[i] = rest % box[i].size;
      Matrix here = at(frame, box, offsets), there = dense.from(done);
      copyMatrix(stores ? there : here, stores ? here : there, run, channels);
    }
  }
};

class ConvolutionOperation : public Operation {
public:
  size_t workspaceBytes() const override {
    return shared.bytes + cut.workers * scratch.bytes;
  }
  bool isParallel() const override { return cut.workers > 1; }

protected:
  ConvolutionOperation(const Convolution &convolution, PrimitiveCache &cache)
      : convolution(convolution),
        cut(cutConvolution(convolution, cache.workers())),
        input{convolution.input, typeOf(InputGradient), cut.input},
        output{convolution.output, typeOf(Output), cut.output} {
    int64_t inputBytes = 0, outputBytes = 0, libraryBytes = 0;
    for (const ConvolutionPiece &piece : cut.pieces) {
      const ConvolutionCall &call =
          *calls.emplace_back(&cache.get(piece.shape));
      auto stagedBytes = [&](const Activation &tensor, const Box &box) {
        ampc_type type = typeIn(call, tensor);
        return tensor.holds(box, type)
                   ? 0
                   : elementsOf(box) * int64_t(byteWidth(type));
      };
      inputBytes = std::max(inputBytes, stagedBytes(input, piece.input));
      outputBytes = std::max(outputBytes, stagedBytes(output, piece.output));
      libraryBytes = std::max(libraryBytes, call.scratchBytes());
    }
    inputOffset = scratch.add(inputBytes);
    outputOffset = scratch.add(outputBytes);
    libraryOffset = scratch.add(libraryBytes);
  }

  /// The type of the tensor that the direction `writer` computes: the result's
  /// type in that direction, and the operands' type in the others.
  ampc_type typeOf(ConvolutionShape::Direction writer) const {
    return convolution.direction == writer ? convolution.resultType
                                           : convolution.type;
  }

  std::byte *scratchOf(const Frame &frame, int worker) const {
    return frame.workspace + shared.bytes + worker * scratch.bytes;
  }
  Worker workerOf(const Frame &frame, int worker) const {
    return {worker, scratchOf(frame, worker) + libraryOffset};
  }

  /// The bytes of the largest slice of the weight, in f32.
  int64_t sliceBytes() const {
    return cut.pieces.empty()
               ? 0
               : weightElements(cut.pieces[0].shape) * int64_t(sizeof(float));
  }

  void runPiece(const Frame &frame, int64_t index, int worker,
                std::byte *packed) const {
    const ConvolutionPiece &piece = cut.pieces[index];
    const ConvolutionCall &call = *calls[index];
    auto stage = [&](const Activation &tensor, const Box &box, int64_t offset) {
      Matrix dense{scratchOf(frame, worker) + offset, typeIn(call, tensor),
                   box.back().size};
      if (tensor.holds(box, dense.type))
        return tensor.at(frame, box);
      if (!isResult(tensor))
        tensor.copy(frame, box, dense, /*stores=*/false);
      return dense;
    };
    Matrix inputs = stage(input, piece.input, inputOffset);
    Matrix outputs = stage(output, piece.output, outputOffset);
    call.run(workerOf(frame, worker), inputs.data, packed, outputs.data);
    if (isResult(input) && !input.holds(piece.input, AMPC_F32))
      input.copy(frame, piece.input, inputs, /*stores=*/true);
    if (isResult(output) && !output.holds(piece.output, AMPC_F32))
      output.copy(frame, piece.output, outputs, /*stores=*/true);
  }

  const Convolution &convolution;
  ConvolutionPieces cut;
  Activation input, output;
  /// One for each piece.
  std::vector<const ConvolutionCall *> calls;
  // The workspace holds what is shared, then each worker's scratch.
  ScratchLayout shared, scratch;

private:
  bool isResult(const Activation &tensor) const {
    return convolution.direction ==
           (&tensor == &input ? InputGradient : Output);
  }
  ampc_type typeIn(const ConvolutionCall &call,
                   const Activation &tensor) const {
    return isResult(tensor) ? AMPC_F32 : call.type();
  }

  int64_t inputOffset = 0, outputOffset = 0, libraryOffset = 0;
};

/// Computes the output or the input's gradient, of which each piece writes its
/// own part.
class ActivationOperation final : public ConvolutionOperation {
public:
  ActivationOperation(const Convolution &convolution, PrimitiveCache &cache)
      : ConvolutionOperation(convolution, cache),
        sliceOffset(scratch.add(sliceBytes())) {
    if (!calls.empty() && cut.perSlice() == 1) {
      ownOffset =
          scratch.add(std::ranges::max(calls, {}, &ConvolutionCall::packedBytes)
                          ->packedBytes());
      return;
    }
    // Pieces of other sizes may want their weights packed in another way.
    for (size_t i = 0; i < calls.size(); ++i) {
      int64_t slice = int64_t(i) / cut.perSlice();
      auto found = std::ranges::find_if(packs, [&](const Pack &pack) {
        return pack.slice == slice && pack.call->packsLike(*calls[i]);
      });
      if (found == packs.end())
        found = packs.insert(
            found, {slice, calls[i], shared.add(calls[i]->packedBytes())});
      packedOffsets.push_back(found->offset);
    }
  }

  void run(const Frame &frame) override {
    const Activation &result = convolution.direction == Output ? output : input;
    if (calls.empty() || (&result == &input && cut.skipsInput))
      std::memset(frame[result.address], 0,
                  elementsOf(result.whole) * byteWidth(result.type));
    frame.team.forEachTask(
        packs.size(), cut.workers, [&](int64_t task, int worker) {
          auto [slice, call, offset] = packs[task];
          pack(frame, slice, *call, worker, frame.workspace + offset);
        });
    frame.team.forEachTask(
        calls.size(), cut.workers, [&](int64_t task, int worker) {
          std::byte *packed = ownOffset ? scratchOf(frame, worker) + *ownOffset
                                        : frame.workspace + packedOffsets[task];
          if (ownOffset)
            pack(frame, task, *calls[task], worker, packed);
          runPiece(frame, task, worker, packed);
        });
  }

private:
  struct Pack {
    int64_t slice;
    const ConvolutionCall *call;
    int64_t offset;
  };

  void pack(const Frame &frame, int64_t slice, const ConvolutionCall &call,
            int worker, std::byte *to) const {
    auto [rows, columns] = cut.slices[slice];
    Matrix weight = Matrix{frame[convolution.weight], convolution.type,
                           convolution.inputChannels / convolution.groups}
                        .from(rows.begin, columns.begin);
    if (weight.type != call.type() || columns.size < weight.rowStride) {
      Matrix dense{scratchOf(frame, worker) + sliceOffset, call.type(),
                   columns.size};
      copyMatrix(weight, dense, rows.size, columns.size);
      weight = dense;
    }
    call.reorder(workerOf(frame, worker), weight.data, to);
  }

  int64_t sliceOffset;
  /// Where each task packs its own slice of the weight, if no two tasks read
  /// the same one. Otherwise this is empty, and all slices are packed
  /// beforehand.
  std::optional<int64_t> ownOffset;
  std::vector<Pack> packs;
  /// One for each piece.
  std::vector<int64_t> packedOffsets;
};

/// Computes the weight's gradient. A task adds up a fixed run of one slice's
/// pieces, in order. Then the sums of the runs are added, in order too, so the
/// result repeats bit for bit.
class WeightGradientOperation final : public ConvolutionOperation {
public:
  WeightGradientOperation(const Convolution &convolution, PrimitiveCache &cache)
      : ConvolutionOperation(convolution, cache),
        elements(weightElements(convolution)) {
    if (calls.empty())
      return;
    runs = std::min(cut.perSlice(), ceilDiv(cut.workers, cut.slices.size()));
    writesInPlace = runs == 1 && convolution.resultType == AMPC_F32;
    if (!writesInPlace)
      shared.add(runs * elements * int64_t(sizeof(float)));
    if (cut.perSlice() > runs)
      termOffset = scratch.add(sliceBytes());
    packedOffset =
        scratch.add(std::ranges::max(calls, {}, &ConvolutionCall::packedBytes)
                        ->packedBytes());
  }

  void run(const Frame &frame) override {
    Matrix result{frame[convolution.weight], convolution.resultType, elements};
    if (calls.empty()) {
      std::memset(result.data, 0, elements * byteWidth(result.type));
      return;
    }
    Matrix sums =
        writesInPlace ? result : Matrix{frame.workspace, AMPC_F32, elements};
    frame.team.forEachTask(int64_t(cut.slices.size()) * runs, cut.workers,
                           [&](int64_t task, int worker) {
                             addPieces(frame, task / runs, task % runs, sums,
                                       worker);
                           });
    if (writesInPlace)
      return;
    frame.team.forEachTask(
        ceilDiv(elements, kSumElements), cut.workers, [&](int64_t task, int) {
          int64_t first = task * kSumElements;
          addRows(sums.from(0, first), result.from(0, first), runs,
                  std::min(kSumElements, elements - first));
        });
  }

private:
  static constexpr int64_t kSumElements = 16384;

  void addPieces(const Frame &frame, int64_t slice, int64_t run, Matrix sums,
                 int worker) const {
    auto [rows, columns] = cut.slices[slice];
    Matrix sum = sums.from(run, rows.begin * columns.size);
    std::byte *packed = scratchOf(frame, worker) + packedOffset;
    std::byte *term = scratchOf(frame, worker) + termOffset;
    auto firstOf = [&](int64_t number) {
      return (slice * runs + number) * cut.perSlice() / runs;
    };
    for (int64_t i = firstOf(run); i < firstOf(run + 1); ++i) {
      runPiece(frame, i, worker, packed);
      bool adds = i > firstOf(run);
      calls[i]->reorder(workerOf(frame, worker), packed,
                        adds ? term : sum.data);
      if (adds)
        addTo(sum.data, term, rows.size * columns.size);
    }
  }

  int64_t elements, runs = 1, termOffset = 0, packedOffset = 0;
  bool writesInPlace = false;
};

/// A convolution of one tap that reads every position is a matmul.
class PointwiseOperation final : public Operation {
public:
  static bool takes(const ConvolutionShape &shape) {
    return shape.groups == 1 &&
           std::ranges::all_of(shape.axes, [](const ConvolutionAxis &axis) {
             return axis.kernel == 1 && axis.stride == 1 && axis.padding == 0 &&
                    axis.input == axis.output;
           });
  }

  PointwiseOperation(const Convolution &convolution, PrimitiveCache &cache)
      : matmul(asMatmul(convolution)), inner(prepareMatmul(matmul, cache)) {}

  size_t workspaceBytes() const override { return inner->workspaceBytes(); }
  bool isParallel() const override { return inner->isParallel(); }
  void run(const Frame &frame) override { inner->run(frame); }

private:
  static Matmul asMatmul(const Convolution &convolution) {
    struct Dense {
      Address address;
      int64_t rows, columns, rowStride = columns, columnStride = 1;

      Dense transposed() const { return {address, columns, rows, 1, columns}; }
      Strided<3> as(ampc_type type) const {
        return {address, type, {0, rowStride, columnStride}};
      }
    };
    int64_t positions =
        convolution.batch * volumeOf(convolution, &ConvolutionAxis::input);
    Dense input{convolution.input, positions, convolution.inputChannels};
    Dense output{convolution.output, positions, convolution.outputChannels};
    Dense weight{convolution.weight, output.columns, input.columns};
    auto [lhs, rhs, out] = convolution.direction == Output
                               ? std::array{input, weight.transposed(), output}
                           : convolution.direction == InputGradient
                               ? std::array{output, weight, input}
                               : std::array{output.transposed(), input, weight};
    Matmul matmul;
    matmul.m = out.rows;
    matmul.n = out.columns;
    matmul.k = lhs.columns;
    matmul.lhs = lhs.as(convolution.type);
    matmul.rhs = rhs.as(convolution.type);
    matmul.out = out.as(convolution.resultType);
    return matmul;
  }

  Matmul matmul;
  std::unique_ptr<Operation> inner;
};

} // namespace

std::unique_ptr<Operation> prepareConvolution(const Convolution &convolution,
                                              PrimitiveCache &cache) {
  if (auto depthwise = prepareDepthwise(convolution, cache.workers()))
    return depthwise;
  if (usesRegisterProducts()) {
    if (PointwiseOperation::takes(convolution))
      return std::make_unique<PointwiseOperation>(convolution, cache);
    if (auto winograd = prepareWinograd(convolution, cache.workers()))
      return winograd;
  }
  if (convolution.direction == WeightGradient)
    return std::make_unique<WeightGradientOperation>(convolution, cache);
  return std::make_unique<ActivationOperation>(convolution, cache);
}

} // namespace ampc::runtime::cpu
