#ifndef AMPC_ANALYSIS_ACTIVITY_H
#define AMPC_ANALYSIS_ACTIVITY_H

#include "ampc/Dialect/IR/Ops.h"

namespace ampc {

/// Finds the values through which a gradient can reach a trained parameter, or
/// an argument that wants one.
class Activity {
public:
  explicit Activity(mlir::Operation *module);

  bool isActive(mlir::Value value) const { return active.contains(value); }

private:
  llvm::DenseSet<mlir::Value> active;
};

} // namespace ampc

#endif // AMPC_ANALYSIS_ACTIVITY_H
