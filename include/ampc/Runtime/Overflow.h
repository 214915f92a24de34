// One value that failed in 16 bits, and the words that report it.

#ifndef AMPC_RUNTIME_OVERFLOW_H
#define AMPC_RUNTIME_OVERFLOW_H

#include "ampc-c/ampc.h"
#include "ampc/ABI/Repairs.h"

#include <cmath>

namespace ampc::runtime {

/// An `ampc_finding` that owns its texts. By default, nothing was found.
struct Finding {
  static Finding copyOf(const ampc_finding &finding);
  ampc_finding view() const;
  /// Such as "the gradient of the matmul in head (model.py:41)".
  std::string place() const;

  ampc_cause cause = AMPC_UNDECIDED;
  bool inGradient = false;
  std::string op{}, name{}, module{}, source{};
  double magnitude = NAN;
  Repair repair = Repair::None;
  /// For `Repair::Scale`, the exponent that suits the op's largest gradient. It
  /// is negative if no scale of its own would.
  int exponent = 0;
  /// For `AMPC_ROUNDING`, such as "alone puts the loss's terms".
  std::string effect{};
};

/// A finding, and what was done about it. See `ampc_overflow`.
struct Overflow {
  std::string text() const;

  Finding finding;
  int64_t step = 0;
  std::string action;
  int32_t rank = -1;
  bool wasReplayed = true;
};

/// As printf's %g, with that many significant digits.
std::string formatNumber(double number, int digits);

} // namespace ampc::runtime

#endif // AMPC_RUNTIME_OVERFLOW_H
