// The sum of exp(x - max(x)) over a row, in the same sweep as the maximum.

#ifndef AMPC_CODEGEN_CUDA_RUNNINGSUM_H
#define AMPC_CODEGEN_CUDA_RUNNINGSUM_H

#include "Common/Emitter.h"

namespace ampc::codegen {

/// An online softmax. A thread sums relative to the largest element that it has
/// met, and rescales its sum whenever that rises. After the element 1 its sum
/// is e^0. The element 3 then makes it e^0 * e^(1-3) + e^0.
class RunningSum {
public:
  /// Removes such a sum from the phase `next` and returns it, if its maximum is
  /// one of the reductions of `phase`.
  static std::optional<RunningSum> extract(const Phase &phase, Phase &next);

  /// Adds some vectors, which have raised the thread's maximum from `before` to
  /// `after`.
  Term accumulate(llvm::ArrayRef<Emitter> vectors, Term partial, Term before,
                  Term after) const;
  /// Rescales a thread's sum from its `own` maximum to the `whole` row's.
  Term finish(Term partial, Term own, Term whole) const;

  RowReduceOp maximum, sum;
  /// The maximum's position among the reductions of its phase.
  size_t place;

private:
  Term rescale(Term partial, Term from, Term to) const;
};

} // namespace ampc::codegen

#endif // AMPC_CODEGEN_CUDA_RUNNINGSUM_H
