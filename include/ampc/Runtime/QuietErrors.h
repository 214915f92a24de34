// Finds the errors of 16 bits that give no NaN, from probes of a live batch.

#ifndef AMPC_RUNTIME_QUIETERRORS_H
#define AMPC_RUNTIME_QUIETERRORS_H

#include "ampc/Runtime/Diagnosis.h"

#include <set>
#include <span>

namespace ampc::runtime {

/// The two outputs of one of the program's probes, and any sample.
struct Measurement {
  float first = 0, second = 0;
  std::vector<float> sample{};
};

struct Measurements {
  const Program *program = nullptr;
  /// One for each of the program's probes.
  std::vector<Measurement> all;
};

/// Runs the batch with the probes and any further repairs of `probing`. The
/// ops with the numbers in `idle`, which ascend, make and hand on no error.
using RunProbes = std::function<Measurements(const Variant &probing,
                                             std::span<const uint32_t> idle)>;

/// Whether a probe precedes the window of micro-batches with that number.
bool isProbeDue(int64_t window);

/// The relative error of each 16-bit op's result, by the op's name.
std::map<std::string, double> measureOwnErrors(const RunProbes &run);

/// The ops whose own rounding or underflow spoils the forward pass, each with
/// the least widening that mends it.
std::vector<Finding> findForwardErrors(const RunProbes &run);

/// Those of the FP8 `ops` whose users cannot bear FP8's errors, to judge by
/// what they make of the errors of 16 bits.
std::vector<Finding> findSwampedByFp8(const RunProbes &run,
                                      const Repairs &repairs,
                                      const std::set<std::string> &ops);

/// Describes the gradients of every f16 op that has any, as an underflow that a
/// scale would mend. `magnitude` is their mean, without the op's own scale. The
/// loss scale is taken to fall until no op overflows, by `mostBackoff` at most.
std::vector<Finding> measureGradients(const RunProbes &run,
                                      const Repairs &further,
                                      double mostBackoff);

/// What to do about such a description of an op that has the scale 2^`current`.
/// Gives nothing if all is well.
std::optional<Finding> chooseScale(Finding gradients, int current);

} // namespace ampc::runtime

#endif // AMPC_RUNTIME_QUIETERRORS_H
