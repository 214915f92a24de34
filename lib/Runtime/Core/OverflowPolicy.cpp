#include "ampc/Runtime/OverflowPolicy.h"

#include "Gather.h"
#include "ampc/Runtime/Backend.h"
#include "ampc/Runtime/Fp8Errors.h"
#include "ampc/Runtime/QuietErrors.h"

#include <utility>

namespace ampc::runtime {

OverflowPolicy::OverflowPolicy(const ampc_overflow_settings &settings)
    : mode(settings.repair), hostSkipsUpdates(!settings.is_advisory) {
  for (auto [op, kind] : std::span(settings.repairs, settings.repair_count)) {
    if (!op || !kind || !repairs.add({op, repairNamed(kind)}))
      throw Error("a repair needs a matrix op's name, such as \"head#0\", and "
                  "the kind \"widen\", \"widen-result\", \"no-fp8\" or "
                  "\"row-scales\"; or the name with an "
                  "exponent, such as \"head#0:20\", and the kind \"scale\"");
  }
}

//===----------------------------------------------------------------------===//
// Deciding
//===----------------------------------------------------------------------===//

bool OverflowPolicy::Allowance::spend(int64_t now) {
  double since = std::abs(double(now) - double(std::exchange(step, now)));
  replays = std::min(replays + since / kStepsPerReplay, kBurst);
  if (replays < 1)
    return false;
  replays -= 1;
  return true;
}

OverflowPolicy::Decision
OverflowPolicy::handle(const FailedCall &call,
                       const ampc_overflow_context &context) {
  FailureKind kind{call.inGradient, call.scaleLevel,
                   unionOverRanks(context.gather, call.inInputs),
                   unionOverRanks(context.gather, call.inResults)};
  Allowance &allowance =
      allowances.try_emplace(kind, Allowance{context.step}).first->second;
  if (allowance.spend(context.step) || !allowance.latest) {
    replay(call, context);
    allowance.latest = overflows.front();
    // Repairs and back-offs end by themselves, so they do not count against
    // the replay limit.
    bool lowersScale =
        call.scaleLevel == AMPC_SCALE_ABOVE_FLOOR &&
        allowance.latest->finding.cause == AMPC_GRADIENT_OVERFLOW;
    allowance.replays += decision.isRepaired || lowersScale;
  } else {
    Overflow &assumed = overflows.emplace_back(*allowance.latest);
    assumed.step = context.step;
    assumed.wasReplayed = false;
  }

  ampc_cause cause = overflows.front().finding.cause;
  decision.undoesBackoff =
      call.inGradient &&
      (cause == AMPC_FORWARD_OVERFLOW || cause == AMPC_NOT_FINITE_IN_FP32 ||
       (decision.isRepaired &&
        overflows.front().finding.repair == Repair::Scale));
  if (decision.isRepaired || cause != AMPC_NOT_FINITE_IN_FP32 ||
      !context.is_quiet_about_fp32)
    announce();
  return decision;
}

static RankDiagnosis diagnoseOwn(const FailedCall &call) {
  try {
    return {call.diagnose()};
  } catch (const std::exception &error) {
    // Training can go on without a diagnosis, and other ranks wait for this.
    return {{Finding{.inGradient = call.inGradient}}, error.what()};
  }
}

/// The rank whose diagnosis accounts best for the others'. A NaN in fp32
/// explains a forward overflow elsewhere, and that explains a bad gradient.
static size_t findLeadingRank(std::span<const RankDiagnosis> ranks) {
  constexpr std::array kPrecedence{AMPC_NOT_FINITE_IN_FP32,
                                   AMPC_FORWARD_OVERFLOW,
                                   AMPC_GRADIENT_OVERFLOW, AMPC_UNDECIDED};
  auto order = [&](const RankDiagnosis &rank) {
    const Finding &first = rank.findings.front();
    bool saysNothing = first.op.empty() && rank.error.empty();
    return std::pair(std::ranges::find(kPrecedence, first.cause), saysNothing);
  };
  return std::ranges::min_element(ranks, {}, order) - ranks.begin();
}

/// A gradient's op is widened only once the loss scale can go no lower.
static bool needsRepair(const FailedCall &call, const Finding &finding) {
  return finding.repair != Repair::None &&
         (finding.cause != AMPC_GRADIENT_OVERFLOW ||
          finding.repair == Repair::Scale ||
          call.scaleLevel == AMPC_SCALE_AT_FLOOR);
}

static int32_t rankToName(std::span<const RankDiagnosis> ranks, size_t rank) {
  return ranks.size() > 1 ? int32_t(rank) : -1;
}

void OverflowPolicy::replay(const FailedCall &call,
                            const ampc_overflow_context &context) {
  std::vector<RankDiagnosis> ranks =
      gatherDiagnoses(context.gather, diagnoseOwn(call));
  size_t leader = findLeadingRank(ranks);
  const Finding &leading = ranks[leader].findings.front();

  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const Finding &first = ranks[rank].findings.front();
    if (!mayRepair() || first.cause != leading.cause ||
        !needsRepair(call, first))
      continue;
    for (const Finding &finding : ranks[rank].findings)
      repair(finding, call.repairs, context.step, rankToName(ranks, rank));
  }
  decision.isRepaired = !overflows.empty();
  if (decision.isRepaired)
    return;
  const std::string &error = ranks[leader].error;
  overflows.push_back(
      {leading, context.step,
       actionWithoutRepair(call, leading) +
           (error.empty() ? "" : "; the replay failed: " + error),
       leading.op.empty() ? -1 : rankToName(ranks, leader)});
}

