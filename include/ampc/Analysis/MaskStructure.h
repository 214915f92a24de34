// A mask, taken apart into what positions hide and what is left.

#ifndef AMPC_ANALYSIS_MASKSTRUCTURE_H
#define AMPC_ANALYSIS_MASKSTRUCTURE_H

#include "ampc/Analysis/MaskFacts.h"

namespace ampc {

/// A fill this low has no weight beside any score that f32 can tell apart.
inline constexpr double kNegligible = -1e8;

/// How many keys before and after its own position a query may see.
struct Band {
  bool isCausal() const { return ahead == 0; }
  bool hasBounds() const { return back || ahead; }
  /// Whether each query sees each key, from i32 positions that broadcast.
  Tensor contains(Tensor query, Tensor key) const;

  std::optional<int64_t> back, ahead;
};

struct MaskStructure {
  /// Finds a band, which unless `findsWindows` is causal or everything.
  static MaskStructure of(AttentionOp op, bool findsWindows, TensorBuilder &b);

  Band band;
  /// What to add within the band, or null. It is [batch, head, query, key], and
  /// has a size of one in those of the first three along which it repeats.
  mlir::Value rest;
  /// Of `rest`.
  Facts facts = Facts::exactly(0);
  /// Whether a query may see no key at all.
  bool mayBlind = false;
};

/// Whether a [batch, head, query, key] condition is false where a query meets
/// the key at its own position, and so somewhere in each row.
bool sparesDiagonal(mlir::Value condition);

/// Whether a row of a [batch, head, query, key] mask may be all -inf.
bool mayHideWholeRow(mlir::Value mask);

/// The first position of each of the dimensions, but the last, along which a
/// [batch, head, query, key] tensor repeats.
Tensor withoutRepeats(Tensor mask);

} // namespace ampc

#endif // AMPC_ANALYSIS_MASKSTRUCTURE_H
