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

static std::set<std::string> findFreeFp8Ops(const Program &program) {
  std::set<std::string> ops = findFp8Ops(program);
  for (const std::string &op : program.forcedFp8Ops)
    ops.erase(op);
  return ops;
}

std::vector<Finding> distrustFp8(const Program &program) {
  std::vector<Finding> findings;
  for (const std::string &op : findFreeFp8Ops(program))
    findings.push_back({.cause = AMPC_ROUNDING,
                        .op = "matmul",
                        .name = op,
                        .module = op.substr(0, op.rfind('#')),
                        .repair = Repair::NoFp8,
                        .effect = "in FP8"});
  return findings;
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
  std::set<std::string> suspects = findFreeFp8Ops(program);
  std::vector<Finding> findings, lesser;
  for (size_t index = 0; index < measured.all.size(); ++index) {
    const Probe &probe = measured.program->probes[index];
    auto found = [&](double error, Repair repair) {
      Finding finding = findingAt(probe, AMPC_ROUNDING, error, repair);
      finding.effect = "in FP8 is";
      return finding;
    };
    double underTensor = measured.all[index].first,
           underRows = measured.all[index].second;
    // Such an operand shows nothing, and the step will be skipped.
    if (!std::isfinite(underTensor + underRows))
      continue;
    if (underRows > limitOf(probe) && suspects.contains(probe.name))
      findings.push_back(found(underRows, Repair::NoFp8));
    else if (underTensor > limitOf(probe))
      lesser.push_back(found(underTensor, Repair::RowScales));
  }
  if (searchesForward && !suspects.empty())
    std::ranges::move(findSwampedByFp8(run, widened, suspects),
                      std::back_inserter(findings));
  // Of an op's repairs that overlap, the policy makes and reports the first.
  std::ranges::move(lesser, std::back_inserter(findings));
  return findings;
}

} // namespace ampc::runtime
