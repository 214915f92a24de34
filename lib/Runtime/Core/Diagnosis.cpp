// Finds why a step was not finite. It replays the batch with probes, each of
// which gives the least and greatest element of one value.
//
//  1. Replay in f32, probing the matrix ops, the loss and the gradients.
//  2. If f32 fails too, no type would help. Replay with a probe on every op,
//     and follow the NaN back to where it began (`blameF32`).
//  3. Otherwise report each value that the step stores in 16 bits and that is
//     too large for them (`findTooLarge`). That settles nearly every failure.
//  4. If none is, rounding or underflow led to the NaN. Replay in 16 bits to
//     find it, and try repairs of the matrix ops before it (`blameRounding`).
//
// For example, take loss = sum(sqrt(tanh(x @ w))) in f16, whose limit is 65504,
// where w is 4 by 4 and all 150:
//
//   x is all 200    In f32 all is finite, and x @ w is 120000. Step 3 reports a
//                   forward overflow of the matmul, to be mended by widening
//                   its result.
//   x is all 0      In f32 the gradient of w is NaN. Step 2 follows that back
//                   through the matmul and the tanh to the gradient of sqrt(0),
//                   the first value to be infinite though its operands are not.
//
// With loss = 3 * sum(x @ w) at a loss scale of 65536, the gradient of x @ w is
// 3 in f32 and 196608 once scaled. Step 3 reports a gradient overflow.

#include "ampc/Runtime/Diagnosis.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <span>

namespace ampc::runtime {
namespace {

using Role = Probe::Role;
using Findings = std::vector<Finding>;

/// Rounding to 16 bits may have made the step's value a little larger than the
/// replay's.
constexpr double kMargin = 1 - 1.0 / 64;

double magnitudeOf(const Reading &reading) {
  return std::isnan(reading.greatest)
             ? reading.greatest
             : std::max(std::abs(reading.least), std::abs(reading.greatest));
}

bool isFinite(const Reading &reading) {
  return std::isfinite(magnitudeOf(reading));
}

/// The probe at which the failure of `last` began. Masks put -inf into many
/// values on purpose, so a NaN or +inf is followed first, and a constant is
/// blamed last.
size_t findCulprit(const Readings &readings, size_t last) {
  std::vector<size_t> culprits;
  auto roleOfCulprit = [&](size_t index) {
    return readings.all[culprits[index]].probe->role;
  };
  auto suspicion = [&](size_t index) {
    const Reading &reading = readings.all[index];
    return std::tuple(!isFinite(reading), std::isnan(reading.greatest),
                      roleOfCulprit(index) != Role::Constant,
                      std::isinf(reading.greatest),
                      roleOfCulprit(index) != Role::Given);
  };
  for (size_t index = 0; index <= last; ++index) {
    const Reading &reading = readings.all[index];
    const std::vector<uint32_t> &parents = reading.probe->parents;
    auto worst = std::ranges::max_element(parents, {}, suspicion);
    bool inherits = worst != parents.end() && !isFinite(readings.all[*worst]) &&
                    (roleOfCulprit(*worst) != Role::Constant ||
                     std::isinf(magnitudeOf(reading)));
    culprits.push_back(inherits ? culprits[*worst] : index);
  }
  return culprits.back();
}

/// The results of the matrix ops that a value is computed from, the latest
/// first: the nearest few, and any so small that f16 loses digits of them.
std::vector<const Reading *> findSuspects(const Readings &readings,
                                          size_t culprit) {
  constexpr size_t kNearest = 4;
  constexpr double kSmallestNormalHalf = 1.0 / (1 << 14);
  std::vector<const Reading *> suspects;
  std::set<size_t> pending{culprit};
  while (!pending.empty()) {
    const Reading &reading =
        readings.all[pending.extract(std::prev(pending.end())).value()];
    const Probe &probe = *reading.probe;
    pending.insert(probe.parents.begin(), probe.parents.end());
    bool narrows = std::ranges::any_of(probe.parents, [&](uint32_t parent) {
      return readings.all[parent].probe->isNarrow;
    });
    if (probe.role == Role::Product && !probe.isGradient && narrows &&
        (suspects.size() < kNearest ||
         magnitudeOf(reading) < kSmallestNormalHalf))
      suspects.push_back(&reading);
  }
  return suspects;
}

class Diagnosis {
public:
  Diagnosis(const Failure &failure, const Replay &replay)
      : failure(failure), replay(replay),
        wide(replay({.probes = Probes::Matrix, .probeInF32 = true}, 1)) {}

