// An op is judged by its own error alone, since in any precision a network of
// ReLUs turns small differences into large ones as they pass through it.
//
// For example, take batch_norm(x @ w) in bf16, where the columns of x are
// 1000 give or take 1. The product errs by 0.2%, as any does. But the norm
// takes away the mean, and what it hands to the next layer errs by 100%. The
// probe compares at that layer's operand, and finds one 16-bit op before it to
// blame. Where there are several, it runs again with half of them idle.
//
// A loss may also magnify every layer's error alike, as that between a student
// and a teacher that is nearly its twin does. Then no one op stands out, and
// the errors are measured in total.

#include "ampc/Runtime/QuietErrors.h"

#include <algorithm>
#include <bit>
#include <numbers>
#include <set>

namespace ampc::runtime {
namespace {

using Role = Probe::Role;
using Ops = std::set<uint32_t>;

/// The most that one op may put its users off by. An op of a healthy model
/// makes a tenth of that in bf16.
constexpr double kMostError = 0.04;
/// The same for an op in FP8, of which a healthy one makes a quarter.
constexpr double kMostFp8Error = 0.25;
/// As `kMostError` through f32 matrix ops, and for all ops together. This is
/// larger so that a close fit, which magnifies every layer's error, widens more
/// than the last only when it must.
constexpr double kMostDistantError = 0.25;
/// Unless the ops nearest to the loss put it off by this much, it magnifies no
/// error, and what a deep network of ReLUs makes of one is no cause to widen.
constexpr double kMagnifiedError = 0.02;
/// As `kMostError` and `kMagnifiedError`, for the loss's gradient. A healthy
/// softmax's errs by as much as its logits do, which is a few hundredths.
constexpr double kMostSlopeError = 0.25, kMagnifiedSlopeError = 0.12;

bool isSlope(const Probe &probe) { return probe.op == "slope"; }

double limitOf(const Probe &outcome, bool isDistant) {
  return isDistant          ? kMostDistantError
         : isSlope(outcome) ? kMostSlopeError
                            : kMostError;
}

/// The most that an op's own scale may be. It brings a gradient of that size
/// near 2^8, which can still grow 256 times.
int exponentSuiting(double largest) { return 7 - std::ilogb(largest); }

double errorOf(const Probe &probe, const Measurement &sums) {
  if (!(sums.second > 0) || !std::isfinite(sums.first))
    return 0;
  // Both an op and its twin err.
  return sums.first / sums.second /
         (probe.role == Role::Operand ? 1 : std::numbers::sqrt2);
}

std::string describeUser(const Probe &outcome) {
  if (outcome.op == "loss")
    return "the loss's terms";
  if (outcome.op == "output")
    return "an output";
  if (isSlope(outcome))
    return "the loss's gradient";
  return "an operand of " + findingAt(outcome, AMPC_ROUNDING, 0).place();
}

bool isEnd(const Probe &probe) {
  return probe.role == Role::Outcome &&
         (probe.op == "loss" || probe.op == "output" || isSlope(probe));
}

/// The 16-bit ops whose errors reach an outcome: directly, or through any op
/// that hands them on.
Ops sourcesOf(const Probe &outcome, std::span<const Probe> probes,
              bool isDistant) {
  Ops sources, pending(outcome.parents.begin(), outcome.parents.end());
  while (!pending.empty()) {
    uint32_t index = pending.extract(std::prev(pending.end())).value();
    if (probes[index].role == Role::Product)
      sources.insert(index);
    if (isDistant)
      pending.insert(probes[index].parents.begin(),
                     probes[index].parents.end());
  }
  return sources;
}

/// All the ops before an end that their errors together put too far off. Such
/// errors add in squares, so widening half of the ops would hardly help.
std::vector<Finding> findSharedErrors(const RunProbes &run,
                                      const Repairs &repairs) {
  Measurements total =
      run({.probes = Probes::TotalRounding, .repairs = repairs}, {});
  const std::vector<Probe> &probes = total.program->probes;
  std::vector<Finding> findings;
  for (size_t index = 0; index < probes.size(); ++index) {
    double error = errorOf(probes[index], total.all[index]);
    if (!isEnd(probes[index]) || error <= kMostDistantError)
      continue;
    for (uint32_t source : sourcesOf(probes[index], probes, true)) {
      Finding &finding = findings.emplace_back(
          findingAt(probes[source], AMPC_ROUNDING, error, Repair::Widen));
      finding.effect =
          "and other ops together put " + describeUser(probes[index]);
    }
  }
  return findings;
}

/// One round of the search, among the ops that `repairs` leaves in 16 bits.
class Search {
public:
  Search(const RunProbes &run, const Repairs &repairs)
      : run(run), probing{.probes = Probes::Rounding, .repairs = repairs},
        whole(run(probing, {})), probes(whole.program->probes) {}

