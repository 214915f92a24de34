// The host's way to the other processes of a data-parallel run.

#ifndef AMPC_RUNTIME_RANKS_H
#define AMPC_RUNTIME_RANKS_H

#include "ampc/ABI/Program.h"

#include <span>
#include <stdexcept>

namespace ampc::runtime {

struct Ranks : ampc_ranks {
  /// No state is written before a step's last sum, so a failure harms none.
  void run(const SumPhase &phase, std::span<std::byte *const> bases) const {
    std::byte *data = bases[phase.address.base] + phase.address.offset;
    ampc_sum sum{reinterpret_cast<float *>(data), size_t(phase.count), 0};
    (phase.finishes ? finish_sum : start_sum)(context, &sum);
    if (!sum.succeeded)
      throw std::runtime_error(
          "a sum over the ranks failed, so this step has changed nothing");
  }
};

} // namespace ampc::runtime

#endif // AMPC_RUNTIME_RANKS_H
