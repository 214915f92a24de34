#include "Progress.h"

#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/raw_ostream.h"

#include <cmath>

namespace ampc::run {

static constexpr const char *kClearLine = "\r\33[K";

void Progress::say(const std::string &line) {
  llvm::errs() << (llvm::errs().is_displayed() ? kClearLine : "") << line
               << (line.empty() ? "" : "\n");
}

std::string Progress::summary() const {
  if (done == first)
    return llvm::formatv("step {0}/{1}, no batch was run", done, total);
  return llvm::formatv("step {0}/{1}, loss {2:f4}, {3} skipped", done, total,
                       losses ? recentLoss : NAN, skipped);
}

void Progress::note(const ampc_verdict &status) {
  constexpr int64_t kStepsAveraged = 20, kBarWidth = 24, kLines = 10;
  constexpr auto kRedraw = std::chrono::milliseconds(100);
  ++done;
  applied += status.applied;
  skipped += status.skipped;
  if (!status.skipped && std::isfinite(status.loss))
    recentLoss +=
        (status.loss - recentLoss) / double(std::min(++losses, kStepsAveraged));

  Clock::time_point now = Clock::now();
  bool isTerminal = llvm::errs().is_displayed();
  if (done == total ||
      (isTerminal ? now - drawn < kRedraw
                  : done % std::max<int64_t>(total / kLines, 1) != 0))
    return;
  drawn = now;
  double rate =
      double(done - first) / std::chrono::duration<double>(now - start).count();
  std::string text =
      llvm::formatv("{0}, {1:f1} steps/s, {2:f0} s left", summary(), rate,
                    double(total - done) / rate);
  if (!isTerminal)
    return say(text);
  auto filled = size_t(double(done) / double(total) * kBarWidth);
  llvm::errs() << kClearLine << '[' << std::string(filled, '#')
               << std::string(kBarWidth - filled, '.') << "] " << text;
}

} // namespace ampc::run
