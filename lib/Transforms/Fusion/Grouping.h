// The second step of fusion: which stored values share a kernel, and in what
// order the kernels and the calls run.

#ifndef AMPC_LIB_TRANSFORMS_FUSION_GROUPING_H
#define AMPC_LIB_TRANSFORMS_FUSION_GROUPING_H

#include "Indexing.h"
#include "llvm/ADT/SetVector.h"

namespace ampc {

/// One library call, or the roots that one kernel computes. A root is a value
/// that a kernel may write to memory; see StoredValues.h.
struct Group {
  mlir::Operation *call = nullptr;
  /// Each root comes after the roots that it reads.
  llvm::SmallVector<mlir::Value> roots;
  /// The roots that something outside the group reads.
  llvm::SmallVector<mlir::Value> outputs;
  Grid grid;
  /// Whether some root requires this very grid. If none does, any grid with as
  /// many points serves.
  bool isFixed = false;
  std::optional<int64_t> blockRows;
};

/// Returns the groups in the order in which they run.
std::vector<Group> formGroups(mlir::Block &body, const StoredValues &stored,
                              bool isGPU);

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_FUSION_GROUPING_H
