// The last step of fusion: a group's tensor ops become one scalar body.

#ifndef AMPC_LIB_TRANSFORMS_FUSION_KERNELBUILDER_H
#define AMPC_LIB_TRANSFORMS_FUSION_KERNELBUILDER_H

#include "Grouping.h"

namespace ampc {

struct BuiltKernel {
  /// Its name is only its kind, such as "rows", and it is in no module yet.
  mlir::OwningOpRef<KernelOp> kernel;
  /// The tensors that the kernel's first buffers stand for. Its other buffers
  /// are the group's outputs.
  llvm::SmallVector<mlir::Value> inputs;
};

BuiltKernel buildKernel(const Group &group, const StoredValues &stored);

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_FUSION_KERNELBUILDER_H
