// Attention's dropout, as a mask for cuDNN to multiply by. cuDNN's own dropout
// may round the rate to sixteenths, and draws numbers that ampc could not
// reproduce.

#ifndef AMPC_LIB_RUNTIME_CUDA_LIBRARY_DROPOUTMASK_H
#define AMPC_LIB_RUNTIME_CUDA_LIBRARY_DROPOUTMASK_H

#include "AttentionProblem.h"
#include "Operation.h"

namespace ampc::runtime::cuda {

class DropoutMask {
public:
  /// `attention` outlives it.
  DropoutMask(Card &card, const Attention &attention,
              const AttentionProblem &problem);

  /// A multiple of the workspace's alignment.
  size_t bytes() const;
  /// Writes whole groups of random numbers to the front of the workspace, and
  /// returns where the slice's mask starts among them.
  std::byte *queue(AttentionCall::Slice slice, const Frame &frame) const;

private:
  const Attention &attention;
  AttentionProblem::Layout layout;
  std::shared_ptr<CUmod_st> module;
  CUfunction function = nullptr;
};

} // namespace ampc::runtime::cuda

#endif // AMPC_LIB_RUNTIME_CUDA_LIBRARY_DROPOUTMASK_H
