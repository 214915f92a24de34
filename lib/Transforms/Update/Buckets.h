// Sums gradients over all ranks while the backward pass goes on.

#ifndef AMPC_LIB_TRANSFORMS_UPDATE_BUCKETS_H
#define AMPC_LIB_TRANSFORMS_UPDATE_BUCKETS_H

#include "ampc/Dialect/Builders/TensorBuilder.h"

namespace ampc {

/// Returns the sums of `tensors` over the ranks, ready at the insertion point
/// of `b`. Buckets follow from the tensors' order and sizes alone, so ranks
/// whose batches have other shapes make the same ones.
llvm::SmallVector<Tensor> sumInBuckets(TensorBuilder &b,
                                       llvm::ArrayRef<Tensor> tensors,
                                       int64_t bucketBytes);

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_UPDATE_BUCKETS_H
