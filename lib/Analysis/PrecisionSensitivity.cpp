#include "ampc/Analysis/PrecisionSensitivity.h"

#include "ampc/Analysis/IndexSpace.h"
#include "mlir/Analysis/DataFlow/DeadCodeAnalysis.h"
#include "mlir/Analysis/DataFlow/SparseAnalysis.h"

using namespace mlir;
using namespace ampc;

/// Enough for a distance written as `a² + b² - 2ab + eps`, and too few to run
/// down a residual stream.
static constexpr int kMostSums = 3;
/// A value that stays this far from zero is safe under a log or as a divisor.
static constexpr double kSafeClearance = 1.0 / 64;

Sensitivity Sensitivity::join(const Sensitivity &lhs, const Sensitivity &rhs) {
  Sensitivity sensitivity = lhs;
  if (rhs.gain > lhs.gain) {
    sensitivity.periodic = rhs.periodic;
    sensitivity.gain = rhs.gain;
  }
  if (rhs.singular && (!lhs.singular || rhs.sumsLeft > lhs.sumsLeft)) {
    sensitivity.singular = rhs.singular;
    sensitivity.sumsLeft = rhs.sumsLeft;
  }
  if (!lhs.norm)
    sensitivity.norm = rhs.norm;
  return sensitivity;
}

void Sensitivity::print(raw_ostream &out) const {
  for (Operation *cause : {periodic, singular, norm})
    if (cause)
      out << cause->getName() << ' ';
}

/// What the op itself asks of an operand.
static Sensitivity raisedBy(OpOperand &operand, const Ranges &ranges) {
  Operation *op = operand.getOwner();
  if (isa<math::SinOp, math::CosOp, math::FloorOp, math::CeilOp, math::TruncOp>(
          op))
    return {.periodic = op, .gain = 1};
  Range range = ranges.of(operand.get());
  bool isFirst = operand.getOperandNumber() == 0;
  bool isSingular = isa<math::LogOp, math::SqrtOp, math::RsqrtOp>(op) ||
                    (isa<arith::DivFOp>(op) && !isFirst) ||
                    (isa<math::PowFOp>(op) && isFirst &&
                     ranges.of(op->getOperand(1)).high < 1);
  if (isSingular && range.clearance() < kSafeClearance)
    return {.singular = op, .sumsLeft = kMostSums};
  return {};
}

/// Whether it is the same along some dimension, as a bias or an epsilon is.
static bool isOffset(Value term, const Ranges &ranges) {
  return term.getDefiningOp<BroadcastOp>() || ranges.of(term).isExact();
}

/// What an operand inherits from the sensitivity of the op's result.
static Sensitivity inheritedBy(OpOperand &operand, Sensitivity sensitivity,
                               const Ranges &ranges) {
  Operation *op = operand.getOwner();
  bool isFirst = operand.getOperandNumber() == 0;
  Value other = op->getOperand(isFirst ? op->getNumOperands() - 1 : 0);
  if (ranges.of(op->getResult(0)).clearance() >= kSafeClearance)
    sensitivity = {.periodic = sensitivity.periodic, .gain = sensitivity.gain};

  if (isa<arith::AddFOp, arith::SubFOp>(op)) {
    if (sensitivity.sumsLeft-- == 0)
      sensitivity.singular = nullptr;
    sensitivity.sumsLeft = std::max(sensitivity.sumsLeft, 0);
    // A sum of activations is seldom all tiny.
    if (!isOffset(other, ranges))
      sensitivity.norm = nullptr;
    return sensitivity;
  }
  if (isa<math::AbsFOp>(op))
    return {.periodic = sensitivity.periodic,
            .gain = sensitivity.gain,
            .norm =
                sensitivity.singular ? sensitivity.singular : sensitivity.norm};
  if (isa<VarianceOp>(op) || (isa<arith::MulFOp>(op) && other == operand.get()))
    return {.norm =
                sensitivity.singular ? sensitivity.singular : sensitivity.norm};
  if (isa<arith::MulFOp>(op) || (isa<arith::DivFOp>(op) && isFirst)) {
    Range factor = ranges.of(other);
    sensitivity.gain *=
        (isa<arith::MulFOp>(op) ? factor : reciprocal(factor)).typical;
    return sensitivity;
  }
  bool passesValuesOn =
      isView(op) ||
      isa<ConcatOp, GatherOp, ScatterAddOp, ScatterReduceOp, ReverseOp,
          ReflectPadOp, SortOp, DetachOp, DropoutOp, ReduceOp, ScanOp, MeanOp,
          MaxPoolOp, AvgPoolOp, arith::NegFOp, arith::SelectOp,
          arith::MaximumFOp, arith::MinimumFOp>(op);
  return passesValuesOn ? sensitivity : Sensitivity();
}

namespace {
struct SensitivityLattice : dataflow::Lattice<Sensitivity> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(SensitivityLattice)
  using Lattice::Lattice;
};

class SensitivityAnalysis
    : public dataflow::SparseBackwardDataFlowAnalysis<SensitivityLattice> {
public:
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(SensitivityAnalysis)

  SensitivityAnalysis(DataFlowSolver &solver, SymbolTableCollection &symbols,
                      const Ranges &ranges)
      : SparseBackwardDataFlowAnalysis(solver, symbols), ranges(ranges) {}

  LogicalResult
  visitOperation(Operation *op, ArrayRef<SensitivityLattice *> operands,
                 ArrayRef<const SensitivityLattice *> results) override {
    if (results.empty())
      return success();
    if (isa<CustomGradientOp>(op)) {
      for (auto [value, result] :
           llvm::zip(operands.take_back(results.size()), results))
        propagateIfChanged(value, value->meet(result->getValue()));
      return success();
    }
    for (auto [operand, lattice] : llvm::zip(op->getOpOperands(), operands)) {
      if (!isa<FloatType>(getElementTypeOrSelf(operand.get())))
        continue;
      Sensitivity inherited =
          inheritedBy(operand, results[0]->getValue(), ranges);
      propagateIfChanged(lattice, lattice->meet(Sensitivity::join(
                                      raisedBy(operand, ranges), inherited)));
    }
    return success();
  }

  // A step has no branches or calls, and its results ask for nothing.
  void visitBranchOperand(OpOperand &) override {}
  void visitCallOperand(OpOperand &) override {}
  void visitNonControlFlowArguments(RegionSuccessor &,
                                    ArrayRef<BlockArgument>) override {}
  void setToExitState(SensitivityLattice *) override {}

private:
  const Ranges &ranges;
};
} // namespace

PrecisionSensitivity::PrecisionSensitivity(func::FuncOp function,
                                           const Ranges &ranges) {
  solver.load<dataflow::DeadCodeAnalysis>();
  solver.load<SensitivityAnalysis>(symbols, ranges);
  // No visit fails.
  (void)solver.initializeAndRun(function);
}

Sensitivity PrecisionSensitivity::of(Value value) const {
  const auto *lattice = solver.lookupState<SensitivityLattice>(value);
  return lattice ? lattice->getValue() : Sensitivity();
}