static const char *describeWidening(Repair repair) {
  switch (repair) {
  case Repair::RowScales:
    return "gave each row of its operands a scale";
  case Repair::NoFp8:
    return "returned the op to 16 bits";
  case Repair::WidenResult:
    return "widened its result to f32";
  default:
    return "widened the op to f32";
  }
}

void OverflowPolicy::repair(const Finding &finding, const Repairs &compiled,
                            int64_t step, int32_t rank) {
  if (finding.repair != Repair::Scale) {
    if (!compiled.covers(finding.name, finding.repair) &&
        repairs.widen(finding.name, finding.repair))
      overflows.push_back(
          {finding, step, describeWidening(finding.repair), rank});
    return;
  }
  int exponent = std::max(finding.exponent, 0),
      before =
          repairs.exponentOf(finding.name, compiled.exponentOf(finding.name));
  // Of several ranks' overflows, the largest decides.
  if (finding.cause == AMPC_UNDERFLOW ? exponent == before : exponent >= before)
    return;
  repairs.scale(finding.name, exponent);
  std::string power = "2^" + std::to_string(exponent);
  overflows.push_back(
      {finding, step,
       exponent < before ? "lowered its own scale to " + power
                         : "gave its gradients a scale of their own, " + power,
       rank});
}

void OverflowPolicy::handleProbe(
    const std::function<std::vector<Finding>()> &probe, const Program &program,
    const ampc_overflow_context &context) {
  const Repairs &compiled = program.precision.repairs;
  RankDiagnosis own;
  try {
    own.findings = probe();
  } catch (const std::exception &error) {
    own.error = error.what();
    own.findings = distrustFp8(program);
    texts.push_back(
        "step " + std::to_string(context.step) +
        ": the probe failed, so errors that give no NaN may go unnoticed: " +
        own.error);
    messages.push_back({AMPC_MESSAGE_PROBE_FAILED, texts.back().c_str()});
  }
  std::vector<RankDiagnosis> ranks =
      gatherDiagnoses(context.gather, std::move(own));

  if (std::exchange(probedStep, context.step) != context.step)
    gradients.clear();
  std::vector<const Finding *> measured;
  std::set<std::string_view> names;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    for (const Finding &finding : ranks[rank].findings) {
      if (finding.repair != Repair::Scale) {
        repair(finding, compiled, context.step, rankToName(ranks, rank));
        continue;
      }
      Finding &all = gradients.try_emplace(finding.name, finding).first->second;
      all.magnitude = std::min(all.magnitude, finding.magnitude);
      all.exponent = std::min(all.exponent, finding.exponent);
      if (names.insert(finding.name).second)
        measured.push_back(&all);
    }
  }
  for (const Finding *each : measured)
    if (std::optional<Finding> needed = chooseScale(
            *each,
            repairs.exponentOf(each->name, compiled.exponentOf(each->name)));
        needed && !repairs.covers(each->name, Repair::Widen))
      repair(*needed, compiled, context.step, -1);

  decision.isRepaired = !overflows.empty();
  if (decision.isRepaired)
    announceRepairs();
}

void OverflowPolicy::noteFinding(int64_t step, Finding finding) {
  overflows.push_back({std::move(finding), step, skipAction()});
  decision.undoesBackoff = overflows.front().finding.inGradient;
  announce();
}

void OverflowPolicy::noteStatus(const ampc_verdict *status,
                                const char *latestText) {
  // A failure after a success begins a new run, whose cause may be another.
  if (!status || status->applied)
    for (auto &[kind, allowance] : allowances)
      allowance.latest.reset();
  if (!status)
    return;
  ++statuses;
  windowHasNonFiniteLoss |= !std::isfinite(status->loss);
  if (!status->applied && !status->skipped)
    return;
  skipsInARow = status->skipped ? skipsInARow + 1 : 0;
  if (skipsInARow >= nextStallWarning) {
    nextStallWarning *= 10;
    warnOfStall(status->scale, latestText);
  }
  windowHasNonFiniteLoss = false;
}

//===----------------------------------------------------------------------===//
// Reporting
//===----------------------------------------------------------------------===//

