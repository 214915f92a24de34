// Sums over dimensions that do not lie along memory, without a strided read.

#ifndef AMPC_DIALECT_RULES_PARTIALSUMS_H
#define AMPC_DIALECT_RULES_PARTIALSUMS_H

#include "ampc/Dialect/Builders/TensorBuilder.h"

namespace ampc {

/// Adjacent dimensions of a tensor, taken as one.
struct Run {
  /// The first run among `dims`. A dimension of size one does not end it.
  Run(llvm::ArrayRef<int64_t> shape, llvm::ArrayRef<int64_t> dims);

  /// Whether enough follows the run in memory to fill a vector, so that its sum
  /// is best taken down columns.
  bool isAcrossRows() const { return length > 1 && inner >= 8; }

  /// The shape with `count` positions in place of the run's. The rank stays.
  Shape resized(int64_t count) const;

  Shape shape;
  int64_t begin = 0, end = 0;
  /// How many positions lie before the run, in it and after it.
  int64_t outer = 1, length = 1, inner = 1;
};

/// Sums blocks of the run's positions, which leaves a run of partial sums. A
/// short run is one block. The blocks do not depend on `inner`, so sums over
/// equal rows share a kernel.
Tensor sumBlocks(Tensor source, const Run &run);

/// Sums the whole run, through partial sums.
Tensor sumRun(Tensor source, const Run &run);

} // namespace ampc

#endif // AMPC_DIALECT_RULES_PARTIALSUMS_H
