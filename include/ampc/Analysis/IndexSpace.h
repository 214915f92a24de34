// Index arithmetic that knows its variables' ranges.
//
// A position in a tensor is one row-major number, so a reshape changes nothing
// and only the other views divide. MLIR's own simplifier cannot tell that
// `(row * 8 + col) mod 8` is `col`; with the ranges, most divisions vanish.

#ifndef AMPC_ANALYSIS_INDEXSPACE_H
#define AMPC_ANALYSIS_INDEXSPACE_H

#include "ampc/Dialect/IR/Ops.h"
#include "mlir/IR/AffineExpr.h"

namespace ampc {

/// A constant plus multiples of variables, quotients and remainders.
struct LinearForm {
  explicit LinearForm(mlir::AffineExpr expression);
  LinearForm() = default;

  void add(mlir::AffineExpr expression, int64_t factor);
  int64_t factorOf(mlir::AffineExpr term) const;

  int64_t constant = 0;
  llvm::SmallVector<std::pair<mlir::AffineExpr, int64_t>, 4> terms;
};

/// A position split around one dimension of a shape.
struct SplitIndex {
  mlir::AffineExpr outer, along, inner;
  int64_t innerSize;
};

class IndexSpace {
public:
  /// The least and the greatest value of each dimension.
  using Box = llvm::SmallVector<std::pair<int64_t, int64_t>, 2>;

  /// Dimension `i` runs from zero to below `extents[i]`.
  IndexSpace(mlir::MLIRContext *context, llvm::ArrayRef<int64_t> extents)
      : context(context), extents(extents), box(whole()) {}

  Box whole() const;
  /// A box around the points of this one where `index` is in `[from, below)`.
  Box where(mlir::AffineExpr index, std::optional<int64_t> from,
            std::optional<int64_t> below) const;
  /// From now on, results hold only for the points of `points`.
  void assume(Box points) { box = std::move(points); }

  mlir::AffineExpr dim(unsigned position) const;
  mlir::AffineExpr addSymbol(int64_t extent);
  /// The row-major position of the current point.
  mlir::AffineExpr flat() const;

  std::pair<mlir::AffineExpr, mlir::AffineExpr>
  divide(mlir::AffineExpr dividend, int64_t divisor) const;
  /// The least and the greatest value.
  std::pair<int64_t, int64_t> range(mlir::AffineExpr expression) const;

  SplitIndex split(mlir::AffineExpr index, llvm::ArrayRef<int64_t> shape,
                   int64_t dim) const;
  /// The position `along` a dimension of `length`, with the rest as in `split`.
  mlir::AffineExpr join(const SplitIndex &split, mlir::AffineExpr along,
                        int64_t length) const;

  /// Where the source of a view holds the element at `index` of its result.
  mlir::AffineExpr throughView(mlir::Operation *view,
                               mlir::AffineExpr index) const;

private:
  mlir::AffineExpr build(LinearForm form) const;
  mlir::AffineExpr simplify(mlir::AffineExpr expression) const;
  std::pair<mlir::AffineExpr, mlir::AffineExpr>
  divideRest(const LinearForm &rest, int64_t divisor) const;
  llvm::SmallVector<mlir::AffineExpr>
  coordinates(mlir::AffineExpr index, llvm::ArrayRef<int64_t> shape) const;

  mlir::MLIRContext *context;
  llvm::SmallVector<int64_t, 4> extents, symbolExtents;
  Box box;
};

/// Whether each element of the op's result is one fixed element of its source.
inline bool isView(mlir::Operation *op) {
  return llvm::isa_and_present<ReshapeOp, TransposeOp, BroadcastOp, SliceOp>(
      op);
}

/// The value at the start of a chain of views.
inline mlir::Value stripViews(mlir::Value value) {
  while (isView(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

} // namespace ampc

#endif // AMPC_ANALYSIS_INDEXSPACE_H
