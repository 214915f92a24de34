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
  /// With a `runLength`, that of vectors which start afresh in each run.
  LanePattern patternOf(const Indexing &indexing, int64_t width,
                        std::optional<int64_t> runLength = {}) const;

  mlir::Block &body;
  /// Empty if the launch gives them.
  std::optional<int64_t> columns;
  /// The columns, or else their bound. Empty for a flat kernel, which has none.
  std::optional<int64_t> mostColumns;
  /// Divides bounded columns. `columnUnits` is the quotient, as an argument.
  int64_t columnMultiple = 1;
  mlir::Value columnUnits;
  llvm::SmallVector<Phase> phases;
  /// The writes that happen once for a row, after its last phase.
  llvm::SmallVector<mlir::Operation *> rowWrites;
  /// The writes of a constant beside a row that the kernel writes too. They
  /// fall to the worker that has the row's first column.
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
