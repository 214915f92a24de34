// Finds why a step was not finite, from replays of its batch.

#ifndef AMPC_RUNTIME_DIAGNOSIS_H
#define AMPC_RUNTIME_DIAGNOSIS_H

#include "ampc/ABI/Program.h"

#include <functional>

namespace ampc::runtime {

/// What a replay found at one probe. A NaN makes both bounds NaN.
struct Reading {
  const Probe *probe = nullptr;
  float least = 0, greatest = 0;
  std::vector<float> sample{};
};

/// The program lives as long as the one that was replayed.
struct Readings {
  const Program *program = nullptr;
  std::vector<Reading> all;
};

/// Runs the batch with more pipeline options, which name the probes, and at a
/// loss scale.
using Replay = std::function<Readings(const std::string &options, float scale)>;

struct Failure {
  bool isInGradient = false;
  /// A region has no loss, and its gradients arrive scaled.
  bool isRegion = false;
  float scale = 1;
};

/// Never empty. The texts live as long as the programs that `replay` ran.
std::vector<ampc_finding> diagnose(const Failure &failure,
                                   const Replay &replay);

} // namespace ampc::runtime

#endif // AMPC_RUNTIME_DIAGNOSIS_H
