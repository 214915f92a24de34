#include "IntegerSums.h"

#include <algorithm>
#include <array>
#include <bit>
#include <immintrin.h>
#include <span>
#include <utility>

namespace ampc::runtime::cpu {
namespace {

/// Sums some adjacent rows, from `top` on.
using TileKernel = void(const PanelPair &panels, int64_t top, int32_t *sums);

/// Removes the lowest run of ones, and returns its first bit and its end.
AMPC_INLINE inline std::pair<int64_t, int64_t> takeRun(uint32_t &bits) {
  int first = std::countr_zero(bits);
  int end = first + std::countr_one(bits >> first);
  bits = bits >> end << end;
  return {first, end};
}

/// A place in both panels, within a run of groups.
struct Cursor {
  AMPC_INLINE Cursor(const PanelPair &panels, int64_t row, uint32_t &groups) {
    auto [first, last] = takeRun(groups);
    lhs = panels.lhs + first * kGroupPairs * kLanes + row;
    rhs = panels.rhs + first * kGroupPairs * kLanes;
    end = panels.rhs + std::min(last * kGroupPairs, panels.pairs) * kLanes;
  }

  AMPC_INLINE void skipTwoPairs() {
    lhs += 2 * kLanes;
    rhs += 2 * kLanes;
    // The compiler would index both panels by one register, which loads slower.
    asm("" : "+r"(lhs), "+r"(rhs));
  }

  const int32_t *lhs, *rhs, *end;
};

/// A row's sums take two vectors.
template <int64_t Rows, bool HasVnni>
[[gnu::target("avx2")]] void sumWithAvx2(const PanelPair &panels, int64_t top,
                                         int32_t *out) {
  __m256i sums[Rows][2] = {};
  for (uint32_t groups = panels.groups; groups != 0;) {
#pragma nounroll
    for (Cursor at(panels, top, groups); at.rhs != at.end; at.skipTwoPairs()) {
#pragma unroll
      for (int64_t pair = 0; pair < 2; ++pair) {
        int64_t word = pair * kLanes;
        const auto *rhs = reinterpret_cast<const __m256i *>(at.rhs + word);
        __m256i left = rhs[0], right = rhs[1];
#pragma unroll
        for (int64_t row = 0; row < Rows; ++row) {
          auto &[low, high] = sums[row];
          __m256i factor = _mm256_set1_epi32(at.lhs[word + row]);
          if constexpr (HasVnni) {
            asm("%{vex%} vpdpwssd %2, %1, %0"
                : "+x"(low)
                : "x"(factor), "x"(left));
            asm("%{vex%} vpdpwssd %2, %1, %0"
                : "+x"(high)
                : "x"(factor), "x"(right));
          } else {
            __m256i first = _mm256_madd_epi16(factor, left),
                    second = _mm256_madd_epi16(factor, right);
            // These fix the order. The compiler would otherwise gather many
            // products before it adds any, and run out of registers.
            asm volatile("" : "+x"(first), "+x"(second));
            low = _mm256_add_epi32(low, first);
            high = _mm256_add_epi32(high, second);
          }
          asm volatile("" : "+x"(low), "+x"(high));
        }
      }
    }
  }
  std::memcpy(out + top * kLanes, sums, sizeof(sums));
}

/// A row's sums take one vector. Even and odd pairs are summed apart, since one
/// sum for each row would leave the multipliers waiting.
template <int64_t Rows>
[[gnu::target("avx512f,avx512vnni"), clang::min_vector_width(512)]] void
sumWithAvx512(const PanelPair &panels, int64_t top, int32_t *out) {
  __m512i sums[Rows][2] = {};
  for (uint32_t groups = panels.groups; groups != 0;) {
#pragma nounroll
    for (Cursor at(panels, top, groups); at.rhs != at.end; at.skipTwoPairs()) {
#pragma unroll
      for (int64_t pair = 0; pair < 2; ++pair) {
        int64_t word = pair * kLanes;
        __m512i rhs = _mm512_load_si512(at.rhs + word);
#pragma unroll
        for (int64_t row = 0; row < Rows; ++row)
          sums[row][pair] = _mm512_dpwssd_epi32(
              sums[row][pair], rhs, _mm512_set1_epi32(at.lhs[word + row]));
      }
    }
  }
#pragma unroll
  for (int64_t row = 0; row < Rows; ++row)
    _mm512_store_si512(out + (top + row) * kLanes,
                       _mm512_add_epi32(sums[row][0], sums[row][1]));
}

/// The kernels of one instruction set.
struct Kernels {
  /// For one row, for two, and so on until the registers are full.
  std::span<TileKernel *const> tiles;
  /// For all the rows, which is the usual case.
  void (*whole)(const PanelPair &panels, int32_t *sums);
};

template <bool HasVnni>
[[gnu::target("avx2"), gnu::flatten]] void
sumAllWithAvx2(const PanelPair &panels, int32_t *sums) {
  sumWithAvx2<6, HasVnni>(panels, 0, sums);
  sumWithAvx2<5, HasVnni>(panels, 6, sums);
  sumWithAvx2<5, HasVnni>(panels, 11, sums);
}

void sumAllWithAvx512(const PanelPair &panels, int32_t *sums) {
  sumWithAvx512<8>(panels, 0, sums);
  sumWithAvx512<8>(panels, 8, sums);
}

template <bool HasVnni>
constexpr auto kAvx2Tiles = []<size_t... I>(std::index_sequence<I...>) {
  return std::array{sumWithAvx2<I + 1, HasVnni>...};
}(std::make_index_sequence<6>());

constexpr auto kAvx512Tiles = []<size_t... I>(std::index_sequence<I...>) {
  return std::array{sumWithAvx512<I + 1>...};
}(std::make_index_sequence<8>());

Kernels chooseKernels() {
  if (supports(dnnl_cpu_isa_avx512_core_vnni))
    return {kAvx512Tiles, sumAllWithAvx512};
  if (supports(dnnl_cpu_isa_avx2_vnni))
    return {kAvx2Tiles<true>, sumAllWithAvx2<true>};
  return {kAvx2Tiles<false>, sumAllWithAvx2<false>};
}

} // namespace

void sumPanels(const PanelPair &panels, int32_t *sums) {
  static const Kernels kernels = chooseKernels();
  uint32_t rows = panels.rows;
  if (rows + 1 == 1 << kLanes)
    return kernels.whole(panels, sums);
  std::fill_n(sums, kLanes * kLanes, 0);
  // A low tile spends its time on loads, so only wide gaps are left out.
  uint32_t span = (1 << std::bit_width(rows)) - (rows & -rows);
  if (rows != 0 && 2 * std::popcount(rows) > std::popcount(span))
    rows = span;
  auto most = uint32_t(kernels.tiles.size());
  while (rows != 0) {
    auto [top, end] = takeRun(rows);
    for (uint32_t tiles = (uint32_t(end - top) + most - 1) / most; tiles > 0;
         --tiles) {
      uint32_t height = uint32_t(end - top) / tiles;
      kernels.tiles[height - 1](panels, top, sums);
      top += height;
    }
  }
}

} // namespace ampc::runtime::cpu
