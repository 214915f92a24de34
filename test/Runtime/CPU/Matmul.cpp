// Matmuls against a loop in double precision.

#include "Harness.h"

#include <cmath>

namespace ampc::test {
namespace {

struct Sizes {
  int64_t batch, m, n, k;
};

/// A matmul that lacks only its inputs.
Matmul describe(Harness &harness, Sizes sizes, ampc_type outType) {
  Matmul matmul;
  matmul.batch = sizes.batch;
  matmul.m = sizes.m;
  matmul.n = sizes.n;
  matmul.k = sizes.k;
  matmul.out = harness.allocate<3>(outType, {sizes.batch, sizes.m, sizes.n},
                                   {sizes.m * sizes.n, sizes.n, 1});
  return matmul;
}

/// Holds the same numbers as `values`, in a random layout. Each is off by the
/// relative `error`.
Strided<3> randomOperand(Harness &harness, Generator &random, ampc_type type,
                         std::array<int64_t, 3> shape,
                         std::vector<double> &values, double error = 0) {
  auto [batch, rows, columns] = shape;
  bool rowMajor = random.coin(), broadcast = random.between(0, 2) == 0;
  int64_t leading =
      (rowMajor ? columns : rows) + (random.coin() ? random.between(1, 9) : 0);
  int64_t size = leading * (rowMajor ? rows : columns);
  std::array<int64_t, 3> strides{broadcast ? 0 : size, rowMajor ? leading : 1,
                                 rowMajor ? 1 : leading};
  for (size_t i = 0; i < shape.size(); ++i)
    if (shape[i] == 1 && random.coin())
      strides[i] = 0;
  Strided<3> operand = harness.allocate(type, shape, strides);
  for (int64_t i = 0; i < batch * rows * columns; ++i) {
    bool repeats = broadcast && i >= rows * columns;
    values.push_back(repeats ? values[i - rows * columns] : random.number());
    harness.set(operand, {i / columns / rows, i / columns % rows, i % columns},
                values.back() * (1 + error));
  }
  return operand;
}

void checkRandomLayout(Generator &random, Sizes sizes, ampc_type type) {
  if (isLeftOut())
    return;
  auto [batch, m, n, k] = sizes;
  Harness harness;
  std::vector<double> lhs, rhs;
  Matmul matmul = describe(harness, sizes, random.coin() ? type : AMPC_F32);
  matmul.lhs = randomOperand(harness, random, type, {batch, m, k}, lhs);
  // An f32 right operand is rounded to the left one's type, which takes away
  // this error, from above or from below.
  bool rounds = type != AMPC_F32 && random.coin();
  double error = random.coin() ? 0x1p-14 : -0x1p-14;
  matmul.rhs = randomOperand(harness, random, rounds ? AMPC_F32 : type,
                             {batch, k, n}, rhs, rounds ? error : 0);
  std::string name = "matmul";
  for (int64_t number : {batch, m, n, k, int64_t(type)})
    name += " " + std::to_string(number);

  matmul.accumulates = matmul.out.type == AMPC_F32 && random.coin();
  auto baseAt = [&](int64_t row, int64_t column) {
    return matmul.accumulates ? double((row + 3 * column) % 7) : 0;
  };
  auto run = [&] {
    for (int64_t i = 0; matmul.accumulates && i < sizes.batch * m * n; ++i)
      harness.set(matmul.out, {i / n / m, i / n % m, i % n},
                  baseAt(i / n, i % n));
    harness.run();
  };
  omp_set_num_threads(random.between(1, 4));
  harness.prepare({matmul});
  run();
  std::vector<std::byte> first = harness.snapshot();
  omp_set_num_threads(random.between(1, 4));
  run();
  expect(first == harness.snapshot(), name + " does not repeat");

  // The products are multiples of 2^-14, so these sums are exact in f32.
  double tolerance = roundoff(matmul.out.type);
  for (int64_t row = 0; row < batch * m; ++row) {
    std::vector<double> sums(n);
    for (int64_t column = 0; column < n; ++column)
      sums[column] = baseAt(row, column);
    for (int64_t inner = 0; inner < k; ++inner)
      for (int64_t column = 0; column < n; ++column)
        sums[column] +=
            lhs[row * k + inner] * rhs[(row / m * k + inner) * n + column];
    for (int64_t column = 0; column < n; ++column) {
      double found = harness.get(matmul.out, {row / m, row % m, column});
      if (!(std::abs(found - sums[column]) <=
            tolerance * std::abs(sums[column])))
        expect(false, name + " is wrong in row " + std::to_string(row));
    }
  }
}

/// The dot product of `terms` with ones, stored in `type`. A long `depth` takes
/// it through the back end's own rounding where a short one uses oneDNN's.
double narrowedSum(ampc_type type, int64_t depth, std::vector<double> terms) {
  Harness harness;
  terms.resize(depth);
  Matmul matmul = describe(harness, {1, 1, 1, depth}, type);
  matmul.lhs = harness.allocate<3>(type, {1, 1, depth}, {0, 0, 1});
  matmul.rhs = harness.allocate<3>(type, {1, depth, 1}, {0, 1, 0});
  for (int64_t i = 0; i < depth; ++i) {
    harness.set(matmul.lhs, {0, 0, i}, terms[i]);
    harness.set(matmul.rhs, {0, i, 0}, 1);
  }
  harness.prepare({matmul});
  harness.run();
  return harness.get(matmul.out, {0, 0, 0});
}

/// Bochs 2.7 has this fault in its conversion to f16.
bool roundsTiesUp(ampc_type type) { return type == AMPC_F16 && isEmulated(); }

void testNarrowing(ampc_type type, double largest, int64_t depth) {
  if (roundsTiesUp(type))
    return;
  auto sum = [&](std::vector<double> terms) {
    return narrowedSum(type, depth, std::move(terms));
  };
  double half = roundoff(type);
  double lastHalf = std::ldexp(half, std::ilogb(largest));
  expect(sum({1, half}) == 1, "a tie did not round down to even");
  expect(sum({1, 3 * half}) == 1 + 4 * half, "a tie did not round up to even");
  expect(sum({largest, lastHalf / 2}) == largest, "an early overflow");
  expect(sum({-largest, -lastHalf}) == -INFINITY, "a missed overflow");
  expect(std::isnan(sum({1, NAN})), "a NaN was lost");
}

/// One times `factor`, which is stored in f32 and rounded as it is packed.
double roundedFactor(ampc_type type, double factor) {
  Harness harness;
  Matmul matmul = describe(harness, {1, 1, 1, 1}, AMPC_F32);
  matmul.lhs = harness.allocate<3>(type, {1, 1, 1}, {0, 1, 1});
  matmul.rhs = harness.allocate<3>(AMPC_F32, {1, 1, 1}, {0, 1, 1});
  harness.set(matmul.lhs, {0, 0, 0}, 1);
  harness.set(matmul.rhs, {0, 0, 0}, factor);
  harness.prepare({matmul});
  harness.run();
  return harness.get(matmul.out, {0, 0, 0});
}

void testRoundedOperand(ampc_type type, double largest) {
  if (roundsTiesUp(type))
    return;
  double half = roundoff(type);
  double lastHalf = std::ldexp(half, std::ilogb(largest));
  expect(roundedFactor(type, 1 + half) == 1 &&
             roundedFactor(type, 1 + 3 * half) == 1 + 4 * half,
         "an operand's tie did not round to even");
  expect(roundedFactor(type, largest + lastHalf / 2) == largest &&
             roundedFactor(type, -largest - lastHalf) == -INFINITY,
         "an operand overflows at the wrong size");
  expect(std::isnan(roundedFactor(type, NAN)), "an operand's NaN was lost");
}

} // namespace

void testMatmul() {
  Generator random(1);
  for (ampc_type type : kFloatTypes) {
    for (int trial = 0; trial < 60; ++trial) {
      auto size = [&] { return random.between(1, random.coin() ? 4 : 150); };
      checkRandomLayout(random, {random.between(1, 3), size(), size(), size()},
                        type);
    }
    // Each of these needs several blocks along some of its dimensions.
    for (Sizes sizes : {Sizes{1, 601, 130, 65}, Sizes{1, 5, 1001, 513},
                        Sizes{2, 33, 70, 4101}, Sizes{1, 530, 1100, 17},
                        Sizes{1, 259, 67, 2051}, Sizes{1, 128, 128, 128}})
      for (int trial = 0; trial < 4; ++trial)
        checkRandomLayout(random, sizes, type);
  }
  for (int64_t depth : {2, 5000}) {
    testNarrowing(AMPC_F16, 65504, depth);
    testNarrowing(AMPC_BF16, 0x1.fep127, depth);
  }
  testRoundedOperand(AMPC_F16, 65504);
  testRoundedOperand(AMPC_BF16, 0x1.fep127);
  expect(narrowedSum(AMPC_F16, 2, {0x1p-24, 0x1p-24}) == 0x1p-23,
         "an f16 denormal was flushed");
}

} // namespace ampc::test
