#include "CPU/RowBuffers.h"

using namespace mlir;

namespace ampc::codegen {

/// The most stack for row buffers. It holds a row of 65536 floats, and fits a
/// second-level cache and any usual stack.
static constexpr int64_t kStackBytes = int64_t(256) << 10;
/// The cost of a store and a load, in simple vector instructions.
static constexpr int64_t kCostOfKeeping = 6;

static int64_t costOf(Operation *op) {
  bool isSlow =
      isa<arith::DivFOp, arith::DivSIOp, arith::FloorDivSIOp, arith::RemSIOp>(
          op) ||
      isa<math::MathDialect>(op->getDialect());
  return isSlow && !isa<math::AbsFOp, math::AbsIOp>(op) ? 16 : 1;
}

namespace {
class Chooser {
public:
  explicit Chooser(const KernelAnalysis &analysis) : analysis(analysis) {}

  llvm::MapVector<Value, size_t> run() {
    for (auto [number, phase] : llvm::enumerate(analysis.phases)) {
      DenseSet<Value> seen;
      for (Value root : phase.roots)
        visit(root, number, seen);
    }
    return kept;
  }

private:
  /// Walks back from a use, and stops at the last costly value that an earlier
  /// phase computed.
  void visit(Value value, size_t phase, DenseSet<Value> &seen) {
    if (!isPerElement(value) || !seen.insert(value).second ||
        kept.contains(value))
      return;
    size_t first = firstPhase.try_emplace(value, phase).first->second;
    if (first < phase && tryToKeep(value, first))
      return;
    for (Value operand : value.getDefiningOp()->getOperands())
      visit(operand, phase, seen);
  }

  bool tryToKeep(Value value, size_t phase) {
    // Booleans have no vector layout in memory.
    int64_t bytes = value.getType().getIntOrFloatBitWidth() / 8 *
                    analysis.mostColumns.value_or(0);
    DenseSet<Value> counted;
    if (bytes == 0 || bytes > freeBytes ||
        recomputationCost(value, counted) <= kCostOfKeeping)
      return false;
    freeBytes -= bytes;
    kept[value] = phase;
    return true;
  }

  int64_t recomputationCost(Value value, DenseSet<Value> &counted) const {
    if (!isPerElement(value) || !counted.insert(value).second)
      return 0;
    if (kept.contains(value))
      return 1;
    int64_t cost = costOf(value.getDefiningOp());
    for (Value operand : value.getDefiningOp()->getOperands())
      cost += recomputationCost(operand, counted);
    return cost;
  }

  bool isPerElement(Value value) const {
    return analysis.levelOf(value) == Level::Element;
  }

  const KernelAnalysis &analysis;
  int64_t freeBytes = kStackBytes;
  DenseMap<Value, size_t> firstPhase;
  llvm::MapVector<Value, size_t> kept;
};
} // namespace

llvm::MapVector<Value, size_t>
chooseRowBuffers(const KernelAnalysis &analysis) {
  return Chooser(analysis).run();
}

} // namespace ampc::codegen
