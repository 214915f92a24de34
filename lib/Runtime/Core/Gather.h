// Shares what each rank knows of a failure, so that all decide alike.

#ifndef AMPC_LIB_RUNTIME_CORE_GATHER_H
#define AMPC_LIB_RUNTIME_CORE_GATHER_H

#include "ampc/Runtime/Overflow.h"

#include <vector>

namespace ampc::runtime {

/// One rank's replay or probe. A replay has a finding even if it failed.
struct RankDiagnosis {
  std::vector<Finding> findings;
  std::string error{};
};

/// Both take a null `gather` for a process that trains alone.
uint8_t unionOverRanks(const ampc_gather *gather, uint8_t mask);
std::vector<RankDiagnosis> gatherDiagnoses(const ampc_gather *gather,
                                           RankDiagnosis own);

} // namespace ampc::runtime

#endif // AMPC_LIB_RUNTIME_CORE_GATHER_H
