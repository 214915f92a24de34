// Groups collectives into buckets, which run while other work goes on.
//
// Buckets follow from the tensors' order and sizes alone, so ranks whose
// batches have other shapes make the same ones.

#ifndef AMPC_LIB_TRANSFORMS_UPDATE_BUCKETS_H
#define AMPC_LIB_TRANSFORMS_UPDATE_BUCKETS_H

#include "ampc/Dialect/Builders/TensorBuilder.h"

namespace ampc {

/// Returns the sums of `tensors` over the ranks, ready at the insertion point
/// of `b`.
llvm::SmallVector<Tensor> sumInBuckets(TensorBuilder &b,
                                       llvm::ArrayRef<Tensor> tensors,
                                       int64_t bucketBytes);

/// Returns what this rank receives for `sources`, likewise. Each bucket
/// finishes just before the next starts, so that its sources can be freed. None
/// starts before `earliest`, if that is given.
llvm::SmallVector<Tensor>
exchangeInBuckets(TensorBuilder &b, Exchange kind,
                  llvm::ArrayRef<Tensor> sources, int64_t ranks,
                  int64_t bucketBytes, mlir::Operation *earliest = nullptr);

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_UPDATE_BUCKETS_H