  std::vector<Finding> find() {
    Ops narrow;
    for (uint32_t index = 0; index < probes.size(); ++index)
      if (probes[index].role == Role::Product)
        narrow.insert(index);
    // The step will notice an overflow itself, and have it diagnosed.
    if (std::ranges::any_of(narrow, [&](uint32_t op) {
          return !std::isfinite(whole.all[op].second);
        }))
      return {};
    findUnderflows();
    if (guilty.empty() && anyExceeds(/*isDistant=*/false))
      blame(narrow, /*isDistant=*/false);
    if (guilty.empty() && anyExceeds(/*isDistant=*/true) &&
        std::ranges::count(probes, Role::Computed, &Probe::role) > 0)
      blame(narrow, /*isDistant=*/true);

    return takeFindings();
  }

  /// E4M3 has 4 bits fewer than bf16, and 7 fewer than f16.
  std::vector<Finding> findForFp8(const std::set<std::string> &names) {
    constexpr double kOverBf16 = 16, kOverF16 = 128;
    double gain =
        whole.program->precision.dtype == "f16" ? kOverF16 : kOverBf16;
    Ops suspects;
    for (uint32_t index = 0; index < probes.size(); ++index)
      if (probes[index].role == Role::Product &&
          names.contains(probes[index].name))
        suspects.insert(index);
    if (std::optional<size_t> end = findMagnifyingEnd(gain / kOverBf16)) {
      for (uint32_t op : suspects)
        convict(op, probes[*end], errorOf(probes[*end], whole.all[*end]),
                "may put ");
    } else {
      strictness = gain * kMostError / kMostFp8Error;
      if (anyExceeds(/*isDistant=*/false))
        blame(suspects, /*isDistant=*/false);
    }
    std::vector<Finding> findings = takeFindings();
    for (Finding &finding : findings) {
      finding.repair = Repair::NoFp8;
      finding.magnitude *= gain;
      finding.effect = "in FP8 " + finding.effect;
    }
    return findings;
  }

  /// `gain` multiplies the errors first.
  std::optional<size_t> findMagnifyingEnd(double gain = 1) const {
    for (size_t index = 0; index < probes.size(); ++index)
      if (isEnd(probes[index]) &&
          gain * errorOf(probes[index], whole.all[index]) >
              (isSlope(probes[index]) ? kMagnifiedSlopeError : kMagnifiedError))
        return index;
    return std::nullopt;
  }

private:
  std::vector<Finding> takeFindings() {
    std::vector<Finding> findings;
    findings.reserve(guilty.size());
    for (auto &[index, finding] : guilty)
      findings.push_back(std::move(finding));
    return findings;
  }

  bool anyExceeds(bool isDistant) const {
    for (size_t index = 0; index < probes.size(); ++index)
      if (probes[index].role == Role::Outcome &&
          errorOf(probes[index], whole.all[index]) >
              limitOf(probes[index], isDistant) / strictness)
        return true;
    return false;
  }

