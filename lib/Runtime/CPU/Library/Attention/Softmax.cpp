#include "Softmax.h"
#include "Library/Simd.h"
#include "ampc/ABI/Random.h"

#include <algorithm>
#include <limits>
#include <numbers>

namespace ampc::runtime::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr Vector<int32_t> kLaneIndex{0, 1, 2,  3,  4,  5,  6,  7,
                                     8, 9, 10, 11, 12, 13, 14, 15};

/// e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2. Keeps a NaN.
AMPC_INLINE inline Floats exponential(Floats x) {
  // Adding this leaves n + 127, the exponent field of 2^n, in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  constexpr float kLn2High = 0x1.62ep-1f;
  constexpr float kLn2Low = std::numbers::ln2 - kLn2High;
  constexpr float kUnderflow = -87;
  Floats shifted = x * std::numbers::log2e_v<float> + kRounder;
  Floats n = shifted - kRounder;
  Floats r = x - n * kLn2High - n * kLn2Low;
  Floats series = 1.f / 720;
  for (float coefficient : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f})
    series = series * r + coefficient;
  return x < kUnderflow ? Floats(0) : series * Floats(Words(shifted) << 23);
}

AMPC_INLINE inline float sumLanes(Floats x) {
  auto eight = x.lo + x.hi;
  auto four = eight.lo + eight.hi;
  auto two = four.lo + four.hi;
  return two.x + two.y;
}

/// Passes over NaNs, which reach the sum of exponentials anyway.
template <typename V>
AMPC_INLINE inline V larger(V kept, V other) {
  return other > kept ? other : kept;
}

AMPC_INLINE inline float maxLanes(Floats x) {
  auto eight = larger(x.lo, x.hi);
  auto four = larger(eight.lo, eight.hi);
  auto two = larger(four.lo, four.hi);
  return larger<float>(two.x, two.y);
}

// These two give zero weights to a query that sees no key.
float shiftFor(float maximum) { return maximum == -kInfinity ? 0 : maximum; }
float inverseOf(float sum) { return sum == 0 ? 0 : 1 / sum; }

AMPC_INLINE inline void scaleRow(Matrix sums, int64_t row, float factor) {
  auto *line = reinterpret_cast<float *>(sums.at(row));
  for (int64_t column = 0; column < sums.rowStride; ++column)
    line[column] *= factor;
}

/// One query's part of a tile. Both directions get their scores here, since
/// beside a huge mask the least change in rounding would wreck the weights.
class ScoreRow {
public:
  AMPC_INLINE ScoreRow(const ScoreTile &tile, int64_t row)
      : scores(tile.scores + row * tile.keys), scale(tile.attention.scale),
        dropout(tile.attention.dropout), randomKey(tile.randomKey) {
    const Attention &attention = tile.attention;
    int64_t query = tile.firstQuery + row, end = attention.keys;
    if (attention.causal)
      end = std::min(end, query + 1);
    visible = std::min(end - tile.firstKey, tile.keys);
    randomIndex = tile.randomIndex + query * attention.keys + tile.firstKey;
    if (tile.mask) {
      maskStride = attention.mask->strides[3];
      mask = tile.mask + query * attention.mask->strides[2] +
             tile.firstKey * maskStride;
    }
  }

  /// The scaled and masked scores from `key` on, with -inf for unseen keys.
  AMPC_INLINE Floats at(int64_t key) const {
    Floats score = load<Floats>(scores + key) * scale + maskAt(key);
    return kLaneIndex < int32_t(visible - key) ? score : Floats(-kInfinity);
  }

  /// Whether the mask is above `bound`, or NaN, for a key that this query sees
  /// in the vector from `key` on.
  AMPC_INLINE bool maskExceeds(int64_t key, float bound) const {
    return __builtin_reduce_or(~(maskAt(key) <= bound) &
                               (kLaneIndex < int32_t(visible - key)));
  }