  Findings run() const {
    Findings forward = findTooLarge(/*inGradient=*/false);
    // A region's outputs are used even if some are NaN in f32 too, so a value
    // that is merely too large is repaired regardless.
    bool repairsFirst =
        failure.isRegion && std::ranges::any_of(forward, [](auto &finding) {
          return std::isfinite(finding.magnitude);
        });
    // A step is not skipped for a non-finite loss alone. If the gradients and
    // buffers are finite in f32, a repair saves the update.
    if (!failure.isRegion && !forward.empty())
      repairsFirst = std::ranges::none_of(wide.all, [](const Reading &reading) {
        const Probe &probe = *reading.probe;
        return probe.role == Role::Outcome && probe.op != "loss" &&
               !isFinite(reading);
      });
    if (!repairsFirst && findFailure(wide, /*isInF32=*/true))
      return {blameF32()};
    if (failure.isRegion)
      std::erase_if(forward, [](auto &finding) {
        return !std::isfinite(finding.magnitude);
      });
    const Reading *huge = findTooLargeForNorm();
    auto blameNorm = [&] {
      return findingAt(*huge->probe, AMPC_NOT_FINITE_IN_FP32,
                       magnitudeOf(*huge));
    };
    if (!forward.empty())
      return huge ? Findings{blameNorm()} : forward;
    if (!failure.isInGradient)
      return blameRounding();

    Findings backward = findTooLarge(/*inGradient=*/true);
    if (huge) {
      if (backward.empty())
        return {blameNorm()};
      for (Finding &finding : backward)
        finding.repair = Repair::None;
    }
    if (backward.empty())
      return blameRounding();
    return huge ? backward : blameOwnScales(backward);
  }

private:
  int exponentOf(const std::string &op) const {
    return wide.program->precision.repairs.exponentOf(op);
  }

  /// A gradient as the step stores it, at a loss scale of one.
  double storedSize(const Reading &gradient) const {
    return std::ldexp(magnitudeOf(gradient), exponentOf(gradient.probe->name));
  }

  /// If only their own scales take those ops' gradients too far, it is these
  /// that must fall, and not the loss scale.
  Findings blameOwnScales(Findings overflows) const {
    std::map<std::string_view, double> largest;
    for (const Reading &reading : wide.all)
      if (const Probe &probe = *reading.probe;
          probe.isNarrow && probe.isGradient)
        largest[probe.name] =
            std::max(largest[probe.name], magnitudeOf(reading) * failure.scale);
    auto fitsUnscaled = [&](const Finding &finding) {
      return exponentOf(finding.name) > 0 && std::isfinite(finding.magnitude) &&
             largest[finding.name] < wide.program->narrowLimit * kMargin;
    };
    if (!std::ranges::all_of(overflows, fitsUnscaled)) {
      std::erase_if(overflows, fitsUnscaled);
      return overflows;
    }
    for (Finding &finding : overflows) {
      finding.repair = Repair::Scale;
      // It is still growing, so this brings it near one.
      finding.exponent = -std::ilogb(largest[finding.name]);
    }
    return overflows;
  }

  /// A gradient whose square is beyond f32 fails a step, whatever its types.
  const Reading *findTooLargeForNorm() const {
    auto found = std::ranges::find_if(wide.all, [](const Reading &reading) {
      return reading.probe->role == Role::Outcome &&
             reading.probe->isGradient && magnitudeOf(reading) >= 0x1p64;
    });
    return failure.isRegion || found == wide.all.end() ? nullptr : &*found;
  }

  /// The first reading that would fail the step.
  std::optional<size_t> findFailure(const Readings &readings,
                                    bool isInF32) const {
    for (size_t index = 0; index < readings.all.size(); ++index) {
      const Reading &reading = readings.all[index];
      const Probe &probe = *reading.probe;
      // An inner value that is not finite in f32 fails a step only if it
      // reaches a gradient or a buffer.
      bool isChecked =
          probe.isNarrow && !probe.isGradient && (failure.isRegion || !isInF32);
      if ((probe.role == Role::Outcome || isChecked) && !isFinite(reading))
        return index;
    }
    return std::nullopt;
  }

  Finding blameF32() const {
    Readings every = replay({.probes = Probes::Every, .probeInF32 = true}, 1);
    std::optional<size_t> last = findFailure(every, /*isInF32=*/true);
    if (!last)
      return undecided();
    const Reading &culprit = every.all[findCulprit(every, *last)];
    return findingAt(*culprit.probe, AMPC_NOT_FINITE_IN_FP32,
                     magnitudeOf(culprit));
  }