  /// In f16, the probes of an op's operands come just before its product's.
  void findUnderflows() {
    double worst = 0;
    std::optional<bool> operandsAreNonzero;
    for (uint32_t index = 0; index < probes.size(); ++index) {
      const Probe &probe = probes[index];
      const Measurement &sums = whole.all[index];
      if (probe.role == Role::Operand) {
        worst = std::max(worst, errorOf(probe, sums));
        operandsAreNonzero =
            operandsAreNonzero.value_or(true) && sums.second > 0;
        continue;
      }
      if (worst > kMostError)
        guilty[index] = findingAt(probe, AMPC_UNDERFLOW, worst, Repair::Widen);
      else if (operandsAreNonzero == true && probe.isNarrow &&
               sums.first == 0 && sums.second == 0)
        guilty[index] =
            findingAt(probe, AMPC_UNDERFLOW, 1, Repair::WidenResult);
      worst = 0;
      operandsAreNonzero.reset();
    }
  }

  Measurements runWithOnly(const Ops &suspects, bool isDistant) {
    std::vector<uint32_t> idle;
    for (uint32_t index = 0; index < probes.size(); ++index)
      if (probes[index].role == Role::Product
              ? !suspects.contains(index)
              : probes[index].role == Role::Computed && !isDistant)
        idle.push_back(index);
    runs += !idle.empty();
    return idle.empty() ? whole : run(probing, idle);
  }

  void convict(uint32_t index, const Probe &outcome, double error,
               const char *verb = "alone puts ") {
    // An error that the rounding of the result can account for may go with it.
    double ofResultAlone =
        whole.program->precision.dtype == "f16" ? 0x1p-12 : 0x1p-9;
    const Probe &probe = probes[index];
    bool triesResult =
        probe.isNarrow && errorOf(probe, whole.all[index]) <= ofResultAlone;
    Finding finding =
        findingAt(probe, AMPC_ROUNDING, error,
                  triesResult ? Repair::WidenResult : Repair::Widen);
    finding.effect = verb + describeUser(outcome);
    guilty.try_emplace(index, std::move(finding));
  }

  void blame(const Ops &suspects, bool isDistant) {
    // After so many, ops that err together are blamed together.
    constexpr int kMostRuns = 64;
    Measurements measured = runWithOnly(suspects, isDistant);
    Ops undecided;
    for (size_t index = 0; index < probes.size(); ++index) {
      const Probe &outcome = probes[index];
      double error = errorOf(outcome, measured.all[index]);
      if (outcome.role != Role::Outcome ||
          error <= limitOf(outcome, isDistant) / strictness)
        continue;
      Ops sources = sourcesOf(outcome, probes, isDistant);
      std::erase_if(sources,
                    [&](uint32_t op) { return !suspects.contains(op); });
      if (sources.size() > 1 && runs < kMostRuns)
        undecided.merge(sources);
      else
        for (uint32_t source : sources)
          convict(source, outcome, error);
    }
    std::erase_if(undecided, [&](uint32_t op) { return guilty.contains(op); });
    auto middle = std::next(undecided.begin(), std::ssize(undecided) / 2);
    for (const Ops &half :
         {Ops(undecided.begin(), middle), Ops(middle, undecided.end())})
      if (!half.empty())
        blame(half, isDistant);
  }

