// The innermost loops of an integer product, for each instruction set.

#ifndef AMPC_LIB_RUNTIME_CPU_LIBRARY_MATMUL_INTEGERSUMS_H
#define AMPC_LIB_RUNTIME_CPU_LIBRARY_MATMUL_INTEGERSUMS_H

#include "Library/Simd.h"

namespace ampc::runtime::cpu {

/// The pairs along the depth that are skipped together if all are zero.
constexpr int64_t kGroupPairs = 8;

/// Two panels. For each pair of neighbours along the depth, a panel has a word
/// for each of its `kLanes` lines.
struct PanelPair {
  const int32_t *lhs, *rhs;
  /// Even, and at most 16 groups.
  int64_t pairs;
  /// A bit for each line of `lhs` and for each group that is to be multiplied.
  uint32_t rows, groups;
};

/// Writes `kLanes` by `kLanes` sums, with zeros in the rows that are left out.
/// Panels and sums lie on whole cache lines.
void sumPanels(const PanelPair &panels, int32_t *sums);

} // namespace ampc::runtime::cpu

#endif // AMPC_LIB_RUNTIME_CPU_LIBRARY_MATMUL_INTEGERSUMS_H
