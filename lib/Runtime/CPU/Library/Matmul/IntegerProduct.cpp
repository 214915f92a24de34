#include "IntegerProduct.h"

#include <algorithm>
#include <cstdlib>
#include <immintrin.h>
#include <string_view>
#include <utility>

#define AMPC_AVX2 __attribute__((target("avx2,fma")))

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
  /// A bit for each line that is not all zeros, and for each of those whose
  /// elements have one sign, or nearly.
  uint32_t nonzero, oneSigned;
  /// False if a line is not finite, or its squares are beyond f32.
  bool fits;
};

int64_t wordBytes(int64_t depth) {
  return PackedMatrix(depth, kLanes, AMPC_BF16).bytes();
}

Half *wordsOf(const QuantizedLines &all, int64_t line) {
  return reinterpret_cast<Half *>(all.memory +
                                  line / kLanes * wordBytes(all.depth));
}

Scales &scalesOf(const QuantizedLines &all, int64_t line) {
  return reinterpret_cast<Scales *>(
      wordsOf(all, roundUp(all.lines, kLanes)))[line / kLanes];
}

Matrix transposed(Matrix matrix) {
  std::swap(matrix.rowStride, matrix.columnStride);
  return matrix;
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
  for (int64_t pair = 0; pair < pairs; pair += 2) {
#pragma unroll
    for (int64_t at = 0; at < 4; ++at) {
      Half word = words[2 * pair + at];
      __m256 *sums = &squares[at % 2][at / 2 * 2];
      sums[0] = _mm256_fmadd_ps(firstOf(word), firstOf(word), sums[0]);
      sums[1] = _mm256_fmadd_ps(secondOf(word), secondOf(word), sums[1]);
      bits[at % 2] |= word;
    }
  }

  __m256 factors[2], norms[2];
  Half isZero[2], fits[2];
  for (int64_t half = 0; half < 2; ++half) {
    __m256 *sums = squares[half];
    __m256 sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    isZero[half] = _mm256_cmpeq_epi32(bits[half] & _mm256_set1_epi16(0x7fff),
                                      _mm256_setzero_si256());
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
  scales.oneSigned = bitsOf(isOneSigned[0], isOneSigned[1]);
}

/// The sums of `Rows` lines of a left panel with all those of a right one.
template <int64_t Rows>
AMPC_AVX2 AMPC_INLINE inline void
multiplyTile(const int32_t *lhs, const Half *rhs, int64_t pairs, Half *out) {
  Half sums[Rows][2] = {};
#pragma nounroll
  for (const Half *end = rhs + 2 * pairs; rhs != end;
       rhs += 4, lhs += 2 * kLanes) {
#pragma unroll
    for (int64_t pair = 0; pair < 2; ++pair) {
      Half left = rhs[2 * pair], right = rhs[2 * pair + 1];
#pragma unroll
      for (int64_t row = 0; row < Rows; ++row) {
        Half factor = _mm256_set1_epi32(lhs[pair * kLanes + row]);
        Half first = _mm256_madd_epi16(factor, left),
             second = _mm256_madd_epi16(factor, right);
        // These fix the order. The compiler would otherwise gather many
        // products before it adds any, and run out of registers.
        asm volatile("" : "+x"(first), "+x"(second));
        sums[row][0] = _mm256_add_epi32(sums[row][0], first);
        sums[row][1] = _mm256_add_epi32(sums[row][1], second);
        asm volatile("" : "+x"(sums[row][0]), "+x"(sums[row][1]));
      }
    }
  }
  std::memcpy(out, sums, sizeof(sums));
}

/// Whether the sums stand well above the error of quantizing, which is 10,000
/// at most on average. Those of unrelated lines are over 1,500 times as large.
///
/// Each row and each column needs a large sum. Another sum may be small where
/// its terms cancel, as it then has few digits in bf16 too. But it may not if
/// both its lines have one sign, or are so sparse that their large elements may
/// not meet.
AMPC_AVX2 AMPC_INLINE inline bool
areAccurate(const Half *sums, const Scales &rows, const Scales &columns) {
  constexpr float kLeastDensities = 0.25;
  Half least = _mm256_set1_epi32(1 << 22);
  __m256 left = _mm256_load_ps(columns.density),
         right = _mm256_load_ps(columns.density + 8);
  uint32_t goodRows = 0, goodColumns = 0, spoiled = 0;
#pragma unroll
  for (int64_t row = 0; row < kLanes; ++row) {
    uint32_t large =
        bitsOf(_mm256_cmpgt_epi32(_mm256_abs_epi32(sums[2 * row]), least),
               _mm256_cmpgt_epi32(_mm256_abs_epi32(sums[2 * row + 1]), least));
    goodRows |= uint32_t(large != 0) << row;
    goodColumns |= large;
    __m256 needed = _mm256_set1_ps(kLeastDensities - rows.density[row]);
    uint32_t sparse = bitsOf(Half(_mm256_cmp_ps(left, needed, _CMP_LT_OQ)),
                             Half(_mm256_cmp_ps(right, needed, _CMP_LT_OQ)));
    spoiled |=
        (sparse | (rows.oneSigned >> row & 1 ? columns.oneSigned : 0)) & ~large;
  }
  return goodRows == rows.nonzero && goodColumns == columns.nonzero &&
         spoiled == 0;
}

struct Panel {
  const Half *words;
  const Scales &scales;
  int64_t lines;
};

/// Returns false, and writes nothing, if integers would not do.
AMPC_AVX2 bool multiplyPanels(Panel lhs, Panel rhs, int64_t pairs, Matrix out,
                              bool accumulates) {
  if (!lhs.scales.fits || !rhs.scales.fits)
    return false;
  bool isZero = lhs.scales.nonzero == 0 || rhs.scales.nonzero == 0;
  if (isZero && accumulates)
    return true;
  auto *results = reinterpret_cast<float *>(out.data);
  for (int64_t row = 0; row < lhs.lines; ++row)
    __builtin_prefetch(results + row * out.rowStride, /*write*/ 1);

  // Six rows fill the registers. Lines of zeros, such as padding, cost nothing.
  Half sums[2 * kLanes];
  const auto *factors = reinterpret_cast<const int32_t *>(lhs.words);
  auto pairsOf = [&](uint32_t lines) {
    return !isZero && lhs.scales.nonzero & lines ? pairs : 0;
  };
  multiplyTile<6>(factors, rhs.words, pairsOf(0x003f), sums);
  multiplyTile<5>(factors + 6, rhs.words, pairsOf(0x07c0), sums + 12);
  multiplyTile<5>(factors + 11, rhs.words, pairsOf(0xf800), sums + 22);
  if (!isZero && !areAccurate(sums, lhs.scales, rhs.scales))
    return false;

  auto ofColumns = load<Floats>(rhs.scales.ofLine);
  for (int64_t row = 0; row < lhs.lines; ++row) {
    float *result = results + row * out.rowStride;
    Floats sum =
        __builtin_convertvector(load<Vector<int32_t>>(sums + 2 * row), Floats) *
        (lhs.scales.ofLine[row] * ofColumns);
    if (accumulates)
      sum += loadFloats<AMPC_F32>(result, rhs.lines);
    storeFloats<AMPC_F32>(result, sum, rhs.lines);
  }
  return true;
}

Panel panelOf(const QuantizedLines &all, int64_t line) {
  return {wordsOf(all, line), scalesOf(all, line),
          std::min(kLanes, all.lines - line)};
}

int64_t pairsOf(int64_t depth) {
  return wordBytes(depth) / int64_t(2 * sizeof(Half));
}

} // namespace

