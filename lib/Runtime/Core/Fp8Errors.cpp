#include "ampc/Runtime/Fp8Errors.h"

#include <algorithm>

namespace ampc::runtime {

/// With normally distributed operands a product errs by 3.7%, and a gradient by
/// 5.9%. Each error of the forward pass reaches the loss, whereas those of
/// gradients average out over the updates.
static double limitOf(const Probe &probe) {
  return probe.isGradient ? 0.25 : 0.1;
}

std::set<std::string> findFp8Ops(const Program &program) {
  std::set<std::string> ops(program.fp8Ops.begin(), program.fp8Ops.end());
  std::erase_if(ops, [&](const std::string &op) {
    return program.precision.repairs.covers(op, Repair::NoFp8);
  });
  return ops;
}

Fp8Errors measureFp8Errors(const RunProbes &run) {
  Fp8Errors errors;
  Measurements measured = run({.probes = Probes::Fp8}, {});
  const Program &program = *measured.program;
  for (size_t index = 0; index < measured.all.size(); ++index) {
    const Probe &probe = program.probes[index];
    const Measurement &found = measured.all[index];
    bool hasRowScales =
        program.precision.repairs.covers(probe.name, Repair::RowScales);
    double &worst = errors[{probe.name, probe.isGradient}];
    worst = std::max<double>(worst, hasRowScales ? found.second : found.first);
  }
  return errors;
}

std::vector<Finding> findFp8Errors(const Program &program, const RunProbes &run,
                                   const Repairs &widened,
                                   bool searchesForward) {
  Measurements measured = run({.probes = Probes::Fp8}, {});
  std::set<std::string> suspects = findFp8Ops(program);
  std::vector<Finding> findings;
  for (size_t index = 0; index < measured.all.size(); ++index) {
    const Probe &probe = measured.program->probes[index];
    double underTensor = measured.all[index].first,
           underRows = measured.all[index].second;
    // A batch that is not finite shows nothing, and its step will be skipped.
    if (!std::isfinite(underTensor + underRows))
      return {};
    if (!probe.isNarrow)
      suspects.erase(probe.name);
    if (underRows > limitOf(probe) && probe.isNarrow)
      findings.push_back(
          findingAt(probe, AMPC_ROUNDING, underRows, Repair::NoFp8));
    else if (underTensor > limitOf(probe))
      findings.push_back(
          findingAt(probe, AMPC_ROUNDING, underTensor, Repair::RowScales));
  }
  for (Finding &finding : findings)
    finding.effect = "in FP8 is";
  if (searchesForward && !suspects.empty())
    std::ranges::move(findSwampedByFp8(run, widened, suspects),
                      std::back_inserter(findings));
  // The policy makes and reports only the first of an op's repairs that
  // overlap.
  std::ranges::stable_sort(findings, std::greater(), &Finding::repair);
  return findings;
}

} // namespace ampc::runtime
