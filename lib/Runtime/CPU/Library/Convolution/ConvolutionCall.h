// A convolution of dense tensors, run by oneDNN on the calling thread.

#ifndef AMPC_LIB_RUNTIME_CPU_LIBRARY_CONVOLUTION_CONVOLUTIONCALL_H
#define AMPC_LIB_RUNTIME_CPU_LIBRARY_CONVOLUTION_CONVOLUTIONCALL_H

#include "Library/Primitive.h"

namespace ampc::runtime::cpu {

/// Operands have `type()`, and the result is f32. The weight and its gradient
/// are packed as oneDNN prefers.
class ConvolutionCall {
public:
  ConvolutionCall(const ConvolutionShape &shape, int workers);

  ampc_type type() const { return operandType; }
  int64_t scratchBytes() const;
  int64_t packedBytes() const;
  bool packsLike(const ConvolutionCall &other) const;

  void run(Worker worker, const std::byte *input, const std::byte *packed,
           const std::byte *output) const {
    convolution->run(worker, {input, packed, output});
  }
  /// Packs a weight, or unpacks its gradient.
  void reorder(Worker worker, const std::byte *from, std::byte *to) const {
    reordering->run(worker, {from, to});
  }

private:
  ampc_type operandType;
  Owned<dnnl_memory_desc> packedLayout{nullptr, dnnl_memory_desc_destroy};
  std::optional<Primitive> convolution, reordering;
};

} // namespace ampc::runtime::cpu

#endif // AMPC_LIB_RUNTIME_CPU_LIBRARY_CONVOLUTION_CONVOLUTIONCALL_H
