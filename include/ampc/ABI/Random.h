// The counter-based generator. The compiler emits the same arithmetic into
// kernels, so a mask can be recomputed anywhere and is never stored.
//
// This file is also compiled for the GPU, where there is no C++ library.

#ifndef AMPC_ABI_RANDOM_H
#define AMPC_ABI_RANDOM_H

#include <stdint.h> // NOLINT(modernize-deprecated-headers)

namespace ampc::random {

/// A bijection of three xor-shifts with a multiplication between each pair.
template <typename Word>
struct Mixer {
  unsigned shifts[3];
  Word factors[2];

  constexpr Word operator()(Word x) const {
    x = (x ^ (x >> shifts[0])) * factors[0];
    x = (x ^ (x >> shifts[1])) * factors[1];
    return x ^ (x >> shifts[2]);
  }
};

/// The constants of SplitMix64 and of the lowbias32 hash.
inline constexpr Mixer<uint64_t> mix64{
    {30, 27, 31}, {0xbf58476d1ce4e5b9, 0x94d049bb133111eb}};
inline constexpr Mixer<uint32_t> mix32{{16, 15, 16}, {0x7feb352d, 0x846ca68b}};
inline constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
inline constexpr uint32_t kGoldenRatio32 = kGoldenRatio >> 32;
inline constexpr unsigned kUniformBits = 24, kFoldShift = 16;
/// This many consecutive elements, from a multiple of it, share one hash.
inline constexpr unsigned kGroupBits = 3, kGroupSize = 1 << kGroupBits;

constexpr uint64_t key(uint64_t seed, uint64_t counter, uint64_t stream) {
  return mix64(mix64(seed + kGoldenRatio * counter) +
               kGoldenRatio * (stream + 1));
}

/// The low bits of a product are poorly mixed, so they take in the high ones.
constexpr uint32_t foldDown(uint32_t product) {
  return product ^ (product >> kFoldShift);
}

/// The hash of a group of elements.
struct Group {
  /// Of the elements from the row-major index `number * kGroupSize` on.
  static constexpr Group at(uint64_t key, uint64_t number) {
    uint32_t hash = mix32(uint32_t(number) ^ uint32_t(key));
    uint32_t offset = uint32_t(key >> 32) + uint32_t(number >> 32);
    return {foldDown((hash + offset) * mix32.factors[0]), hash | 1};
  }

  /// An element's integer of `kUniformBits` bits. With fewer steps, or a fixed
  /// first factor, the pattern of a group's eight elements is measurably
  /// uneven.
  constexpr uint32_t draw(uint32_t place) const {
    uint32_t product = (salt ^ (place * kGoldenRatio32)) * factor;
    return (foldDown(product) * mix32.factors[1]) >> (32 - kUniformBits);
  }

  uint32_t salt, factor;
};

/// The number in [0, 1) for the element at a row-major `index`.
constexpr float uniform(uint64_t key, uint64_t index) {
  uint32_t drawn = Group::at(key, index / kGroupSize).draw(index % kGroupSize);
  return float(int32_t(drawn)) / (1 << kUniformBits);
}

/// The least draw that dropout keeps: `uniform` is then at least the rate.
constexpr uint32_t leastKept(float rate) {
  float scaled = rate * (1 << kUniformBits);
  return uint32_t(scaled) + (float(uint32_t(scaled)) < scaled);
}

} // namespace ampc::random

#endif // AMPC_ABI_RANDOM_H
