// Finds why a step was not finite, from replays of its batch.

#ifndef AMPC_RUNTIME_DIAGNOSIS_H
#define AMPC_RUNTIME_DIAGNOSIS_H

#include "ampc/ABI/Program.h"
#include "ampc/ABI/Variant.h"
#include "ampc/Runtime/Overflow.h"

#include <functional>

namespace ampc::runtime {

/// What a replay found at one probe. A NaN makes both bounds NaN.
struct Reading {
  const Probe *probe = nullptr;
  float least = 0, greatest = 0;
  std::vector<float> sample{};
};

/// Relative errors, by an op's name and whether they are its gradients'.
using Fp8Errors = std::map<std::pair<std::string, bool>, double>;

/// The program lives as long as the one that was replayed.
struct Readings {
  const Program *program = nullptr;
  std::vector<Reading> all;
  /// For a report: the relative error of each 16-bit op's result, by its name.
  std::map<std::string, double> errors{};
  Fp8Errors fp8Errors{};
};

inline Finding findingAt(const Probe &probe, ampc_cause cause, double magnitude,
                         Repair repair = Repair::None) {
  return {cause,        probe.isGradient, probe.op,  probe.name,
          probe.module, probe.source,     magnitude, repair};
}

/// Runs the batch at a loss scale, with the probes and any further repairs of
/// `probing`.
using Replay = std::function<Readings(const Variant &probing, float scale)>;

struct Failure {
  bool isInGradient = false;
  /// A region has no loss, and its gradients arrive scaled.
  bool isRegion = false;
  float scale = 1;
};

/// Gives at least one finding, in the order of the ops.
std::vector<Finding> diagnose(const Failure &failure, const Replay &replay);

} // namespace ampc::runtime

#endif // AMPC_RUNTIME_DIAGNOSIS_H
