// The machine that a program is compiled for.

#ifndef AMPC_ABI_TARGET_H
#define AMPC_ABI_TARGET_H

#include <optional>
#include <string>
#include <string_view>

namespace ampc {

struct Target {
  /// Reads "cpu", "sm_80", "sm_89" or "sm_90".
  static std::optional<Target> parse(std::string_view name) {
    for (Target target : {Target{0}, Target{80}, Target{89}, Target{90}})
      if (target.name() == name)
        return target;
    return std::nullopt;
  }

  /// The one that makes the most of a card with that compute capability.
  static Target forCard(int capability) {
    return {capability >= 90 ? 90 : capability == 89 ? 89 : 80};
  }

  /// The CPU emulates it.
  bool hasFp8() const { return !isGPU() || computeCapability >= 89; }
  bool isGPU() const { return computeCapability > 0; }
  std::string name() const {
    return isGPU() ? "sm_" + std::to_string(computeCapability) : "cpu";
  }

  /// The least that a card must have, such as 80. Zero for the host's CPU.
  int computeCapability = 0;
};

} // namespace ampc

#endif // AMPC_ABI_TARGET_H
