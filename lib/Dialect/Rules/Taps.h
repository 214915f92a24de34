// Pooling, resampling and their gradients as gathers. Along each dimension a
// small table says which positions each result reads. The transposed table says
// which results read each position, so a gradient is a gather too.

#ifndef AMPC_LIB_DIALECT_RULES_TAPS_H
#define AMPC_LIB_DIALECT_RULES_TAPS_H

#include "ampc/Dialect/Builders/TensorBuilder.h"

namespace ampc {

struct Tap {
  int32_t position;
  float weight;
};

/// What each result reads along one dimension.
struct Axis {
  Axis(int64_t dim, int64_t sourceSize, int64_t resultSize)
      : dim(dim), sourceSize(sourceSize), taps(resultSize) {}

  /// Leaves out a tap with no weight, and merges one that repeats the last.
  void add(int64_t result, int64_t position, float weight = 1);
  Axis transposed() const;

  int64_t resultSize() const { return int64_t(taps.size()); }
  /// The most taps of any result.
  int64_t width() const;

  int64_t dim, sourceSize;
  std::vector<llvm::SmallVector<Tap, 2>> taps;
};

using Axes = llvm::SmallVector<Axis, 3>;

Axes transposed(llvm::ArrayRef<Axis> axes);

/// The axes that each pass over the tensor handles, the last axes first: all at
/// once if they are adjacent and read few elements, and else one at a time.
llvm::SmallVector<llvm::ArrayRef<Axis>> passesOver(llvm::ArrayRef<Axis> axes);

/// One pass. Its tensors are shaped `[outer, results..., taps, inner]`, with a
/// size of one wherever they do not vary. So the indexing is the same along a
/// row of `inner` channels, which is read as whole vectors.
class Neighbourhood {
public:
  Neighbourhood(TensorBuilder &builder, llvm::ArrayRef<int64_t> sourceShape,
                llvm::ArrayRef<Axis> axes);

  /// Some taps of every result. A result that has too few taps repeats its last
  /// one, with a weight of zero.
  struct Term {
    /// The taps' positions in the source, row-major over the axes.
    Tensor positions;
    Tensor weights;
    /// Whether any result lacks the tap.
    bool hasGaps;
  };
  /// A term for each tap, in row-major order, or one for all of a long window.
  llvm::SmallVector<Term> terms() const;

  Tensor read(Tensor source, const Term &term) const;
  /// Each result's own position, row-major over the axes.
  Tensor resultPositions() const;
  /// Combines the taps of a term, which leaves a dimension of size one.
  Tensor reduce(Tensor taps, Combiner combiner) const;
  /// Gives a combination of reduced terms the source's rank.
  Tensor finish(Tensor combined) const;

private:
  Term termOf(size_t axis, int64_t firstTap) const;
  Shape shapeAlong(size_t axis, int64_t taps) const;

  TensorBuilder &b;
  llvm::ArrayRef<Axis> axes;
  Shape resultShape;
  int64_t outer, inner, tapsInTerm = 1;
};

/// Each result's weighted sum of its taps.
Tensor sumTaps(Tensor source, llvm::ArrayRef<Axis> axes);

/// How the windows of a pooling op lie along one dimension.
struct Window {
  /// Zero if the windows are adaptive.
  int64_t size = 0;
  int64_t stride = 1, padding = 0, dilation = 1;

  template <typename Op>
  static Window of(Op op, size_t axis) {
    auto setting = [&](std::optional<llvm::ArrayRef<int64_t>> numbers,
                       int64_t fallback) {
      return numbers ? (*numbers)[axis] : fallback;
    };
    return {setting(op.getWindow(), 0), setting(op.getStrides(), 1),
            setting(op.getPadding(), 0), setting(op.getDilation(), 1)};
  }

  /// The source position of a window's tap. It may fall in the padding.
  int64_t position(int64_t window, int64_t tap) const {
    return window * stride - padding + tap * dilation;
  }
};

} // namespace ampc

#endif // AMPC_LIB_DIALECT_RULES_TAPS_H