const char *OverflowPolicy::backoffAction() const {
  return hostSkipsUpdates ? "skipped the update, and backed the loss scale off"
                          : "left it to the loss scaler";
}

const char *OverflowPolicy::skipAction() const {
  return hostSkipsUpdates ? "skipped the update, and left the loss scale alone"
                          : "left the values as they are";
}

std::string OverflowPolicy::actionWithoutRepair(const FailedCall &call,
                                                const Finding &finding) const {
  if (needsRepair(call, finding))
    return std::string(skipAction()) +
           (!mayRepair()
                ? "; repair=False or --no-repair keeps it from being widened"
                : "; widening did not help");
  bool backsOff = call.inGradient && finding.cause != AMPC_NOT_FINITE_IN_FP32 &&
                  call.scaleLevel != AMPC_SCALE_AT_FLOOR;
  return backsOff ? backoffAction() : skipAction();
}

/// Such as ". It also widened ops in up, down, head and 2 more".
static std::string listOtherRepairs(std::span<const Overflow> repaired) {
  constexpr size_t kMostNamed = 3;
  bool onlyWidens = std::ranges::all_of(repaired, [](const Overflow &each) {
    return each.finding.repair == Repair::Widen ||
           each.finding.repair == Repair::WidenResult;
  });
  std::set<std::string_view> places;
  std::string text;
  for (const Overflow &each : repaired) {
    const std::string &place =
        each.finding.module.empty() ? each.finding.source : each.finding.module;
    if (!places.insert(place).second || places.size() == 1 ||
        places.size() > kMostNamed + 1)
      continue;
    text += !text.empty() ? ", "
            : onlyWidens  ? ". It also widened ops in "
                          : ". It also repaired ops in ";
    text += place;
  }
  if (places.size() > kMostNamed + 1)
    text += " and " + std::to_string(places.size() - kMostNamed - 1) + " more";
  return text;
}

void OverflowPolicy::announceRepairs() {
  texts.push_back(overflows.front().text() + listOtherRepairs(overflows));
  messages.push_back({AMPC_MESSAGE_REPAIR, texts.back().c_str()});
}

/// Each repair has a message, and each other place has one the first time. A
/// back-off is routine, and has none.
void OverflowPolicy::announce() {
  latest = overflows.back();
  const Overflow &first = overflows.front();
  const Finding &at = first.finding;
  if (decision.isRepaired)
    return announceRepairs();
  bool isRoutine =
      at.cause == AMPC_GRADIENT_OVERFLOW && first.action == backoffAction();
  if (!isRoutine &&
      announced.emplace(at.cause, at.op, at.name, at.source).second)
    messages.push_back(
        {AMPC_MESSAGE_NEW_PLACE, texts.emplace_back(first.text()).c_str()});
}

void OverflowPolicy::warnOfStall(float scale, const char *latestText) {
  std::string text =
      "training has stalled: the last " + std::to_string(skipsInARow);
  if (!hostSkipsUpdates)
    text += " backward passes were not finite";
  else if (windowHasNonFiniteLoss)
    text += " updates were all skipped: the loss is not finite, which no loss "
            "scale can cure";
  else if (latest && !latest->finding.inGradient)
    text += " updates were all skipped: a value of the forward pass is not "
            "finite, though the loss is";
  else
    text += " updates were all skipped: the gradients are not finite at loss "
            "scale " +
            formatNumber(scale, 6) + ", though the loss is";
  if (latestText || latest)
    text += ". The latest was " + (latestText ? latestText : latest->text());
  messages.push_back({AMPC_MESSAGE_STALL, texts.emplace_back(text).c_str()});
}

void OverflowPolicy::noteCompiledRepairs(const Repairs &given) {
  reportedRepairs.add(given);
}

void OverflowPolicy::startReport() {
  decision = {};
  overflows.clear();
  messages.clear();
  texts.clear();
}

ampc_overflow_report OverflowPolicy::finishReport() {
  overflowViews.clear();
  for (const Overflow &overflow : overflows)
    overflowViews.push_back(
        {.finding = overflow.finding.view(),
         .step = overflow.step,
         .rank = overflow.rank,
         .replayed = overflow.wasReplayed,
         .place = texts.emplace_back(overflow.finding.place()).c_str(),
         .action = overflow.action.c_str(),
         .text = texts.emplace_back(overflow.text()).c_str()});
  repairViews.clear();
  reportedRepairs.add(repairs);
  for (auto &[subject, kind] : reportedRepairs.entries())
    repairViews.push_back(
        {texts.emplace_back(std::move(subject)).c_str(), nameOf(kind)});
  return {.messages = messages.data(),
          .message_count = messages.size(),
          .overflows = overflowViews.data(),
          .overflow_count = overflowViews.size(),
          .repairs = repairViews.data(),
          .repair_count = repairViews.size(),
          .repaired = decision.isRepaired,
          .undo_backoff = decision.undoesBackoff};
}

} // namespace ampc::runtime
