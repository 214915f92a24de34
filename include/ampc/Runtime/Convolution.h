// The sizes that follow from the shape of a convolution.

#ifndef AMPC_RUNTIME_CONVOLUTION_H
#define AMPC_RUNTIME_CONVOLUTION_H

#include "ampc/ABI/Program.h"

namespace ampc::runtime {

/// The distance that the kernel covers.
inline int64_t extentOf(const ConvolutionAxis &axis) {
  return (axis.kernel - 1) * axis.dilation + 1;
}

/// The zeros that the last output reads after the input. If negative, that many
/// inputs are never read.
inline int64_t paddingAfter(const ConvolutionAxis &axis) {
  return (axis.output - 1) * axis.stride + extentOf(axis) - axis.padding -
         axis.input;
}

/// The product of one `size` over the axes.
inline int64_t volumeOf(const ConvolutionShape &shape,
                        int64_t ConvolutionAxis::*size) {
  int64_t volume = 1;
  for (const ConvolutionAxis &axis : shape.axes)
    volume *= axis.*size;
  return volume;
}

inline int64_t weightElements(const ConvolutionShape &shape) {
  return shape.outputChannels * volumeOf(shape, &ConvolutionAxis::kernel) *
         (shape.inputChannels / shape.groups);
}

/// The same in each direction.
inline double multiplyAddsOf(const ConvolutionShape &shape) {
  return double(shape.batch * volumeOf(shape, &ConvolutionAxis::output)) *
         double(weightElements(shape));
}

/// The axes, after as many of one element as make three.
inline std::array<ConvolutionAxis, 3> threeAxes(const ConvolutionShape &shape) {
  std::array<ConvolutionAxis, 3> axes;
  for (size_t i = 0; i < shape.axes.size(); ++i)
    axes.at(3 - shape.axes.size() + i) = shape.axes[i];
  return axes;
}

} // namespace ampc::runtime

#endif // AMPC_RUNTIME_CONVOLUTION_H
