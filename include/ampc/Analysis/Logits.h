// Recognises the product that gives a classifier's logits, by what reads it.

#ifndef AMPC_ANALYSIS_LOGITS_H
#define AMPC_ANALYSIS_LOGITS_H

#include "ampc/Dialect/IR/Ops.h"

namespace ampc {

struct Logits {
  /// Whether only softmaxes read them, so that a row may move by any number.
  bool isRelative = true;
};

/// Matches a product with a weight that has a column for each of many classes.
/// Its result reaches a softmax over those, or else is as wide as only a
/// vocabulary is, and leaves a function whose loss may be outside.
std::optional<Logits> matchLogits(MatmulOp product);

} // namespace ampc

#endif // AMPC_ANALYSIS_LOGITS_H
