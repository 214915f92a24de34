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

Need Need::join(const Need &lhs, const Need &rhs) {
  Need need = lhs;
  if (rhs.gain > lhs.gain) {
    need.periodic = rhs.periodic;
    need.gain = rhs.gain;
  }
  if (rhs.singular && (!lhs.singular || rhs.sumsLeft > lhs.sumsLeft)) {
    need.singular = rhs.singular;
    need.sumsLeft = rhs.sumsLeft;
  }
  if (!lhs.norm)
    need.norm = rhs.norm;
  return need;
}

void Need::print(raw_ostream &out) const {
  for (Operation *cause : {periodic, singular, norm})
    if (cause)
      out << cause->getName() << ' ';
}

/// What the op itself asks of an operand.
static Need raisedBy(OpOperand &operand, const Ranges &ranges) {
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

/// What an operand inherits from the need of the op's result.
static Need inheritedBy(OpOperand &operand, Need need, const Ranges &ranges) {
  Operation *op = operand.getOwner();
  bool isFirst = operand.getOperandNumber() == 0;
  Value other = op->getOperand(isFirst ? op->getNumOperands() - 1 : 0);
  if (ranges.of(op->getResult(0)).clearance() >= kSafeClearance)
    need = {.periodic = need.periodic, .gain = need.gain};

  if (isa<arith::AddFOp, arith::SubFOp>(op)) {
    if (need.sumsLeft-- == 0)
      need.singular = nullptr;
    need.sumsLeft = std::max(need.sumsLeft, 0);
    // A sum of activations is seldom all tiny.
    if (!isOffset(other, ranges))
      need.norm = nullptr;
    return need;
  }
  if (isa<math::AbsFOp>(op))
    return {.periodic = need.periodic,
            .gain = need.gain,
            .norm = need.singular ? need.singular : need.norm};
  if (isa<VarianceOp>(op) || (isa<arith::MulFOp>(op) && other == operand.get()))
    return {.norm = need.singular ? need.singular : need.norm};
  if (isa<arith::MulFOp>(op) || (isa<arith::DivFOp>(op) && isFirst)) {
    Range factor = ranges.of(other);
    need.gain *= (isa<arith::MulFOp>(op) ? factor : reciprocal(factor)).typical;
    return need;
  }
  bool passesValuesOn =
      isView(op) ||
      isa<ConcatOp, GatherOp, ScatterAddOp, ReverseOp, ReflectPadOp, SortOp,
          DetachOp, DropoutOp, ReduceOp, ScanOp, MeanOp, MaxPoolOp, AvgPoolOp,
          arith::NegFOp, arith::SelectOp, arith::MaximumFOp, arith::MinimumFOp>(
          op);
  return passesValuesOn ? need : Need();
}

namespace {
struct NeedLattice : dataflow::Lattice<Need> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(NeedLattice)
  using Lattice::Lattice;
};

class NeedAnalysis
    : public dataflow::SparseBackwardDataFlowAnalysis<NeedLattice> {
public:
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(NeedAnalysis)

  NeedAnalysis(DataFlowSolver &solver, SymbolTableCollection &symbols,
               const Ranges &ranges)
      : SparseBackwardDataFlowAnalysis(solver, symbols), ranges(ranges) {}

  LogicalResult visitOperation(Operation *op, ArrayRef<NeedLattice *> operands,
                               ArrayRef<const NeedLattice *> results) override {
    if (results.empty())
      return success();
    for (auto [operand, lattice] : llvm::zip(op->getOpOperands(), operands)) {
      if (!isa<FloatType>(getElementTypeOrSelf(operand.get())))
        continue;
      Need inherited = inheritedBy(operand, results[0]->getValue(), ranges);
      propagateIfChanged(lattice, lattice->meet(Need::join(
                                      raisedBy(operand, ranges), inherited)));
    }
    return success();
  }

  // A step has no branches or calls, and its results ask for nothing.
  void visitBranchOperand(OpOperand &) override {}
  void visitCallOperand(OpOperand &) override {}
  void visitNonControlFlowArguments(RegionSuccessor &,
                                    ArrayRef<BlockArgument>) override {}
  void setToExitState(NeedLattice *) override {}

private:
  const Ranges &ranges;
};
} // namespace

Digits::Digits(func::FuncOp function, const Ranges &ranges) {
  solver.load<dataflow::DeadCodeAnalysis>();
  solver.load<NeedAnalysis>(symbols, ranges);
  // No visit fails.
  (void)solver.initializeAndRun(function);
}

Need Digits::neededBy(Value value) const {
  const auto *lattice = solver.lookupState<NeedLattice>(value);
  return lattice ? lattice->getValue() : Need();
}
