// Which values need more digits than 16 bits have, from the ops that magnify an
// error backwards. A need ends at a matrix op and at a bounded function.

#ifndef AMPC_ANALYSIS_PRECISIONSENSITIVITY_H
#define AMPC_ANALYSIS_PRECISIONSENSITIVITY_H

#include "ampc/Analysis/Ranges.h"

namespace ampc {

/// Each kind of need has the op that it comes from, or null if there is none.
struct Sensitivity {
  /// A sine, a cosine or a floor, which turns on its argument's last digits. A
  /// change of one in the value moves that argument by about `gain`.
  mlir::Operation *periodic = nullptr;
  double gain = 0;
  /// A logarithm, a root or a division, to which the smallest values matter
  /// most. The need goes back through `sumsLeft` more sums.
  mlir::Operation *singular = nullptr;
  int sumsLeft = 0;
  /// Such an op of a sum of squares or magnitudes. Nothing cancels in that, so
  /// only underflow does harm.
  mlir::Operation *norm = nullptr;

  static Sensitivity join(const Sensitivity &lhs, const Sensitivity &rhs);
  static Sensitivity meet(const Sensitivity &lhs, const Sensitivity &rhs) {
    return join(lhs, rhs);
  }
  bool operator==(const Sensitivity &) const = default;
  void print(llvm::raw_ostream &out) const;
};

class PrecisionSensitivity {
public:
  PrecisionSensitivity(mlir::func::FuncOp function, const Ranges &ranges);

  Sensitivity of(mlir::Value value) const;

private:
  mlir::SymbolTableCollection symbols;
  mlir::DataFlowSolver solver;
};

} // namespace ampc

#endif // AMPC_ANALYSIS_PRECISIONSENSITIVITY_H