bool gainsFromIntegers(const Matmul &matmul, bool keepsRhs) {
  constexpr int64_t kFewestLines = 32, kLeastDepth = 64;
  const char *setting = std::getenv("AMPC_INTEGER_PRODUCTS");
  if (setting && std::string_view(setting) == "0")
    return false;
  return matmul.lhs.type == AMPC_BF16 && supports(dnnl_cpu_isa_avx2) &&
         matmul.m >= (keepsRhs ? kLanes : kFewestLines) &&
         matmul.n >= kFewestLines && matmul.k >= kLeastDepth;
}

int64_t QuantizedLines::panelBytes(int64_t depth) {
  return wordBytes(depth) + int64_t(sizeof(Scales));
}

void QuantizedLines::quantize() const {
  PackedMatrix(depth, lines, AMPC_BF16).pack(source, memory);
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
    : lhs(lhs), rows(transposed(lhs), depth, rows, scratch),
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
    PackedMatrix(depth, width, AMPC_F32)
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
  widenedColumn = -1;
  for (int64_t column = 0; column < rhs.lines; column += kLanes) {
    Panel right = panelOf(rhs, column);
    for (int64_t row = 0; row < rows.lines; row += kLanes) {
      (first.runs > 0 ? first : second).fetch(runsPerProduct);
      if (!multiplyPanels(panelOf(rows, row), right, pairs,
                          out.from(row, column), accumulates))
        multiplyInF32(rhs, row, column, out.from(row, column), accumulates);
    }
  }
}

} // namespace ampc::runtime::cpu
