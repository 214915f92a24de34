// The transforms of Winograd's F(4, 3), along one axis or two. A tile of 4
// outputs takes 6 products in place of 12, and one of 4 by 4 takes 36 for 144.

#ifndef AMPC_LIB_RUNTIME_CPU_LIBRARY_CONVOLUTION_WINOGRADTILES_H
#define AMPC_LIB_RUNTIME_CPU_LIBRARY_CONVOLUTION_WINOGRADTILES_H

#include "Library/Matrix.h"

namespace ampc::runtime::cpu::winograd {

constexpr int64_t kTaps = 3, kOutputs = 4, kPoints = 6;

/// An f32 matrix for each point of a tile, with whole vectors in each row.
struct Planes {
  float *data;
  int64_t rowStride, planeStride;

  float *at(int64_t point, int64_t row = 0, int64_t column = 0) const {
    return data + point * planeStride + row * rowStride + column;
  }
  Planes from(int64_t row, int64_t column = 0) const {
    return {at(0, row, column), rowStride, planeStride};
  }
};

/// The rows of an activation's matrix that a tile covers, as a sum of one part
/// for each axis. A negative part lies outside the tensor.
struct Window {
  std::array<int64_t, kPoints> outer, inner;
};

/// Each function takes `axes` of one or two, and writes or reads one row of the
/// planes for each tile, or for each row of the weights.
void transformInputs(int axes, Matrix from, const Window &window,
                     int64_t channels, Planes to);
void transformOutputGradients(int axes, Matrix from, const Window &window,
                              int64_t channels, Planes to);
/// These three work on one vector of channels.
void recoverOutputs(int axes, Planes from, const Window &window,
                    int64_t channels, Matrix to);
/// `from` has a plane for each tap.
void transformWeights(int axes, Planes from, int64_t rows, Planes to);
void recoverWeightGradients(int axes, Planes from, int64_t rows,
                            int64_t channels, Planes to, bool accumulates);

} // namespace ampc::runtime::cpu::winograd

#endif // AMPC_LIB_RUNTIME_CPU_LIBRARY_CONVOLUTION_WINOGRADTILES_H
