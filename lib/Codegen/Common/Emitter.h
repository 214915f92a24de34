// Emits a kernel's body for the points that a schedule chooses.

#ifndef AMPC_CODEGEN_COMMON_EMITTER_H
#define AMPC_CODEGEN_COMMON_EMITTER_H

#include "Common/Analysis.h"
#include "Common/Memory.h"

namespace ampc::codegen {

/// The values of a body for a whole launch, for one row, or for one vector of
/// columns. Each is emitted on its first use, at the builder's insertion point,
/// and an inner emitter starts with the values of the one it came from.
class Emitter {
public:
  /// `arguments` are the buffers and then the scalars. `alignment` divides the
  /// address of every buffer.
  Emitter(CodeBuilder &builder, const KernelAnalysis &analysis,
          mlir::ValueRange arguments, int64_t alignment);

  /// Where `active` is false, no memory is touched and nothing is accumulated.
  /// It may be null. If it is a vector, its first lane is true.
  Emitter atRow(Term row, Term active = {}) const;
  /// An emitter whose columns count from the start of run number `run`, each
  /// run having `length` columns.
  Emitter atRun(Term run, int64_t length) const;
  Emitter atColumns(Term column, int64_t width, Term active = {}) const;

  const Points &getPoints() const { return points; }

  /// Emits every value of this level that is known after `phases` phases.
  void hoist(size_t phases);
  /// Evaluates an index at these points.
  Index indexAt(mlir::AffineExpr index, mlir::ValueRange symbols);
  /// The value at these points, which is emitted on first use. A scalar stands
  /// for the same number in every lane.
  Term get(mlir::Value value);
  void bind(mlir::Value value, Term term) { values[value] = term; }
  /// Takes over the values that `outer` has emitted since this emitter was made
  /// from it.
  void inherit(const Emitter &outer) { values.insert_range(outer.values); }

  /// Emits all of a phase's reads. A buffer may be updated in place, so this
  /// comes before any write.
  void compute(const Phase &phase);
  /// Emits an amp.put or amp.add_to.
  void write(mlir::Operation *op);
  /// Adds these points to a partial result, which is a scalar or has a lane for
  /// each. A scalar needs a scalar `active`.
  Term accumulate(RowReduceOp reduction, Term partial);
  /// Adds these points to a partial result of each of a phase's reductions.
  Terms accumulate(const Phase &phase, Terms partials);
  /// Adds these points to a partial column sum.
  Term accumulate(ColumnSumOp sum, Term partial);
  /// Sets a block's column sum to `value`, added to the old sum where the
  /// scalar `continues` is present and true.
  void storeColumnSum(ColumnSumOp sum, Term block, Term value,
                      Term continues = {});

  /// Accesses a buffer that has one element for each column.
  Term loadColumns(const Buffer &buffer);
  void storeColumns(const Buffer &buffer, Term value);

private:
  Term emit(mlir::Operation *op);
  Term emitGet(GetOp get);
  Term emitFromPosition(mlir::Operation *op);
  Term emitTruncatedShift(mlir::Operation *op);
  Term shareInGroups(mlir::Value value, Term groups);
  Term emitLowBits(mlir::Operation *op);
  Term emitLaneMatch(mlir::Operation *op);
  std::optional<Index> contiguousLanes(mlir::Value truncated);
  Term emitMulAdd(mlir::Operation *op);
  Term emitLanewise(mlir::Operation *op);
  Index indexOf(mlir::Operation *op);
  Index columnIndex() const;
  Buffer bufferOf(mlir::Value argument) const;
  Term ifActive(Term updated, Term old) const;

  CodeBuilder *builder;
  const KernelAnalysis *analysis;
  int64_t alignment;
  Level level = Level::Kernel;
  Points points;
  Term active;
  llvm::DenseMap<mlir::Value, Term> values;
  /// The compact form of each value that groups of neighbouring lanes share,
  /// with one lane for each group.
  llvm::DenseMap<mlir::Value, Term> byGroup;
};

} // namespace ampc::codegen

#endif // AMPC_CODEGEN_COMMON_EMITTER_H
