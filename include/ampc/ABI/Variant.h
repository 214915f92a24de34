// What the runtime can ask of the compiler, beyond the host's own options.

#ifndef AMPC_ABI_VARIANT_H
#define AMPC_ABI_VARIANT_H

#include "ampc/ABI/Repairs.h"

#include <cstdint>
#include <set>
#include <vector>

namespace ampc {

/// A fused library call that the compiler can do without.
enum class FusedCall { Epilogue, Attention };

/// The pipeline option that avoids the call, for messages.
constexpr const char *optionAvoiding(FusedCall call) {
  return call == FusedCall::Epilogue ? "epilogues=false"
                                     : "attention=generated";
}

/// What a replay measures. The first three give ranges: of the matrix ops'
/// values, of those with a sample of their elements, or of every op's. The
/// others give the errors that each op's rounding causes, those that all ops'
/// does together, the gradients' sizes, and the errors that FP8 would cause.
enum class Probes {
  None,
  Matrix,
  Samples,
  Every,
  Rounding,
  TotalRounding,
  Gradients,
  Fp8
};

/// How a program differs from the one that the host compiled. Each field
/// matches a pipeline option, and by default changes nothing.
struct Variant {
  Probes probes = Probes::None;
  bool probeInF32 = false;
  Repairs repairs{};
  std::vector<int64_t> unusedOutputs{};
  std::set<FusedCall> avoidedCalls{};
  int64_t memoryBudget = 0;

  auto operator<=>(const Variant &) const = default;
};

} // namespace ampc

#endif // AMPC_ABI_VARIANT_H
