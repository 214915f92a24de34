#include "CUDA/RunningSum.h"

#include <cfloat>

using namespace mlir;

namespace ampc::codegen {

/// The maximum that a sum's terms are relative to, or null.
static RowReduceOp maximumOf(RowReduceOp sum) {
  auto term = sum.getValue().getDefiningOp<math::ExpOp>();
  if (!term || sum.getCombiner() != Combiner::Sum)
    return {};
  auto shifted = term.getOperand().getDefiningOp<arith::SubFOp>();
  if (!shifted)
    return {};
  auto maximum = shifted.getRhs().getDefiningOp<RowReduceOp>();
  bool matches = maximum && maximum.getCombiner() == Combiner::Max &&
                 maximum.getValue() == shifted.getLhs();
  return matches ? maximum : RowReduceOp();
}

std::optional<RunningSum> RunningSum::extract(const Phase &phase, Phase &next) {
  for (RowReduceOp &sum : next.reductions) {
    const RowReduceOp *maximum = llvm::find(phase.reductions, maximumOf(sum));
    if (maximum == phase.reductions.end())
      continue;
    RunningSum running{*maximum, sum,
                       size_t(maximum - phase.reductions.begin())};
    next.roots.erase(llvm::find(next.roots, sum.getValue()));
    next.reductions.erase(&sum);
    return running;
  }
  return std::nullopt;
}

/// What to subtract before the exponential. It is kept finite, so that a thread
/// that has met only -inf has a sum of zero, and not a NaN.
static Term shiftFor(Term largest) {
  return largest.apply<arith::MaximumFOp>(-double(FLT_MAX));
}

Term RunningSum::rescale(Term partial, Term from, Term to) const {
  CodeBuilder &builder = partial.builder();
  auto term = sum->getOperand(0).getDefiningOp<math::ExpOp>();
  return partial * Term(builder, math::ExpOp::create(builder, Value(from - to),
                                                     term.getFastmathAttr()));
}

Term RunningSum::accumulate(ArrayRef<Emitter> vectors, Term partial,
                            Term before, Term after) const {
  Term shift = shiftFor(after);
  partial = rescale(partial, shiftFor(before), shift);
  for (Emitter vector : vectors) {
    vector.bind(maximum->getResult(0), shift);
    partial = vector.accumulate(sum, partial);
  }
  return partial;
}

// A row of nothing but -inf gives 0 * inf, a NaN, as it does in two sweeps.
Term RunningSum::finish(Term partial, Term own, Term whole) const {
  return rescale(partial, shiftFor(own), whole);
}

} // namespace ampc::codegen
