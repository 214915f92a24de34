// Convolutions against their definition.

#include "../Convolutions.h"
#include "Harness.h"

#include <cmath>

namespace ampc::test {
namespace {

/// `noise` is the error allowed beyond the result's rounding, as a share of the
/// largest element.
void checkAsTyped(const ConvolutionShape &shape, std::mt19937_64 &random,
                  int threads, double noise = 0) {
  if (isLeftOut())
    return;
  std::array values = solve(shape, random);
  auto result = size_t(shape.direction);
  noise *= std::ranges::max(values[result]);

  Harness harness;
  std::array<Strided<1>, 3> tensors;
  for (size_t i = 0; i < tensors.size(); ++i) {
    auto size = int64_t(values[i].size());
    tensors[i] = harness.allocate<1>(
        i == result ? shape.resultType : shape.type, {size}, {1});
    for (int64_t j = 0; j < size && i != result; ++j)
      harness.set(tensors[i], {j}, values[i][j]);
  }
  omp_set_num_threads(threads);
  harness.prepare({Convolution{shape, tensors[1].address, tensors[2].address,
                               tensors[0].address}});
  harness.run();
  std::vector<std::byte> first = harness.snapshot();
  omp_set_num_threads(int(random() % 4) + 1);
  harness.run();
  expect(first == harness.snapshot(), nameOf(shape) + " does not repeat");

  for (size_t i = 0; i < values[result].size(); ++i) {
    double found = harness.get(tensors[result], {int64_t(i)});
    double wanted = values[result][i];
    if (!(std::abs(found - wanted) <=
          roundoff(shape.resultType) * std::abs(wanted) + noise))
      expect(false, nameOf(shape) + " is wrong at " + std::to_string(i));
  }
}

void check(ConvolutionShape shape, std::mt19937_64 &random, int threads) {
  shape.type = kFloatTypes[random() % kFloatTypes.size()];
  shape.resultType = random() % 2 ? shape.type : AMPC_F32;
  checkAsTyped(shape, random, threads);
}

/// Winograd's transforms may round, but only where the operands have 16 bits.
void checkThreeTaps(Direction direction, std::mt19937_64 &random) {
  ConvolutionAxis cropped = axisOf(14, 3, 1, 3);
  cropped.output -= 2;
  // These take several rounds, blocks and depths, with odd ends in each.
  for (ConvolutionShape shape : {
           layerOf(3, 33, 47, {axisOf(41, 3, 1, 1), axisOf(38, 3, 1, 1)}),
           layerOf(9, 136, 150, {axisOf(4, 3, 1, 1), axisOf(7, 3, 1, 1)}),
           layerOf(2, 32, 40, {axisOf(23, 3, 1, 2, 2), axisOf(14, 3)}),
           layerOf(2, 48, 32, {cropped, cropped}),
           layerOf(3, 290, 35, {axisOf(399, 3, 1, 8, 4)}),
       }) {
    shape.direction = direction;
    for (ampc_type type : kFloatTypes) {
      shape.type = type;
      shape.resultType = type == AMPC_BF16 ? AMPC_F32 : type;
      checkAsTyped(shape, random, 3, type == AMPC_F32 ? 0 : 2e-5);
    }
  }
}

/// These have channels enough for integer products, in which their operands are
/// exact.
void checkPatches(Direction direction, std::mt19937_64 &random) {
  ConvolutionAxis cropped = axisOf(33, 4, 2, 5, 3);
  cropped.output -= 2;
  for (ConvolutionShape shape : {
           layerOf(2, 3, 100, {axisOf(45, 7, 2, 3), axisOf(38, 7, 2, 3)}),
           layerOf(3, 37, 70, {axisOf(21, 3, 2, 1), axisOf(30, 3, 2, 1)}),
           layerOf(2, 9, 97, {cropped, cropped}),
           layerOf(2, 61, 270, {axisOf(170, 5, 1, 6)}),
           layerOf(3, 70, 530, {axisOf(90, 1, 3)}),
           layerOf(2, 5, 96,
                   {axisOf(7, 2, 1, 1), axisOf(9, 3, 2, 1), axisOf(8, 3)}),
       }) {
    shape.direction = direction;
    shape.type = AMPC_BF16;
    for (int threads : {1, 3})
      checkAsTyped(shape, random, threads);
  }
}

/// An output is not finite just if it reads the bad input, and is still right
/// beside a huge one that meets only zero weights.
void checkBadInput(double bad) {
  constexpr int64_t kLength = 200, kInputs = 32, kOutputs = 96, kTaps = 5;
  ConvolutionShape shape =
      layerOf(1, kInputs, kOutputs, {axisOf(kLength, kTaps)});
  shape.type = AMPC_BF16;
  Harness harness;
  auto matrix = [&](ampc_type type, int64_t rows, int64_t columns) {
    return harness.allocate<2>(type, {rows, columns}, {columns, 1});
  };
  Strided<2> input = matrix(AMPC_BF16, kLength, kInputs),
             weight = matrix(AMPC_BF16, kOutputs * kTaps, kInputs),
             output = matrix(AMPC_F32, shape.axes[0].output, kOutputs);
  for (int64_t channel = 0; channel < kInputs; ++channel) {
    for (int64_t at = 0; at < kLength; ++at)
      harness.set(input, {at, channel}, at == 100 && channel == 0 ? bad : 1);
    for (int64_t row = 0; row < kOutputs * kTaps; ++row)
      harness.set(weight, {row, channel}, channel != 0);
  }
  harness.prepare(
      {Convolution{shape, input.address, weight.address, output.address}});
  harness.run();
  for (int64_t i = 0; i < shape.axes[0].output * kOutputs; ++i) {
    int64_t at = i / kOutputs;
    double found = harness.get(output, {at, i % kOutputs});
    expect(at > 100 - kTaps && at <= 100 && !std::isfinite(bad)
               ? std::isnan(found)
               : found == kTaps * (kInputs - 1),
           "a bad input is mishandled at " + std::to_string(at));
  }
}

} // namespace

void testConvolution() {
  std::mt19937_64 random(1); // NOLINT(bugprone-random-generator-seed)
  for (double bad : {NAN, INFINITY, 0x1p40F})
    checkBadInput(bad);
  for (Direction direction : kDirections) {
    for (int trial = 0; trial < 80; ++trial) {
      ConvolutionShape shape = randomLayer(random);
      shape.direction = direction;
      check(shape, random, 2);
    }
    checkThreeTaps(direction, random);
    checkPatches(direction, random);
    ConvolutionAxis cropped = axisOf(60, 3, 1, 2, 4);
    cropped.output -= 3;
    // These are cut into images, into bands, by channels and by groups.
    for (ConvolutionShape shape : {
             layerOf(7, 3, 16, {axisOf(64, 7, 2, 3), axisOf(40, 7, 2, 3)}),
             layerOf(1, 16, 9, {axisOf(101, 3, 2, 1), axisOf(90, 3, 1, 1)}),
             layerOf(2, 8, 20, {axisOf(6000, 5, 3, 4, 2)}),
             layerOf(1, 24, 24, {axisOf(9000, 1, 2)}),
             layerOf(3, 20, 37, {axisOf(21, 1), axisOf(17, 1)}),
             layerOf(1, 12, 12, {cropped, cropped}),
             layerOf(2, 136, 150, {axisOf(5, 3, 1, 1), axisOf(4, 3, 1, 1)}),
             layerOf(2, 200, 210, {axisOf(5, 3, 2, 1), axisOf(4, 3, 2, 1)}),
             layerOf(1, 160, 320, {axisOf(30, 3), axisOf(14, 3)}, 40),
             layerOf(2, 83, 83, {axisOf(15, 7, 1, 3), axisOf(9, 7, 2, 3)}, 83),
             layerOf(1, 6, 8, {axisOf(30, 3), axisOf(12, 3), axisOf(12, 3)}),
             layerOf(2, 3, 4, {{2, 1, 1, 1, 5, 1}}),
         }) {
      shape.direction = direction;
      for (int threads : {1, 5})
        check(shape, random, threads);
    }
  }
}

} // namespace ampc::test
