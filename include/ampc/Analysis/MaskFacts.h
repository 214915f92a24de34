// What can be told of a mask before the step runs, within a run of diagonals.
//
// Take `select(k <= q & real[b, k], 0, -inf)`. Where `k - q` is at least 1, the
// comparison is false, so the mask is -inf whatever the batch holds. Where it
// is at most 0, the comparison is true, and the mask varies only with b and k.

#ifndef AMPC_ANALYSIS_MASKFACTS_H
#define AMPC_ANALYSIS_MASKFACTS_H

#include "ampc/Analysis/IndexSpace.h"
#include "ampc/Dialect/Builders/TensorBuilder.h"

#include <bitset>

namespace ampc {

/// The dimensions of scores and masks.
enum ScoreDim { kBatchDim, kHeadDim, kQueryDim, kKeyDim };

inline constexpr double kHidden = -std::numeric_limits<double>::infinity();

/// Of the elements that some points of a mask are computed from.
struct Facts {
  static Facts exactly(double number);
  bool isConstant() const { return low == high; }

  /// The bounds. A value that may be NaN has none.
  double low = kHidden, high = -kHidden;
  /// The lower bound of all but -inf.
  double finiteLow = kHidden;
  /// The value as a function of the point, if it is an integer known so.
  mlir::AffineExpr formula = {};
  /// The `ScoreDim`s along which it may vary.
  std::bitset<4> varies = {};
};

class MaskFacts {
public:
  /// `mask` is [..., query, key], of any type.
  explicit MaskFacts(mlir::Value mask);

  /// Of the points where the key's position less the query's is in this range.
  Facts within(int64_t first, int64_t last);
  Facts overall() { return within(1 - queries, keys - 1); }

  /// The mask without the parts that are constant in that range.
  Tensor simplifyWithin(int64_t first, int64_t last, TensorBuilder &b);

  const int64_t queries, keys;

private:
  /// A tensor, and the row-major position in it that the point reads.
  using Read = std::pair<mlir::Value, mlir::AffineExpr>;

  Facts of(Read read);
  Facts infer(Read read);
  Facts ofFormula(mlir::AffineExpr formula) const;
  Facts ofConstant(mlir::DenseElementsAttr elements, Read read);
  Facts ofElementwise(mlir::Operation *op, llvm::ArrayRef<Facts> in) const;
  Facts difference(const Facts &lhs, const Facts &rhs) const;
  mlir::Value simplify(Read read, TensorBuilder &b,
                       llvm::DenseMap<Read, mlir::Value> &simplified);

  mlir::Value mask;
  IndexSpace space;
  int64_t firstDiagonal = 0, lastDiagonal = 0;
  int depth = 0;
  /// For the current range.
  llvm::DenseMap<Read, Facts> known;
  /// Of each diagonal of a constant, from the bottom left corner.
  llvm::DenseMap<Read, std::vector<Facts>> diagonals;
};

} // namespace ampc

#endif // AMPC_ANALYSIS_MASKFACTS_H
