#include "ampc/Runtime/Overflow.h"

#include <array>
#include <cstdio>

namespace ampc::runtime {

std::string formatNumber(double number, int digits) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.*g", digits, number);
  return text.data();
}

Finding Finding::copyOf(const ampc_finding &finding) {
  auto text = [](const char *given) { return given ? given : ""; };
  return {finding.cause,        finding.in_gradient != 0,
          text(finding.op),     text(finding.name),
          text(finding.module), text(finding.source),
          finding.magnitude,    repairNamed(text(finding.repair))};
}

ampc_finding Finding::view() const {
  return {cause,          inGradient,     op.c_str(), name.c_str(),
          module.c_str(), source.c_str(), magnitude,  nameOf(repair)};
}

std::string Finding::place() const {
  std::string text = inGradient ? "the gradient of " : "";
  if (op == "input")
    text += name;
  else if (op == "parameter" || op == "buffer")
    text += "the " + op + " " + name;
  else if (op == "output")
    text += "an output, which comes from code that PyTorch runs";
  else
    text += "the " + op + (module.empty() ? "" : " in " + module);
  return source.empty() ? text : text + " (" + source + ")";
}

static std::string describeSize(const Finding &finding) {
  if (!std::isfinite(finding.magnitude))
    return std::isnan(finding.magnitude) ? "is NaN" : "is infinite";
  return "reaches " + formatNumber(finding.magnitude, 3) +
         (finding.cause == AMPC_NOT_FINITE_IN_FP32
              ? ", whose square the gradient norm cannot hold"
              : "");
}

static std::string describeEvidence(const Finding &finding) {
  std::string percent = formatNumber(100 * finding.magnitude, 3) + "%";
  if (finding.cause == AMPC_ROUNDING)
    return finding.place() + " " + finding.effect +
           (std::isnan(finding.magnitude) ? " could not be measured"
                                          : " off by " + percent);
  if (finding.cause == AMPC_UNDERFLOW)
    return finding.place() +
           (finding.inGradient
                ? " averages " + formatNumber(finding.magnitude, 3) +
                      " after any loss scale, which is too small for f16"
                : " has values so small that f16 loses " + percent +
                      " of them");
  std::string evidence = finding.place() + " " + describeSize(finding);
  if (finding.cause != AMPC_UNDECIDED)
    return evidence;
  if (finding.op.empty())
    return "no replay of the batch showed the failure";
  return evidence + " in 16 bits but not in fp32, and widening the ops before "
                    "it does not help";
}

std::string Overflow::text() const {
  constexpr std::array kCauses{
      "gradient overflow", "forward overflow", "non-finite in fp32 too",
      "undecided",         "underflow",        "rounding"};
  return "step " + std::to_string(step) +
         (rank < 0 ? "" : ", rank " + std::to_string(rank)) + ": " +
         kCauses.at(finding.cause) + (wasReplayed ? "" : ", presumably") +
         ": " + describeEvidence(finding) + ". Remedy: " + action;
}

} // namespace ampc::runtime
