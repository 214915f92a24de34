#include "ampc/Analysis/Ranges.h"

#include "ampc/Dialect/IR/Names.h"
#include "mlir/Analysis/DataFlow/DeadCodeAnalysis.h"
#include "mlir/Analysis/DataFlow/SparseAnalysis.h"

using namespace mlir;
using namespace ampc;

Range ampc::declaredRange(Value value) {
  auto argument = dyn_cast<BlockArgument>(value);
  auto function = dyn_cast<func::FuncOp>(value.getParentBlock()->getParentOp());
  auto numbers = argument && function
                     ? function.getArgAttrOfType<DenseF64ArrayAttr>(
                           argument.getArgNumber(), names::kRange)
                     : nullptr;
  return numbers && numbers.size() == 4
             ? Range{numbers[0], numbers[1], numbers[2], numbers[3]}
             : Range();
}

namespace {
/// Empty until the solver reaches the value.
struct Known {
  static Known join(const Known &lhs, const Known &rhs) {
    if (lhs.range && rhs.range)
      return {either(*lhs.range, *rhs.range)};
    return lhs.range ? lhs : rhs;
  }
  bool operator==(const Known &) const = default;
  void print(raw_ostream &out) const {
    if (range)
      out << '[' << range->low << ", " << range->high << ']';
  }

  std::optional<Range> range;
};

struct RangeLattice : dataflow::Lattice<Known> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(RangeLattice)
  using Lattice::Lattice;
};

struct RangeAnalysis : dataflow::SparseForwardDataFlowAnalysis<RangeLattice> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(RangeAnalysis)
  using SparseForwardDataFlowAnalysis::SparseForwardDataFlowAnalysis;

  LogicalResult visitOperation(Operation *op,
                               ArrayRef<const RangeLattice *> operands,
                               ArrayRef<RangeLattice *> results) override {
    SmallVector<Range> ranges;
    for (const RangeLattice *operand : operands) {
      const std::optional<Range> &range = operand->getValue().range;
      if (!range)
        return success();
      ranges.push_back(*range);
    }
    if (isa<CustomGradientOp>(op)) {
      for (auto [result, range] :
           llvm::zip(results, ArrayRef(ranges).take_back(results.size())))
        propagateIfChanged(result, result->join(Known{range}));
      return success();
    }
    if (auto rule = dyn_cast<Bounded>(op)) {
      RangeLattice *first = results.consume_front();
      propagateIfChanged(first, first->join(Known{rule.inferRange(ranges)}));
    }
    setAllToEntryStates(results);
    return success();
  }

  void setToEntryState(RangeLattice *lattice) override {
    propagateIfChanged(
        lattice, lattice->join(Known{declaredRange(lattice->getAnchor())}));
  }
};
} // namespace

Ranges::Ranges(func::FuncOp function) {
  solver.load<dataflow::DeadCodeAnalysis>();
  solver.load<RangeAnalysis>();
  // No visit fails.
  (void)solver.initializeAndRun(function);
}

Range Ranges::of(Value value) const {
  const auto *lattice = solver.lookupState<RangeLattice>(value);
  return lattice ? lattice->getValue().range.value_or(Range()) : Range();
}
