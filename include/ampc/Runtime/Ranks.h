// The host's way to the other processes of a data-parallel run.

#ifndef AMPC_RUNTIME_RANKS_H
#define AMPC_RUNTIME_RANKS_H

#include "ampc/ABI/Program.h"

#include <span>
#include <stdexcept>

namespace ampc::runtime {

/// No state is written before a step's last collective, so a failure harms
/// none.
struct Ranks {
  ampc_ranks sums;
  ampc_exchanges exchanges;

  void run(const SumPhase &phase, std::span<std::byte *const> bases) const {
    ampc_sum sum{reinterpret_cast<float *>(at(phase.address, bases)),
                 size_t(phase.count), 0};
    (phase.finishes ? sums.finish_sum : sums.start_sum)(sums.context, &sum);
    if (!sum.succeeded)
      throw std::runtime_error(
          "a sum over the ranks failed, so this step has changed nothing");
  }

  void run(const ExchangePhase &phase,
           std::span<std::byte *const> bases) const {
    std::vector<ampc_shard> shards;
    shards.reserve(phase.shards.size());
    for (const ExchangePhase::Shard &shard : phase.shards)
      shards.push_back({at(shard.whole, bases), at(shard.part, bases),
                        size_t(shard.count), shard.type});
    ampc_exchange exchange{phase.kind, shards.data(), shards.size(), 0};
    (phase.finishes ? exchanges.finish : exchanges.start)(exchanges.context,
                                                          &exchange);
    if (!exchange.succeeded)
      throw std::runtime_error("an exchange among the ranks failed, so this "
                               "step has changed nothing");
  }

private:
  static std::byte *at(Address address, std::span<std::byte *const> bases) {
    return bases[address.base] + address.offset;
  }
};

} // namespace ampc::runtime

#endif // AMPC_RUNTIME_RANKS_H
