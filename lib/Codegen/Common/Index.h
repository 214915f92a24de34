// How an index varies across the lanes of a vector of adjacent columns, and the
// cheapest arithmetic that computes it.

#ifndef AMPC_CODEGEN_COMMON_INDEX_H
#define AMPC_CODEGEN_COMMON_INDEX_H

#include "Common/Term.h"
#include "mlir/IR/AffineExpr.h"

#include <optional>

namespace ampc::codegen {

/// The dimensions of an index map.
inline constexpr unsigned kRow = 0, kColumn = 1;

struct LanePattern {
  /// The step from one lane to the next, if it is a constant.
  std::optional<int64_t> stride;
  /// A number that is known to divide the first lane's index.
  int64_t divisor = 1;

  bool isUniform() const { return stride == 0; }
  bool isContiguous() const { return stride == 1; }
  /// Whether no lane but the first can be a multiple of `size`, so that all
  /// lanes have one quotient by it, and lie on one side of it.
  bool staysBetweenMultiplesOf(int64_t size, int64_t width) const;
};

/// The pattern over `width` columns, the first of which is a multiple of
/// `width`. `varies` says whether a symbol may differ between lanes.
LanePattern patternOf(mlir::AffineExpr index, int64_t width,
                      llvm::function_ref<bool(unsigned)> varies);

/// A scalar i64, plus an offset for each lane.
struct Index {
  LanePattern pattern;
  int64_t width = 1;
  Term base;
  /// Null if the pattern has a stride. They are i32 if `reach` allows it.
  Term irregularOffsets;
  /// A bound on the magnitude of the offsets.
  double reach = 0;

  Term offsets() const;
  /// The index in each lane, wrapped to an integer type.
  Term lanes(mlir::Type element) const;
};

/// The same index for a row that is cut into runs of `length` columns. `run`
/// is the run's number, and the column counts within the run.
mlir::AffineExpr indexInRun(mlir::AffineExpr index, mlir::AffineExpr run,
                            int64_t length);

/// A row, and `width` columns from a multiple of `width`.
struct Points {
  Term row, column;
  int64_t width = 1;
  /// If there is a run, the column counts from its start.
  Term run = {};
  int64_t runLength = 0;
};

Index emitIndex(CodeBuilder &builder, mlir::AffineExpr index,
                const Points &points, llvm::ArrayRef<Term> symbols);

} // namespace ampc::codegen

#endif // AMPC_CODEGEN_COMMON_INDEX_H
