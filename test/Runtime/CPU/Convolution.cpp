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

} // namespace

void testConvolution() {
  std::mt19937_64 random(1); // NOLINT(bugprone-random-generator-seed)
  for (Direction direction : kDirections) {
    for (int trial = 0; trial < 80; ++trial) {
      ConvolutionShape shape = randomLayer(random);
      shape.direction = direction;
      check(shape, random, 2);
    }
    checkThreeTaps(direction, random);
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
