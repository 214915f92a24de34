// A convolution of dense tensors, run on the calling thread.

#ifndef AMPC_LIB_RUNTIME_CPU_LIBRARY_CONVOLUTION_CONVOLUTIONCALL_H
#define AMPC_LIB_RUNTIME_CPU_LIBRARY_CONVOLUTION_CONVOLUTIONCALL_H

#include "Library/Primitive.h"

namespace ampc::runtime::cpu {

/// Operands have `type()`, and the result is f32. The weight and its gradient
/// are packed as the call prefers.
class ConvolutionCall {
public:
  virtual ~ConvolutionCall() = default;

  virtual ampc_type type() const = 0;
  virtual int64_t scratchBytes() const = 0;
  virtual int64_t packedBytes() const = 0;
  virtual bool packsLike(const ConvolutionCall &other) const = 0;

  /// The shape's direction says which of the three is written.
  virtual void run(Worker worker, std::byte *input, std::byte *packed,
                   std::byte *output) const = 0;
  /// Packs a weight, or unpacks its gradient.
  virtual void reorder(Worker worker, const std::byte *from,
                       std::byte *to) const = 0;
};

std::unique_ptr<ConvolutionCall>
prepareLibraryCall(const ConvolutionShape &shape, int workers);
/// Null unless the convolution gains from integer products.
std::unique_ptr<ConvolutionCall>
prepareIntegerCall(const ConvolutionShape &shape);

} // namespace ampc::runtime::cpu

#endif // AMPC_LIB_RUNTIME_CPU_LIBRARY_CONVOLUTION_CONVOLUTIONCALL_H
