// bf16 matmuls that are large enough for integers, on operands that integers
// serve badly. No row or column of the result may err by more than bf16's unit
// roundoff.

#include "Harness.h"

#include <cmath>
#include <functional>

namespace ampc::test {
namespace {

constexpr int64_t kRows = 53, kColumns = 70, kDepth = 301;

/// The size of an element, given its row or column and its place along the
/// depth.
using Size = std::function<double(int64_t line, int64_t inner)>;

/// All 8 bits are used, and the exponents vary over 5 more.
double randomBf16(Generator &random) {
  return std::ldexp(double(random.between(128, 255)) * (random.coin() ? 1 : -1),
                    int(random.between(-13, -8)));
}

void check(const std::string &name, const Size &ofLhs, const Size &ofRhs,
           bool isTransposed) {
  if (isLeftOut())
    return;
  Generator random(2);
  Harness harness;
  auto operand = [&](int64_t rows, int64_t columns) {
    return harness.allocate<3>(
        AMPC_BF16, {1, rows, columns},
        {0, isTransposed ? 1 : columns, isTransposed ? rows : 1});
  };
  Matmul matmul{.m = kRows,
                .n = kColumns,
                .k = kDepth,
                .lhs = operand(kRows, kDepth),
                .rhs = operand(kDepth, kColumns),
                .out = harness.allocate<3>(AMPC_F32, {1, kRows, kColumns},
                                           {0, kColumns, 1}),
                .bias = {},
                .beforeGelu = {}};
  for (int64_t inner = 0; inner < kDepth; ++inner) {
    for (int64_t row = 0; row < kRows; ++row)
      harness.set(matmul.lhs, {0, row, inner},
                  randomBf16(random) * ofLhs(row, inner));
    for (int64_t column = 0; column < kColumns; ++column)
      harness.set(matmul.rhs, {0, inner, column},
                  randomBf16(random) * ofRhs(column, inner));
  }
  harness.prepare({matmul});
  harness.run();

  // By row and then by column: the squares of the errors, and of the terms.
  std::vector<double> errors(kRows + kColumns), terms(errors);
  for (int64_t row = 0; row < kRows; ++row) {
    for (int64_t column = 0; column < kColumns; ++column) {
      double exact = 0, squares = 0,
             found = harness.get(matmul.out, {0, row, column});
      for (int64_t inner = 0; inner < kDepth; ++inner) {
        double term = harness.get(matmul.lhs, {0, row, inner}) *
                      harness.get(matmul.rhs, {0, inner, column});
        exact += term;
        squares += term * term;
      }
      if (!std::isfinite(exact)) {
        expect(found == exact || (std::isnan(found) && std::isnan(exact)),
               name + ": a result should not be finite");
        continue;
      }
      for (int64_t line : {row, kRows + column}) {
        errors[line] += (found - exact) * (found - exact);
        terms[line] += squares;
      }
    }
  }
  for (size_t line = 0; line < errors.size(); ++line)
    expect(std::sqrt(errors[line]) <= 0x1p-8 * std::sqrt(terms[line]),
           name + " errs in line " + std::to_string(line));
}

/// Multiplies each row of `lhs` by each row of `rhs`, which has as many.
Strided<3> multiplyLines(Harness &harness, const Strided<3> &lhs,
                         const Strided<3> &rhs, int64_t side, int64_t length) {
  Matmul matmul{
      .m = side,
      .n = side,
      .k = length,
      .lhs = lhs,
      .rhs = {rhs.address, AMPC_BF16, {0, 1, length}},
      .out = harness.allocate<3>(AMPC_F32, {1, side, side}, {0, side, 1}),
      .bias = {},
      .beforeGelu = {}};
  harness.prepare({matmul});
  harness.run();
  return matmul.out;
}

/// A peak that moves along the depth, times a bank of narrow filters. Most sums
/// are tiny beside their row's and their column's largest, and a log may
/// follow.
void checkFilterBank(bool isSigned, int64_t peakWidth) {
  constexpr int64_t kSide = 64, kLength = 256;
  Generator random(3);
  Harness harness;
  auto lines = [&] {
    return harness.allocate<3>(AMPC_BF16, {1, kSide, kLength}, {0, kLength, 1});
  };
  Strided<3> spectra = lines(), filters = lines();
  for (int64_t line = 0; line < kSide; ++line) {
    for (int64_t inner = 0; inner < kLength; ++inner) {
      double number =
          isSigned ? randomBf16(random) : std::abs(randomBf16(random));
      bool isPeak = std::abs(inner - line % 16 * 16) <= peakWidth;
      harness.set(spectra, {0, line, inner},
                  isPeak ? number : number * 0x1p-20);
      harness.set(filters, {0, line, inner},
                  std::abs(inner - line % 16 * 16) < 8);
    }
  }
  Strided<3> sums = multiplyLines(harness, spectra, filters, kSide, kLength);
  for (int64_t i = 0; i < kSide * kSide; ++i) {
    double exact = 0, squares = 0;
    for (int64_t inner = 0; inner < kLength; ++inner) {
      double term = harness.get(spectra, {0, i / kSide, inner}) *
                    harness.get(filters, {0, i % kSide, inner});
      exact += term;
      squares += term * term;
    }
    expect(std::abs(harness.get(sums, {0, i / kSide, i % kSide}) - exact) <=
               0x1p-8 * std::sqrt(squares),
           "a filter's small sum was lost");
  }
}

/// Each sum is as large as the lines' norms allow.
void checkEqualLines(double value) {
  constexpr int64_t kSide = 32, kLength = 256;
  Harness harness;
  Strided<3> lines =
      harness.allocate<3>(AMPC_BF16, {1, kSide, kLength}, {0, kLength, 1});
  for (int64_t i = 0; i < kSide * kLength; ++i)
    harness.set(lines, {0, i / kLength, i % kLength},
                i % kLength <= i / kLength * 8 ? value : 0);
  Strided<3> sums = multiplyLines(harness, lines, lines, kSide, kLength);
  for (int64_t line = 0; line < kSide; ++line)
    expect(harness.get(sums, {0, line, line}) ==
               value * value * double(line * 8 + 1),
           "a sum of squares overflowed");
}

} // namespace

void testIntegerMatmul() {
  auto all = [](double size) -> Size {
    return [=](int64_t, int64_t) { return size; };
  };
  auto channel = [](double size) -> Size {
    return [=](int64_t, int64_t inner) { return inner % 100 == 7 ? size : 1; };
  };
  auto element = [](double size) -> Size {
    return [=](int64_t line, int64_t inner) {
      return line == 20 && inner == 280 ? size : 1;
    };
  };
  Size usual = all(1);
  Size byLine = [](int64_t line, int64_t) {
    return std::ldexp(1, int(line % 9 * 10 - 40));
  };
  Size byDepth = [](int64_t, int64_t inner) {
    return std::ldexp(1, -int(inner % 40));
  };
  Size padded = [](int64_t line, int64_t inner) {
    return line % 32 < 13 && inner < 200;
  };
  Size holes = [](int64_t line, int64_t inner) {
    return (line < 32 ? line % 5 == 2 : line % 7 != 0) && inner % 90 > 35;
  };
  Size between = [](int64_t, int64_t inner) { return inner % 90 <= 35; };
  Size picks = [](int64_t line, int64_t inner) { return inner == line * 3; };
  const std::tuple<const char *, Size, Size> cases[] = {
      {"usual numbers", usual, usual},
      {"lines of any size", byLine, byLine},
      {"outliers", channel(0x1p10), usual},
      {"outliers that meet small numbers", channel(0x1p14), channel(0x1p-14)},
      {"outliers that meet zeros", channel(0x1p30), channel(0)},
      {"a choice among numbers of any size", byDepth, picks},
      {"padding", padded, usual},
      {"rows and depths of zeros", holes, usual},
      {"numbers that meet only zeros", holes, between},
      {"a NaN that meets only zeros", element(NAN), holes},
      {"zeros", all(0), usual},
      {"squares beyond f32", all(0x1p-90), all(0x1p80)},
      {"tiny results", all(0x1p-48), all(0x1p-48)},
      {"a NaN", element(NAN), padded},
      {"an infinity", element(INFINITY), usual}};
  for (const auto &[name, first, second] : cases) {
    for (bool isTransposed : {false, true}) {
      check(name, first, second, isTransposed);
      check(name, second, first, isTransposed);
    }
  }
  checkFilterBank(/*isSigned=*/true, 12);
  checkFilterBank(/*isSigned=*/false, 100);
  for (double value : {-255.0, 128.0, 181.0})
    checkEqualLines(value);
}

} // namespace ampc::test