  /// What dropout multiplies the weights from `key` on by.
  AMPC_INLINE Floats keptAt(int64_t key) const {
    if (dropout == 0)
      return 1;
    // The lanes may start within a group, and then reach into one more.
    uint64_t first = randomIndex + key;
    Words places = Words(kLaneIndex) + uint32_t(first % random::kGroupSize);
    Words salts = 0, factors = 0;
#pragma clang loop unroll(full)
    for (uint32_t next = 0; next <= kLanes / random::kGroupSize; ++next) {
      auto group =
          random::Group::at(randomKey, first / random::kGroupSize + next);
      auto isReached = places >= next * random::kGroupSize;
      salts = isReached ? Words(group.salt) : salts;
      factors = isReached ? Words(group.factor) : factors;
    }
    uint32_t salt[kLanes], factor[kLanes], place[kLanes], drawn[kLanes];
    store(salt, salts);
    store(factor, factors);
    store(place, places % random::kGroupSize);
#pragma clang loop vectorize_width(kLanes) unroll(disable)
    for (int lane = 0; lane < kLanes; ++lane)
      drawn[lane] = random::Group{salt[lane], factor[lane]}.draw(place[lane]);
    return load<Words>(drawn) >= random::leastKept(dropout)
               ? Floats(1 / (1 - dropout))
               : Floats(0);
  }

  float *scores;
  /// The number of the tile's keys that this query sees.
  int64_t visible;

private:
  AMPC_INLINE Floats maskAt(int64_t key) const {
    if (!mask)
      return 0;
    if (maskStride == 1)
      return loadFloats<AMPC_F32>(mask + key, visible - key);
    float gathered[kLanes] = {};
    for (int64_t lane = 0; lane < std::min(kLanes, visible - key); ++lane)
      gathered[lane] = mask[(key + lane) * maskStride];
    return load<Floats>(gathered);
  }

  const float *mask = nullptr;
  int64_t maskStride = 0;
  float scale, dropout;
  uint64_t randomKey, randomIndex;
};

/// Masks hide a key with -inf, with the least float or with -1e9. The finite
/// ones hide it only from a query that sees another.
AMPC_INLINE inline KeyRange findVisibleKeys(const ScoreRow &row) {
  constexpr float kHidden = -0x1p29F, kClearlySeen = -0x1p20F;
  KeyRange all{0, roundUp(row.visible, kLanes)}, range = all;
  while (range.begin < range.end && !row.maskExceeds(range.begin, kHidden))
    range.begin += kLanes;
  while (range.begin < range.end &&
         !row.maskExceeds(range.end - kLanes, kHidden))
    range.end -= kLanes;
  if (range.begin < range.end)
    return row.maskExceeds(range.begin, kClearlySeen) ? range : all;
  for (int64_t key = 0; key < all.end; key += kLanes)
    if (row.maskExceeds(key, -kInfinity))
      return all;
  return range;
}

/// Writes a row of weights or of their gradients.
template <ampc_type Type>
struct RowWriter {
  std::byte *line;

  AMPC_INLINE void write(int64_t key, Floats value) const {
    storeFloats<Type>(line + key * byteWidth(Type), value);
  }
  AMPC_INLINE void clear(int64_t begin, int64_t end) const {
    std::memset(line + begin * byteWidth(Type), 0,
                (end - begin) * byteWidth(Type));
  }
};

template <ampc_type Type>
AMPC_INLINE inline void accumulateRow(const ScoreTile &tile, int64_t index,
                                      Matrix weights, Matrix sums) {
  ScoreRow row(tile, index);
  RowStatistics before{-kInfinity, 0};
  if (!tile.isFirst)
    before = tile.statistics[index];

  Floats maxima = before.maximum;
  for (int64_t key = 0; key < row.visible; key += kLanes) {
    Floats score = row.at(key);
    store(row.scores + key, score);
    maxima = larger(maxima, score);
  }
  float maximum = maxLanes(maxima), shift = shiftFor(maximum);

  RowWriter<Type> writer{weights.at(index)};
  Floats total = 0;
  int64_t key = 0;
  for (; key < row.visible; key += kLanes) {
    Floats weight = exponential(load<Floats>(row.scores + key) - shift);
    total += weight;
    writer.write(key, weight * row.keptAt(key));
  }
  writer.clear(key, tile.keys);

  float sum = sumLanes(total);
  if (!tile.isFirst) {
    float correction = exponential(before.maximum - shift)[0];
    sum += before.sum * correction;
    scaleRow(sums, index, correction);
  }
  tile.statistics[index] = {maximum, sum};
}