  const RunProbes &run;
  Variant probing;
  /// The run in which every op errs, and hands errors on.
  Measurements whole;
  const std::vector<Probe> &probes;
  std::map<uint32_t, Finding> guilty;
  /// Divides the limits.
  double strictness = 1;
  int runs = 0;
};

} // namespace

bool isProbeDue(int64_t window) {
  // The second comes soon, as a branch that starts at zero has no gradients to
  // measure at the first.
  return window == 0 || window == 8 || window == 128 ||
         (window >= 1024 && std::has_single_bit(uint64_t(window)));
}

std::map<std::string, double> measureOwnErrors(const RunProbes &run) {
  std::map<std::string, double> errors;
  Measurements measured = run({.probes = Probes::Rounding}, {});
  for (size_t index = 0; index < measured.all.size(); ++index)
    if (const Probe &probe = measured.program->probes[index];
        probe.role == Role::Product)
      errors[probe.name] = errorOf(probe, measured.all[index]);
  return errors;
}

std::vector<Finding> findForwardErrors(const RunProbes &run) {
  // Each round compiles. What is left after these waits for the next probe.
  constexpr int kMostRounds = 12;
  std::vector<Finding> findings;
  Repairs repairs;
  auto widen = [&](std::vector<Finding> further) {
    bool isWider = false;
    for (Finding &found : further) {
      isWider |= repairs.widen(found.name, found.repair);
      auto earlier = std::ranges::find(findings, found.name, &Finding::name);
      if (earlier == findings.end())
        findings.push_back(std::move(found));
      else
        earlier->repair = found.repair;
    }
    return isWider;
  };
  for (int round = 1;; ++round) {
    Search search(run, repairs);
    if (widen(search.find()) && round < kMostRounds)
      continue;
    if (search.findMagnifyingEnd())
      widen(findSharedErrors(run, repairs));
    break;
  }
  return findings;
}

std::vector<Finding> findSwampedByFp8(const RunProbes &run,
                                      const Repairs &repairs,
                                      const std::set<std::string> &ops) {
  return Search(run, repairs).findForFp8(ops);
}

std::vector<Finding> measureGradients(const RunProbes &run,
                                      const Repairs &further,
                                      double mostBackoff) {
  constexpr double kLargestHalf = 65504;
  Measurements measured =
      run({.probes = Probes::Gradients, .repairs = further}, {});
  double overall = 0;
  for (const Measurement &sizes : measured.all) {
    if (!std::isfinite(sizes.first) || !std::isfinite(sizes.second))
      return {};
    overall = std::max<double>(overall, sizes.first);
  }
  double backoff =
      std::clamp(std::exp2(std::ceil(std::log2(overall / kLargestHalf))), 1.0,
                 std::max(mostBackoff, 1.0));

  std::vector<Finding> findings;
  std::map<std::string_view, size_t> places;
  // The backward pass runs from the last op to the first.
  for (size_t index = measured.all.size(); index-- > 0;) {
    const Probe &probe = measured.program->probes[index];
    double largest = measured.all[index].first / backoff,
           mean = measured.all[index].second / backoff;
    if (mean == 0)
      continue;
    auto [place, isNew] = places.try_emplace(probe.name, findings.size());
    if (isNew)
      findings
          .emplace_back(findingAt(probe, AMPC_UNDERFLOW, mean, Repair::Scale))
          .exponent = exponentSuiting(largest);
    Finding &finding = findings[place->second];
    finding.magnitude = std::min(finding.magnitude, mean);
    finding.exponent = std::min(finding.exponent, exponentSuiting(largest));
  }
  return findings;
}

std::optional<Finding> chooseScale(Finding gradients, int current) {
  // Rounding a subnormal f16 errs by 2^-26 on average. At a mean of 2^-18 that
  // is as much as bf16 loses, and three bits below it is `kMostError`.
  constexpr int kLeastMean = -18, kBitsToSpare = 3;
  // An op's own scale falls once its largest gradient is beyond 2^14.
  constexpr int kMostGrowth = 6;
  int needed = kLeastMean - std::ilogb(gradients.magnitude);
  int best = std::clamp(gradients.exponent, 0, Repairs::kMostExponent);
  bool nearsOverflow =
      current > 0 && current > gradients.exponent + kMostGrowth;
  if (current >= needed && !nearsOverflow)
    return std::nullopt;
  if (needed - kBitsToSpare > best) {
    gradients.repair = Repair::Widen;
    return gradients;
  }
  if (!nearsOverflow && best <= current)
    return std::nullopt;
  if (nearsOverflow) {
    gradients.cause = AMPC_GRADIENT_OVERFLOW;
    gradients.magnitude =
        std::ldexp(1, exponentSuiting(1) - gradients.exponent + current);
  }
  // A tiny gradient mostly grows, often a thousandfold with the first update,
  // so most of the room is left above it. Multiples of four let like layers
  // share their kernels.
  constexpr int kRoomBelow = 8;
  gradients.exponent = std::clamp((needed + kRoomBelow + 3) / 4 * 4, 0, best);
  return gradients;
}

} // namespace ampc::runtime
