// Shows a run's progress on stderr: as a bar on a terminal, and else as lines.

#ifndef AMPC_LIB_TOOLS_RUN_PROGRESS_H
#define AMPC_LIB_TOOLS_RUN_PROGRESS_H

#include "ampc-c/ampc.h"

#include <chrono>
#include <string>

namespace ampc::run {

class Progress {
public:
  Progress(int64_t first, int64_t total)
      : first(first), total(total), done(first) {}

  void note(const ampc_verdict &status);
  /// Prints a line that the bar does not overwrite.
  static void say(const std::string &line);
  /// The steps, a moving mean of the loss, and the skips.
  std::string summary() const;
  bool hasApplied() const { return applied > 0; }
  int64_t skips() const { return skipped; }

private:
  using Clock = std::chrono::steady_clock;

  int64_t first, total, done, applied = 0, skipped = 0;
  double recentLoss = 0;
  int64_t losses = 0;
  Clock::time_point start = Clock::now(), drawn;
};

} // namespace ampc::run

#endif // AMPC_LIB_TOOLS_RUN_PROGRESS_H
