// Where a kernel's expressions read, as functions of its row and column.

#ifndef AMPC_LIB_TRANSFORMS_FUSION_INDEXING_H
#define AMPC_LIB_TRANSFORMS_FUSION_INDEXING_H

#include "StoredValues.h"
#include "ampc/Analysis/IndexSpace.h"

namespace ampc {

struct Grid {
  int64_t rows = 1, columns = 1;

  int64_t points() const { return rows * columns; }
  bool operator==(const Grid &) const = default;
};

/// The grid that a reduction, a join or a scatter needs. Any other root fits
/// every grid with a point, or a row, for each of its elements.
std::optional<Grid> requiredGrid(mlir::Value root);

/// If `root` only appends a few constant columns to each of the grid's rows, to
/// align them for a library, returns the value that it pads. Otherwise null.
mlir::Value unpadded(mlir::Value root, Grid grid);

class GridSpace : public IndexSpace {
public:
  GridSpace(mlir::MLIRContext *context, Grid grid)
      : IndexSpace(context, {grid.rows, grid.columns}), grid(grid) {}

  /// The row-major position in `root` that the current grid point computes.
  mlir::AffineExpr positionOf(mlir::Value root) const;

  /// A scatter's rows run along its dimension, and its columns over the rest.
  SplitIndex scatterPoint(Scatter scatter) const;

  /// The position at which the op that makes `root` is evaluated: of its
  /// operands if it requires a grid, and of its result otherwise.
  mlir::AffineExpr startOf(mlir::Value root) const;

  /// A piece of a concatenation that a position may fall in.
  struct Piece {
    mlir::Value value;
    mlir::AffineExpr index;
    /// The bounds of the piece along the concatenated dimension, where the
    /// kernel has to test them.
    std::optional<int64_t> from, below;
  };
  llvm::SmallVector<Piece> piecesAt(ConcatOp concat,
                                    const SplitIndex &point) const;

  const Grid grid;
};

/// What a kernel would read, and at which indices, to compute some roots on a
/// grid. Grouping uses it to judge a kernel before building one.
class Footprint {
public:
  Footprint(const StoredValues &stored, llvm::ArrayRef<mlir::Value> roots,
            Grid grid);

  GridSpace space;
  llvm::SmallVector<std::pair<mlir::Value, mlir::AffineExpr>> reads;
  /// Indices that the kernel needs as numbers: for an iota, or to choose a
  /// piece of a concatenation.
  llvm::SmallVector<mlir::AffineExpr> positions;
  /// The results of the ops that take an index apart into dimensions.
  llvm::SmallVector<mlir::Value> reindexed;

private:
  void visit(mlir::Value value, mlir::AffineExpr index);
  void expand(mlir::Operation *op, mlir::AffineExpr index);

  const StoredValues &stored;
  llvm::DenseSet<std::pair<mlir::Value, mlir::AffineExpr>> visited;
};

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_FUSION_INDEXING_H