/// Returns the sum of the weights times their gradients.
template <ampc_type Type>
AMPC_INLINE inline float rebuildRow(const ScoreTile &tile, int64_t index,
                                    float *weightGradients,
                                    RowWriter<Type> keptWeights) {
  ScoreRow row(tile, index);
  float shift = shiftFor(tile.statistics[index].maximum);
  float inverse = inverseOf(tile.statistics[index].sum);
  Floats total = 0;
  int64_t key = 0;
  for (; key < row.visible; key += kLanes) {
    Floats weight = exponential(row.at(key) - shift) * inverse;
    Floats kept = row.keptAt(key);
    Floats gradient = load<Floats>(weightGradients + key) * kept;
    store(row.scores + key, weight);
    store(weightGradients + key, gradient);
    keptWeights.write(key, weight * kept);
    total += weight * gradient;
  }
  keptWeights.clear(key, tile.keys);
  return sumLanes(total);
}

template <ampc_type Type>
AMPC_INLINE inline void differentiateRow(const ScoreTile &tile, int64_t index,
                                         const float *weightGradients,
                                         float projection,
                                         RowWriter<Type> productGradients) {
  ScoreRow row(tile, index);
  float scale = tile.attention.scale;
  int64_t key = 0;
  for (; key < row.visible; key += kLanes)
    productGradients.write(
        key, load<Floats>(row.scores + key) *
                 (load<Floats>(weightGradients + key) - projection) * scale);
  productGradients.clear(key, tile.keys);
}

} // namespace

KeyRange findVisibleKeys(const ScoreTile &tile) {
  return vectorized([&]() AMPC_INLINE {
    KeyRange joined{tile.keys, 0};
    for (int64_t row = 0; row < tile.queries; ++row)
      if (KeyRange own = findVisibleKeys(ScoreRow(tile, row));
          own.begin < own.end)
        joined = {std::min(joined.begin, own.begin),
                  std::max(joined.end, own.end)};
    return joined;
  });
}

void accumulateWeights(const ScoreTile &tile, Matrix weights, Matrix sums) {
  vectorized([&]() AMPC_INLINE {
    withFloatType(weights.type, [&]<ampc_type Type>() AMPC_INLINE {
      for (int64_t row = 0; row < tile.queries; ++row)
        accumulateRow<Type>(tile, row, weights, sums);
    });
  });
}

void normalize(Matrix sums, const RowStatistics *statistics, int64_t rows) {
  vectorized([&]() AMPC_INLINE {
    for (int64_t row = 0; row < rows; ++row)
      scaleRow(sums, row, inverseOf(statistics[row].sum));
  });
}

void rebuildWeights(const ScoreTile &tile, float *weightGradients,
                    float *projections, Matrix keptWeights) {
  vectorized([&]() AMPC_INLINE {
    withFloatType(keptWeights.type, [&]<ampc_type Type>() AMPC_INLINE {
      for (int64_t row = 0; row < tile.queries; ++row)
        projections[row] +=
            rebuildRow<Type>(tile, row, weightGradients + row * tile.keys,
                             {keptWeights.at(row)});
    });
  });
}

void differentiateWeights(const ScoreTile &tile, const float *weightGradients,
                          const float *projections, Matrix productGradients) {
  vectorized([&]() AMPC_INLINE {
    withFloatType(productGradients.type, [&]<ampc_type Type>() AMPC_INLINE {
      for (int64_t row = 0; row < tile.queries; ++row)
        differentiateRow<Type>(tile, row, weightGradients + row * tile.keys,
                               projections[row], {productGradients.at(row)});
    });
  });
}

} // namespace ampc::runtime::cpu
