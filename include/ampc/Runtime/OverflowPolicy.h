// Decides what follows a step or pass that was not finite: whether to replay
// it, what to widen, whether the loss scale's back-off stands, and what to tell
// the user. It also acts on what a probe finds. Python, amp-run and C hosts all
// use this one policy.

#ifndef AMPC_RUNTIME_OVERFLOWPOLICY_H
#define AMPC_RUNTIME_OVERFLOWPOLICY_H

#include "ampc/Runtime/Overflow.h"

#include <deque>
#include <functional>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

namespace ampc::runtime {

struct Program;

/// Which kinds of non-finite number some tensors hold.
enum NonFinite : uint8_t { kHasNaN = 1, kHasInfinity = 2 };

/// A step or pass that was not finite, as the policy sees it before any replay.
struct FailedCall {
  bool inGradient = false;
  ampc_scale_level scaleLevel = AMPC_SCALE_UNKNOWN;
  /// Masks of `NonFinite`. The results are the loss, or a region's outputs.
  uint8_t inInputs = 0, inResults = 0;
  /// Those that the program which failed already had.
  Repairs repairs{};
  /// Replays the call. It may throw.
  std::function<std::vector<Finding>()> diagnose{};
};

/// The object behind `ampc_overflow_policy`. Its methods add to one report,
/// which `startReport` empties.
class OverflowPolicy {
public:
  explicit OverflowPolicy(const ampc_overflow_settings &settings);

  void startReport();
  /// Its pointers last until the next report starts.
  ampc_overflow_report finishReport();

  struct Decision {
    bool isRepaired = false, undoesBackoff = false;
  };
  Decision handle(const FailedCall &call, const ampc_overflow_context &context);
  /// `probe` gives what QuietErrors.h finds, and may throw.
  void handleProbe(const std::function<std::vector<Finding>()> &probe,
                   const Program &program,
                   const ampc_overflow_context &context);
  /// ampc.h says what these two do.
  void noteFinding(int64_t step, Finding finding);
  void noteStatus(const ampc_verdict *status, const char *latestText = nullptr);
  /// Reports list these too, as a host may compile from a report alone.
  void noteCompiledRepairs(const Repairs &given);

  int64_t statusCount() const { return statuses; }
  const Repairs &getRepairs() const { return repairs; }
  bool mayRepair() const { return mode != AMPC_REPAIR_NEVER; }
  bool reloadsPrograms() const { return mode == AMPC_REPAIR_AND_RELOAD; }

private:
  /// Failures that look alike may have `kBurst` replays at once, and then earn
  /// one in every `kStepsPerReplay` steps.
  struct Allowance {
    static constexpr double kBurst = 8, kStepsPerReplay = 32;
    bool spend(int64_t now);

    int64_t step = 0;
    double replays = kBurst;
    /// The latest replay's result, if no update has been applied since.
    std::optional<Overflow> latest{};
  };
  /// `inGradient`, `scaleLevel`, `inInputs` and `inResults`. Each kind has its
  /// own allowance, so that a run of bad data cannot delay a repair.
  using FailureKind = std::tuple<bool, ampc_scale_level, uint8_t, uint8_t>;

  void replay(const FailedCall &call, const ampc_overflow_context &context);
  /// Makes the finding's repair and reports it, unless the op already has it.
  void repair(const Finding &finding, const Repairs &compiled, int64_t step,
              int32_t rank);
  std::string actionWithoutRepair(const FailedCall &call,
                                  const Finding &finding) const;
  const char *backoffAction() const;
  const char *skipAction() const;
  void announce();
  void announceRepairs();
  void warnOfStall(float scale, const char *latestText);

  ampc_repair_mode mode;
  bool hostSkipsUpdates;
  Repairs repairs;
  /// Those, and the ones that programs came with, which call for no reload.
  Repairs reportedRepairs;
  std::map<FailureKind, Allowance> allowances;
  /// The cause, op, name and source of each place that has had its message.
  std::set<std::tuple<ampc_cause, std::string, std::string, std::string>>
      announced;
  std::optional<Overflow> latest;
  /// What the probes of one step have found of each op's gradients. Pieces,
  /// layers and ranks may share an op's name, and one scale must suit them all.
  std::map<std::string, Finding> gradients;
  int64_t probedStep = -1;

  /// The default dynamic scale falls from its largest value to its smallest in
  /// 38 skips, so only a longer run is a stall.
  int64_t nextStallWarning = 50;
  int64_t statuses = 0, skipsInARow = 0;
  bool windowHasNonFiniteLoss = false;

  // The report, and the memory that its C form points into.
  Decision decision;
  std::vector<Overflow> overflows;
  std::vector<ampc_message> messages;
  std::deque<std::string> texts;
  std::vector<ampc_overflow> overflowViews;
  std::vector<ampc_repair> repairViews;
};

} // namespace ampc::runtime

#endif // AMPC_RUNTIME_OVERFLOWPOLICY_H
