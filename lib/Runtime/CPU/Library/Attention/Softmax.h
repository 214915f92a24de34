// The f32 arithmetic of attention, on one tile of scores.

#ifndef AMPC_LIB_RUNTIME_CPU_LIBRARY_ATTENTION_SOFTMAX_H
#define AMPC_LIB_RUNTIME_CPU_LIBRARY_ATTENTION_SOFTMAX_H

#include "Library/Matrix.h"

namespace ampc::runtime::cpu {

/// One row of `Attention::statistics`.
struct RowStatistics {
  float maximum, sum;
};

/// Some queries of one head against some of its keys.
struct ScoreTile {
  const Attention &attention;
  int64_t firstQuery, queries, firstKey;
  /// The length of a row: whole vectors, so it may run past the last key.
  int64_t keys;
  /// Query-key products, which are overwritten.
  float *scores;
  /// The head's own mask, or null.
  const float *mask;
  /// The dropout key, and the index of the head's first score.
  uint64_t randomKey, randomIndex;
  /// Those of the tile's first query and the ones after it.
  RowStatistics *statistics;
  /// Whether no earlier tile has these queries.
  bool isFirst;
};

struct KeyRange {
  int64_t begin, end;
};

/// Whole vectors of keys, outside which the mask leaves the tile's queries no
/// weight. The range may be empty. `tile` starts at the first key, and its
/// scores are not read.
KeyRange findVisibleKeys(const ScoreTile &tile);

/// Takes the tile into the running statistics, and writes its weights relative
/// to the new maxima. Rescales the `sums` of earlier tiles to match.
void accumulateWeights(const ScoreTile &tile, Matrix weights, Matrix sums);

/// Divides each row of `sums` by its sum of exponentials.
void normalize(Matrix sums, const RowStatistics *statistics, int64_t rows);

/// Rebuilds the tile's final weights: in place of its scores, and after dropout
/// in `keptWeights`. Takes `weightGradients` back through dropout. Adds each
/// row's sum of weights times their gradients to `projections`.
void rebuildWeights(const ScoreTile &tile, float *weightGradients,
                    float *projections, Matrix keptWeights);

/// Turns the gradients of the weights into those of the query-key products. It
/// follows `rebuildWeights` of all the tiles in these rows.
void differentiateWeights(const ScoreTile &tile, const float *weightGradients,
                          const float *projections, Matrix productGradients);

} // namespace ampc::runtime::cpu

#endif // AMPC_LIB_RUNTIME_CPU_LIBRARY_ATTENTION_SOFTMAX_H