  /// One finding for each op that narrows a value which does not fit.
  Findings findTooLarge(bool inGradient) const {
    Findings findings;
    std::set<std::string_view> named;
    for (const Reading &reading : wide.all) {
      const Probe &probe = *reading.probe;
      double size = inGradient ? storedSize(reading) * failure.scale
                               : magnitudeOf(reading);
      if (!probe.isNarrow || probe.isGradient != inGradient ||
          size < wide.program->narrowLimit * kMargin ||
          !named.insert(probe.name).second)
        continue;
      bool isResult = probe.role == Role::Product && !inGradient;
      // A NaN that the model masks out later still trips f16's overflow check,
      // so its op is widened too.
      ampc_cause cause = inGradient            ? AMPC_GRADIENT_OVERFLOW
                         : std::isfinite(size) ? AMPC_FORWARD_OVERFLOW
                                               : AMPC_NOT_FINITE_IN_FP32;
      findings.push_back(findingAt(
          probe, cause, size, isResult ? Repair::WidenResult : Repair::Widen));
    }
    return findings;
  }

  /// A scale at which no gradient overflows, so that only other failures show.
  float safeScale() const {
    double scale = failure.scale;
    for (const Reading &reading : wide.all)
      if (reading.probe->isNarrow && reading.probe->isGradient)
        scale = std::min(scale,
                         wide.program->narrowLimit / 4 / storedSize(reading));
    return float(scale);
  }

  /// Replays with that repair of each suspect. Gives a finding for each if the
  /// step is then finite, and otherwise none.
  Findings tryRepairs(std::span<const Reading *const> suspects,
                      Repair repair) const {
    Findings findings;
    Variant trial{.probes = Probes::Matrix};
    for (const Reading &reading : wide.all) {
      const Probe &probe = *reading.probe;
      auto isThisOp = [&](auto *each) {
        return each->probe->name == probe.name;
      };
      if (probe.role != Role::Product || probe.isGradient ||
          std::ranges::none_of(suspects, isThisOp))
        continue;
      trial.repairs.widen(probe.name, repair);
      findings.push_back(findingAt(probe, AMPC_FORWARD_OVERFLOW,
                                   magnitudeOf(reading), repair));
    }
    if (findFailure(replay(trial, safeScale()), /*isInF32=*/false))
      findings.clear();
    return findings;
  }

  /// A region with no 16-bit op has no check, and fails by its outputs alone.
  Finding blameOutputs(const Readings &every) const {
    if (!failure.isRegion || failure.isInGradient)
      return undecided();
    for (size_t index = every.all.size(); index-- > 0;) {
      if (every.all[index].probe->isNarrow)
        break;
      if (every.all[index].probe->isGradient || isFinite(every.all[index]))
        continue;
      const Reading &culprit = every.all[findCulprit(every, index)];
      return findingAt(*culprit.probe, AMPC_NOT_FINITE_IN_FP32,
                       magnitudeOf(culprit));
    }
    return undecided();
  }

  Findings blameRounding() const {
    Readings narrow = replay({.probes = Probes::Every}, failure.scale);
    std::optional<size_t> last = findFailure(narrow, /*isInF32=*/false);
    if (!last)
      return {blameOutputs(narrow)};
    size_t index = findCulprit(narrow, *last);
    const Probe &culprit = *narrow.all[index].probe;
    double magnitude = magnitudeOf(narrow.all[index]);
    // A recurrent layer or an attention narrows gradients that no probe sees.
    if (culprit.isGradient && culprit.role == Role::Operand)
      return {
          findingAt(culprit, AMPC_GRADIENT_OVERFLOW, magnitude, Repair::Widen)};

    std::vector<const Reading *> suspects = findSuspects(narrow, index);
    std::span nearest = std::span(suspects).first(suspects.empty() ? 0 : 1);
    Findings findings;
    if (!nearest.empty() && nearest.front()->probe->isNarrow)
      findings = tryRepairs(nearest, Repair::WidenResult);
    if (findings.empty() && !nearest.empty())
      findings = tryRepairs(nearest, Repair::Widen);
    if (findings.empty() && suspects.size() > 1)
      findings = tryRepairs(suspects, Repair::Widen);
    if (findings.empty())
      findings = {findingAt(culprit, AMPC_UNDECIDED, magnitude)};
    return findings;
  }

  Finding undecided() const { return {.inGradient = failure.isInGradient}; }

  const Failure &failure;
  const Replay &replay;
  /// The replay in f32.
  Readings wide;
};

} // namespace

Findings diagnose(const Failure &failure, const Replay &replay) {
  return Diagnosis(failure, replay).run();
}

} // namespace ampc::runtime
