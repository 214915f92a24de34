#include "Common/Analysis.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace ampc::codegen {

std::optional<Indexing> indexingOf(Operation *op) {
  return TypeSwitch<Operation *, std::optional<Indexing>>(op)
      .Case<GetOp, PutOp, AddToOp, PositionOp>([](auto indexed) {
        return Indexing{indexed.getIndex().getResult(0), indexed.getSymbols()};
      })
      .Default([](Operation *) { return std::nullopt; });
}

static bool isPadding(Operation &op) {
  auto put = dyn_cast<PutOp>(op);
  auto writesColumns = [](Operation *user) {
    return isa<PutOp>(user) && indexingOf(user)->index.isFunctionOfDim(kColumn);
  };
  return put && put.getValue().getDefiningOp<arith::ConstantOp>() &&
         llvm::any_of(put.getBuffer().getUsers(), writesColumns);
}

KernelAnalysis::KernelAnalysis(KernelOp kernel)
    : body(kernel.getRegion().front()), columns(kernel.getColumns()),
      mostColumns(columns), takesScalars(!kernel.getScalars().empty()) {
  if (kernel.getMostColumns()) {
    mostColumns = kernel.getMostColumns();
    columnMultiple = int64_t(kernel.getColumnMultiple());
    columnUnits = kernel.getScalars().front();
  }
  for (Operation &op : body) {
    Facts found = inferFacts(op);
    bool perElement = found.level == Level::Element;
    if (auto reduction = dyn_cast<RowReduceOp>(op)) {
      reducesRows = true;
      consume(op, found.phase).reductions.push_back(reduction);
      found = {Level::Row, found.phase + 1};
    } else if (auto sum = dyn_cast<ColumnSumOp>(op)) {
      sumsColumns = true;
      consume(op, found.phase).columnSums.push_back(sum);
    } else if (!perElement && isPadding(op)) {
      paddings.push_back(&op);
    } else if (isa<PutOp, AddToOp>(op)) {
      // A write may happen in an early phase, since a kernel with several
      // phases never writes a buffer that it also reads.
      ordersRows |= isa<AddToOp>(op);
      (perElement ? consume(op, found.phase).writes : rowWrites).push_back(&op);
    }
    if (perElement && isa<GetOp, PutOp, AddToOp>(op))
      accesses.emplace_back(getElementTypeOrSelf(op.getOperand(0)),
                            *indexingOf(&op));
    for (Value result : op.getResults())
      facts[result] = found;
  }
}

KernelAnalysis::Facts KernelAnalysis::inferFacts(Operation &op) const {
  Facts found;
  if (std::optional<Indexing> indexing = indexingOf(&op)) {
    if (indexing->index.isFunctionOfDim(kColumn))
      found.level = Level::Element;
    else if (indexing->index.isFunctionOfDim(kRow))
      found.level = Level::Row;
  }
  for (Value operand : op.getOperands()) {
    found.level = std::max(found.level, levelOf(operand));
    found.phase = std::max(found.phase, phaseOf(operand));
  }
  return found;
}

Phase &KernelAnalysis::consume(Operation &op, unsigned phase) {
  if (phases.size() <= phase)
    phases.resize(phase + 1);
  for (Value operand : op.getOperands())
    if (operand.getDefiningOp())
      phases[phase].roots.push_back(operand);
  return phases[phase];
}

LanePattern KernelAnalysis::patternOf(const Indexing &indexing, int64_t width,
                                      std::optional<int64_t> runLength) const {
  AffineExpr index = indexing.index;
  unsigned run = indexing.symbols.size();
  if (runLength)
    index = indexInRun(index, getAffineSymbolExpr(run, index.getContext()),
                       *runLength);
  return codegen::patternOf(index, width, [&](unsigned symbol) {
    return symbol != run && levelOf(indexing.symbols[symbol]) == Level::Element;
  });
}

} // namespace ampc::codegen
