// What every schedule needs to know about a kernel's body.

#ifndef AMPC_CODEGEN_COMMON_ANALYSIS_H
#define AMPC_CODEGEN_COMMON_ANALYSIS_H

#include "Common/Index.h"
#include "ampc/Dialect/IR/Ops.h"

namespace ampc::codegen {

/// How often an op has to run.
enum class Level { Kernel, Row, Element };

/// The index of an amp.get, amp.put, amp.add_to or amp.position.
struct Indexing {
  mlir::AffineExpr index;
  mlir::ValueRange symbols;
};
std::optional<Indexing> indexingOf(mlir::Operation *op);

/// One sweep over the columns of a row. It may use the reductions of all the
/// phases before it.
struct Phase {
  llvm::SmallVector<RowReduceOp> reductions;
  /// Each amp.put and amp.add_to that depends on the column.
  llvm::SmallVector<mlir::Operation *> writes;
  llvm::SmallVector<ColumnSumOp> columnSums;

  /// The values that those ops consume.
  llvm::SmallVector<mlir::Value> roots;

  bool isEmpty() const {
    return reductions.empty() && writes.empty() && columnSums.empty();
  }
};

class KernelAnalysis {
public:
  explicit KernelAnalysis(KernelOp kernel);

  Level levelOf(mlir::Value value) const { return facts.lookup(value).level; }
  /// How many phases must end before the value can be computed.
  unsigned phaseOf(mlir::Value value) const {
    return facts.lookup(value).phase;
  }
  /// How the index varies across a vector's lanes. With a `runLength`, vectors
  /// start afresh in each run of that many columns.
  LanePattern patternOf(const Indexing &indexing, int64_t width,
                        std::optional<int64_t> runLength = {}) const;

  mlir::Block &body;
  /// The number of columns. Empty if each launch passes its own.
  std::optional<int64_t> columns;
  /// The number of columns, or its upper bound if it varies. Empty for a flat
  /// kernel, which has no bound.
  std::optional<int64_t> mostColumns;
  /// If the number of columns varies within a bound, it is `columnMultiple`
  /// times the scalar argument `columnUnits`.
  int64_t columnMultiple = 1;
  mlir::Value columnUnits;
  llvm::SmallVector<Phase> phases;
  /// The writes that happen once for a row, after its last phase.
  llvm::SmallVector<mlir::Operation *> rowWrites;
  /// The writes of constant padding after a row that the kernel also writes.
  /// The worker that has the row's first column makes them.
  llvm::SmallVector<mlir::Operation *> paddings;
  /// Each amp.get, amp.put and amp.add_to that depends on the column.
  llvm::SmallVector<std::pair<mlir::Type, Indexing>> accesses;

  bool takesScalars = false, reducesRows = false, sumsColumns = false;
  /// Whether rows must run in order, because of an amp.add_to.
  bool ordersRows = false;
  /// Whether a row's columns may not be shared among independent workers.
  bool needsWholeRows() const { return reducesRows || !rowWrites.empty(); }

private:
  struct Facts {
    Level level = Level::Kernel;
    unsigned phase = 0;
  };
  Facts inferFacts(mlir::Operation &op) const;
  Phase &consume(mlir::Operation &op, unsigned phase);

  llvm::DenseMap<mlir::Value, Facts> facts;
};

} // namespace ampc::codegen

#endif // AMPC_CODEGEN_COMMON_ANALYSIS_H
