// The range of every value of a function, from its constants forwards.

#ifndef AMPC_ANALYSIS_RANGES_H
#define AMPC_ANALYSIS_RANGES_H

#include "ampc/Dialect/IR/Ops.h"
#include "mlir/Analysis/DataFlowFramework.h"

namespace ampc {

/// What `names::kRange` says of an argument. Of any other value it is nothing.
Range declaredRange(mlir::Value value);

class Ranges {
public:
  explicit Ranges(mlir::func::FuncOp function);

  /// Nothing is known of a value that was made after the analysis.
  Range of(mlir::Value value) const;

private:
  mlir::DataFlowSolver solver;
};

} // namespace ampc

#endif // AMPC_ANALYSIS_RANGES_H
