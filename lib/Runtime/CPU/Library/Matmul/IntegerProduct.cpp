#include "IntegerProduct.h"
#include "IntegerSums.h"
#include "Library/Primitive.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <immintrin.h>
#include <string_view>
#include <utility>

#define AMPC_AVX2 __attribute__((target("avx2,fma,popcnt")))

namespace ampc::runtime::cpu {
namespace {

/// A word holds two neighbours along the depth, and a vector half a panel's
/// lines.
using Half = __m256i;
constexpr int64_t kFloatBytes = sizeof(float);

/// What follows the panels' words in memory, one for each panel.
struct alignas(64) Scales {
  /// Zero for a line of zeros.
  float ofLine[kLanes];
  /// About the share of the line that its large elements fill: the squared mean
  /// of the magnitudes over their mean square. One for a line of zeros.
  float density[kLanes];
  float leastDensity;
  /// A bit for each line that is not all zeros, and for each of those whose
  /// elements have one sign, or nearly.
  uint32_t nonzero, oneSigned;
  /// A bit for each group of pairs in which some line is not all zeros.
  uint32_t groups;
  /// False if a line is not finite, or its squares are beyond f32.
  bool fits;
};

PackedMatrix packed(int64_t depth, int64_t lines, ampc_type type) {
  return {depth, lines, type, /*forRegisters=*/true};
}

int64_t wordBytes(int64_t depth) {
  return packed(depth, kLanes, AMPC_BF16).bytes();
}

Half *wordsOf(const QuantizedLines &all, int64_t line) {
  return reinterpret_cast<Half *>(all.memory +
                                  line / kLanes * wordBytes(all.depth));
}

Scales &scalesOf(const QuantizedLines &all, int64_t line) {
  return reinterpret_cast<Scales *>(
      wordsOf(all, roundUp(all.lines, kLanes)))[line / kLanes];
}

AMPC_AVX2 AMPC_INLINE inline __m256 firstOf(Half pair) {
  return __m256(_mm256_slli_epi32(pair, 16));
}

AMPC_AVX2 AMPC_INLINE inline __m256 secondOf(Half pair) {
  return __m256(_mm256_blend_epi16(pair, _mm256_setzero_si256(), 0x55));
}

AMPC_AVX2 AMPC_INLINE inline uint32_t bitsOf(Half low, Half high) {
  return _mm256_movemask_ps(__m256(low)) | _mm256_movemask_ps(__m256(high))
                                               << 8;
}

/// Turns a panel of bf16 pairs into integers, in place.
AMPC_AVX2 void quantizePanel(Half *words, int64_t pairs, Scales &scales) {
  __m256 squares[2][4] = {};
  Half bits[2] = {};
  Half magnitudeBits = _mm256_set1_epi16(0x7fff);
  scales.groups = 0;
  for (int64_t pair = 0, group = 0; pair < pairs; ++group) {
    Half inGroup[2] = {};
    for (int64_t end = std::min(pair + kGroupPairs, pairs); pair < end;
         pair += 2) {
#pragma unroll
      for (int64_t at = 0; at < 4; ++at) {
        Half word = words[2 * pair + at];
        __m256 *sums = &squares[at % 2][at / 2 * 2];
        sums[0] = _mm256_fmadd_ps(firstOf(word), firstOf(word), sums[0]);
        sums[1] = _mm256_fmadd_ps(secondOf(word), secondOf(word), sums[1]);
        inGroup[at % 2] |= word;
      }
    }
    bits[0] |= inGroup[0];
    bits[1] |= inGroup[1];
    scales.groups |=
        uint32_t(!_mm256_testz_si256(inGroup[0] | inGroup[1], magnitudeBits))
        << group;
  }

  __m256 factors[2], norms[2];
  Half isZero[2], fits[2];
  for (int64_t half = 0; half < 2; ++half) {
    __m256 *sums = squares[half];
    __m256 sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    isZero[half] =
        _mm256_cmpeq_epi32(bits[half] & magnitudeBits, _mm256_setzero_si256());
    // Within these bounds, no square that matters is lost, and the product of
    // two scales is a normal number.
    Half isUsual =
        Half(_mm256_cmp_ps(sum, _mm256_set1_ps(0x1p-96F), _CMP_GE_OQ)) &
        Half(_mm256_cmp_ps(sum, _mm256_set1_ps(0x1p96F), _CMP_LE_OQ));
    fits[half] = isZero[half] | isUsual;
    // The norm's power of two. A bf16 below 2^15 rounds to 32640 at most.
    __m256 norm = _mm256_sqrt_ps(sum * 1.0001F);
    auto power = __m256(Half(norm) & _mm256_set1_epi32(0x7f800000));
    factors[half] = __m256(Half(_mm256_set1_ps(0x1p14F) / power) & isUsual);
    norms[half] = norm * factors[half];
    _mm256_store_ps(scales.ofLine + 8 * half,
                    __m256(Half(power * 0x1p-14F) & isUsual));
  }
  scales.nonzero = bitsOf(~isZero[0], ~isZero[1]);
  scales.fits = bitsOf(~fits[0], ~fits[1]) == 0;

  // A sum with this has the nearest integer in its lowest bits.
  __m256 shifter = _mm256_set1_ps(0x1.8p23F);
  Half ones = _mm256_set1_epi16(1), totals[2] = {}, magnitudes[2] = {};
  for (int64_t pair = 0; pair < pairs; ++pair) {
#pragma unroll
    for (int64_t half = 0; half < 2; ++half) {
      Half &word = words[2 * pair + half];
      auto first = Half(_mm256_fmadd_ps(firstOf(word), factors[half], shifter));
      auto second =
          Half(_mm256_fmadd_ps(secondOf(word), factors[half], shifter));
      word = _mm256_blend_epi16(first, _mm256_slli_epi32(second, 16), 0xAA);
      totals[half] =
          _mm256_add_epi32(totals[half], _mm256_madd_epi16(word, ones));
      magnitudes[half] = _mm256_add_epi32(
          magnitudes[half], _mm256_madd_epi16(_mm256_abs_epi16(word), ones));
    }
  }

  Half isOneSigned[2];
  for (int64_t half = 0; half < 2; ++half) {
    __m256 sum = _mm256_cvtepi32_ps(magnitudes[half]),
           ratio = sum / norms[half];
    _mm256_store_ps(scales.density + 8 * half,
                    _mm256_blendv_ps(ratio * ratio / float(2 * pairs),
                                     _mm256_set1_ps(1), __m256(isZero[half])));
    isOneSigned[half] =
        Half(_mm256_cmp_ps(_mm256_cvtepi32_ps(_mm256_abs_epi32(totals[half])),
                           sum * 0.95F, _CMP_GT_OQ));
  }
  scales.leastDensity = __builtin_reduce_min(load<Floats>(scales.density));
  scales.oneSigned = bitsOf(isOneSigned[0], isOneSigned[1]);
}

/// A large sum stands well above the error of quantizing, which is 10,000 at
/// most on average. Those of unrelated lines are over 1,500 times as large.
constexpr int32_t kLargeSum = 1 << 22;
constexpr float kLeastDensities = 0.25;

AMPC_AVX2 AMPC_INLINE inline uint32_t largeAmong(Half low, Half high) {
  Half bound = _mm256_set1_epi32(kLargeSum - 1);
  return bitsOf(_mm256_cmpgt_epi32(low, bound),
                _mm256_cmpgt_epi32(high, bound));
}

/// Whether each row and each column has a large sum, or else is all zeros.
AMPC_AVX2 AMPC_INLINE inline bool
haveLargeSums(const Half *sums, const Scales &rows, const Scales &columns) {
  Half highBits = _mm256_set1_epi32(-kLargeSum), left = {}, right = {};
  int largeRows = 0;
#pragma unroll
  for (int64_t row = 0; row < kLanes; ++row) {
    Half low = _mm256_abs_epi32(sums[2 * row]),
         high = _mm256_abs_epi32(sums[2 * row + 1]);
    left |= low;
    right |= high;
    largeRows += !_mm256_testz_si256(low | high, highBits);
  }
  return largeRows == std::popcount(rows.nonzero) &&
         largeAmong(left, right) == columns.nonzero;
}

/// A sum may be small where its terms cancel, as it then has few digits in bf16
/// too. But it may not if both its lines have one sign, or are so sparse that
/// their large elements may not meet.
AMPC_AVX2 AMPC_INLINE inline bool
hasSuspectSum(const Half *sums, const Scales &rows, const Scales &columns) {
  if (rows.leastDensity + columns.leastDensity >= kLeastDensities &&
      (rows.oneSigned == 0 || columns.oneSigned == 0))
    return false;
  __m256 left = _mm256_load_ps(columns.density),
         right = _mm256_load_ps(columns.density + 8);
  for (int64_t row = 0; row < kLanes; ++row) {
    __m256 needed = _mm256_set1_ps(kLeastDensities - rows.density[row]);
    uint32_t sparse = bitsOf(Half(_mm256_cmp_ps(left, needed, _CMP_LT_OQ)),
                             Half(_mm256_cmp_ps(right, needed, _CMP_LT_OQ)));
    uint32_t oneSigned = rows.oneSigned >> row & 1 ? columns.oneSigned : 0;
    if ((sparse | oneSigned) & ~largeAmong(_mm256_abs_epi32(sums[2 * row]),
                                           _mm256_abs_epi32(sums[2 * row + 1])))
      return true;
  }
  return false;
}

struct Panel {
  const Half *words;
  const Scales *scales;
  int64_t lines;
};

/// Adds the scaled sums to `out`, or with `Accumulates` false overwrites it.
template <bool Accumulates>
AMPC_AVX2 AMPC_INLINE inline void storeSums(const Half *sums, const Panel &lhs,
                                            const Panel &rhs, int64_t columns,
                                            Matrix out) {
  auto ofColumns = load<Floats>(rhs.scales->ofLine);
  auto *result = reinterpret_cast<float *>(out.data);
  for (int64_t row = 0; row < lhs.lines; ++row, result += out.rowStride) {
    Floats sum =
        __builtin_convertvector(load<Vector<int32_t>>(sums + 2 * row), Floats);
    Floats scale = lhs.scales->ofLine[row] * ofColumns;
    storeFloats<AMPC_F32>(
        result,
        Accumulates ? sum * scale + loadFloats<AMPC_F32>(result, columns)
                    : sum * scale,
        columns);
  }
}

/// Returns false, and writes nothing, if integers would not do.
AMPC_AVX2 AMPC_INLINE inline bool multiplyPanels(const Panel &lhs,
                                                 const Panel &rhs,
                                                 int64_t pairs, Matrix out,
                                                 bool accumulates) {
  const Scales &rows = *lhs.scales, &columns = *rhs.scales;
  if (!rows.fits || !columns.fits)
    return false;
  // Zeros, such as the gradients of padding, cost nothing.
  uint32_t groups = rows.groups & columns.groups;
  if (groups == 0 && accumulates)
    return true;
  for (int64_t row = 0; row < lhs.lines; ++row)
    __builtin_prefetch(reinterpret_cast<float *>(out.data) +
                           row * out.rowStride,
                       /*write*/ 1);

  alignas(64) Half sums[2 * kLanes];
  sumPanels({.lhs = reinterpret_cast<const int32_t *>(lhs.words),
             .rhs = reinterpret_cast<const int32_t *>(rhs.words),
             .pairs = pairs,
             .rows = rows.nonzero,
             .groups = groups},
            reinterpret_cast<int32_t *>(sums));
  if (groups != 0 && (!haveLargeSums(sums, rows, columns) ||
                      hasSuspectSum(sums, rows, columns)))
    return false;

  // With a constant width, every check of an edge folds away.
  if (rhs.lines < kLanes)
    (accumulates ? storeSums<true> : storeSums<false>)(sums, lhs, rhs,
                                                       rhs.lines, out);
  else if (accumulates)
    storeSums<true>(sums, lhs, rhs, kLanes, out);
  else
    storeSums<false>(sums, lhs, rhs, kLanes, out);
  return true;
}

/// The panel that starts at `line`, given the first one.
AMPC_INLINE inline Panel panelAt(const Panel &first, int64_t line,
                                 int64_t pairs) {
  return {first.words + line / kLanes * 2 * pairs, first.scales + line / kLanes,
          std::min(kLanes, first.lines - line)};
}

int64_t pairsOf(int64_t depth) {
  return wordBytes(depth) / int64_t(2 * sizeof(Half));
}

} // namespace

bool gainsFromIntegers(ampc_type type, ProductSizes sizes, bool keepsRhs) {
  constexpr int64_t kFewestLines = 32, kFewestKeptRows = 8, kLeastDepth = 64;
  const char *setting = std::getenv("AMPC_INTEGER_PRODUCTS");
  if (setting && std::string_view(setting) == "0")
    return false;
  // Without VNNI, AVX-512 has too few ports to add as fast as it multiplies.
  bool isFaster = supports(dnnl_cpu_isa_avx512_core)
                      ? supports(dnnl_cpu_isa_avx512_core_vnni)
                      : supports(dnnl_cpu_isa_avx2);
  return isFaster && type == AMPC_BF16 && computeType(type) == AMPC_F32 &&
         sizes.m >= (keepsRhs ? kFewestKeptRows : kFewestLines) &&
         sizes.n >= kFewestLines && sizes.k >= kLeastDepth;
}

int64_t QuantizedLines::panelBytes(int64_t depth) {
  return wordBytes(depth) + int64_t(sizeof(Scales));
}

void QuantizedLines::quantize() const {
  packed(depth, lines, AMPC_BF16).pack(source, memory);
  for (int64_t line = 0; line < lines; line += kLanes)
    quantizePanel(wordsOf(*this, line), pairsOf(depth), scalesOf(*this, line));
}

int64_t IntegerProduct::scratchBytes(int64_t rows, int64_t depth) {
  int64_t panels = ceilDiv(rows, kLanes);
  return panels * QuantizedLines::panelBytes(depth) +
         (panels + 1) * kLanes * depth * kFloatBytes;
}

IntegerProduct::IntegerProduct(Matrix lhs, int64_t rows, int64_t depth,
                               std::byte *scratch)
    : lhs(lhs), rows(lhs.transposed(), depth, rows, scratch),
      wideColumns(scratch +
                  ceilDiv(rows, kLanes) * QuantizedLines::panelBytes(depth)),
      wideRows(wideColumns + kLanes * depth * kFloatBytes) {
  static_assert(kMostRows / kLanes <= 8 * sizeof(widenedRowPanels));
  this->rows.quantize();
}

void IntegerProduct::multiplyInF32(const QuantizedLines &rhs, int64_t row,
                                   int64_t column, Matrix out,
                                   bool accumulates) {
  int64_t depth = rows.depth, height = std::min(kLanes, rows.lines - row),
          width = std::min(kLanes, rhs.lines - column);
  Matrix dense = Matrix{wideRows, AMPC_F32, depth}.from(row);
  if (uint32_t bit = 1U << row / kLanes; !(widenedRowPanels & bit)) {
    copyMatrix(lhs.from(row), dense, height, depth);
    widenedRowPanels |= bit;
  }
  if (std::exchange(widenedColumn, column) != column)
    packed(depth, width, AMPC_F32)
        .pack(rhs.source.from(0, column), wideColumns);
  multiplyInRegisters(
      dense, {reinterpret_cast<float *>(wideColumns), kLanes, depth * kLanes},
      out, {height, width, depth}, accumulates);
}

void IntegerProduct::multiply(const QuantizedLines &rhs, Matrix out,
                              bool accumulates,
                              std::array<Lookahead, 2> ahead) {
  auto &[first, second] = ahead;
  int64_t products = ceilDiv(rows.lines, kLanes) * ceilDiv(rhs.lines, kLanes);
  int64_t runsPerProduct = ceilDiv(first.runs + second.runs, products),
          pairs = pairsOf(rhs.depth);
  Panel allLeft{wordsOf(rows, 0), &scalesOf(rows, 0), rows.lines};
  Panel allRight{wordsOf(rhs, 0), &scalesOf(rhs, 0), rhs.lines};
  widenedColumn = -1;
  [&]() AMPC_AVX2 {
    for (int64_t column = 0; column < allRight.lines; column += kLanes) {
      Panel right = panelAt(allRight, column, pairs);
      for (int64_t row = 0; row < allLeft.lines; row += kLanes) {
        (first.runs > 0 ? first : second).fetch(runsPerProduct);
        if (!multiplyPanels(panelAt(allLeft, row, pairs), right, pairs,
                            out.from(row, column), accumulates))
          multiplyInF32(rhs, row, column, out.from(row, column), accumulates);
      }
    }
  }();
}

} // namespace ampc::runtime::cpu
