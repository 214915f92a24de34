#include "ampc/Analysis/MaskStructure.h"

using namespace mlir;
using namespace ampc;

Tensor Band::contains(Tensor query, Tensor key) const {
  Tensor distance = key - query;
  if (!back)
    return atLeast(double(*ahead), distance);
  Tensor isRecent = atLeast(distance, double(-*back));
  return ahead ? isRecent & atLeast(double(*ahead), distance) : isRecent;
}

bool ampc::sparesDiagonal(Value condition) {
  MaskFacts facts(condition);
  return facts.queries <= facts.keys && facts.within(0, 0).high == 0;
}

bool ampc::mayHideWholeRow(Value mask) {
  MaskFacts facts(mask);
  return (facts.queries <= facts.keys ? facts.within(0, 0) : facts.overall())
             .low == kHidden;
}

Tensor ampc::withoutRepeats(Tensor mask) {
  Facts facts = MaskFacts(mask).overall();
  for (ScoreDim dim : {kQueryDim, kHeadDim, kBatchDim})
    if (!facts.varies[dim])
      mask = mask.slice(dim, 0, 1);
  return mask;
}

/// The least distance below `farthest` beyond which everything is hidden.
static std::optional<int64_t>
findReach(int64_t farthest, function_ref<bool(int64_t)> hidesBeyond) {
  auto distances = llvm::seq(farthest);
  auto found = llvm::partition_point(
      distances, [&](int64_t distance) { return !hidesBeyond(distance); });
  return found == distances.end() ? std::nullopt : std::optional(*found);
}

MaskStructure MaskStructure::of(AttentionOp op, bool findsWindows,
                                TensorBuilder &b) {
  MaskStructure structure;
  Band &band = structure.band;
  if (op.getCausal())
    band.ahead = 0;
  if (!op.getMask())
    return structure;

  MaskFacts facts(op.getMask());
  int64_t first = 1 - facts.queries, last = facts.keys - 1;
  bool rowsMeetDiagonal = facts.queries <= facts.keys;
  bool seesDiagonal =
      rowsMeetDiagonal && facts.within(0, 0).low > kNegligible / 1e4;
  // A finite fill hides only beside a score that is not filled.
  double hidden = seesDiagonal ? kNegligible : kHidden;
  if (!band.ahead)
    band.ahead = findReach(
        findsWindows ? last : std::min<int64_t>(last, 1), [&](int64_t reach) {
          return facts.within(reach + 1, last).high <= hidden;
        });
  if (findsWindows && rowsMeetDiagonal)
    band.back = findReach(-first, [&](int64_t reach) {
      return facts.within(first, -reach - 1).high <= hidden;
    });

  Tensor rest =
      facts.simplifyWithin(-band.back.value_or(-first),
                           std::min(band.ahead.value_or(last), last), b);
  structure.facts = MaskFacts(rest).overall();
  if (structure.facts.isConstant() && structure.facts.low == 0)
    return structure;
  structure.rest = withoutRepeats(rest);
  structure.mayBlind = !seesDiagonal && structure.facts.low == kHidden;
  return structure;
}
