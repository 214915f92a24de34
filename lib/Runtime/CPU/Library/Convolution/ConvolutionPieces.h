// Cuts a convolution into smaller ones, each for one thread and its cache.

#ifndef AMPC_LIB_RUNTIME_CPU_LIBRARY_CONVOLUTION_CONVOLUTIONPIECES_H
#define AMPC_LIB_RUNTIME_CPU_LIBRARY_CONVOLUTION_CONVOLUTIONPIECES_H

#include "Operation.h"

namespace ampc::runtime::cpu {

struct Range {
  int64_t begin = 0, size = 1;
};

/// A part of the input or the output: images, three axes, and channels. The
/// axes that a convolution lacks come first, with one element.
using Box = std::array<Range, 5>;

/// A part of the weight, as a matrix whose columns are a group's inputs.
struct WeightSlice {
  Range rows, columns;
};

struct ConvolutionPiece {
  ConvolutionShape shape;
  Box input, output;
};

struct ConvolutionPieces {
  /// No two slices write the same result. Each has the same number of pieces.
  std::vector<WeightSlice> slices;
  /// The pieces of the first slice, then those of the second, and so on. There
  /// are none if the convolution reads only padding.
  std::vector<ConvolutionPiece> pieces;
  /// The whole input and output.
  Box input, output;
  /// Whether some input lies in no piece, since nothing reads it.
  bool skipsInput = false;
  int workers = 1;

  int64_t perSlice() const { return pieces.size() / slices.size(); }
};

ConvolutionPieces cutConvolution(const ConvolutionShape &shape, int workers);

} // namespace ampc::runtime::cpu

#endif // AMPC_LIB_RUNTIME_CPU_LIBRARY_CONVOLUTION_CONVOLUTIONPIECES_H
