// The GPU schedule for every kernel but a scatter of whole rows. Layout.cpp
// chooses how threads cover the rows and columns, and this file emits the
// loops.
//
// Take a softmax over 4096 rows of 1024 f32. Its layout has vectors of width 4,
// blocks of 64 by 4 threads, and 4 held vectors. So a block takes 4 rows at a
// time, and the 64 threads (two warps) that have the same y share a row. Thread
// x holds the 4 columns from 4x on, and those 256, 512 and 768 further:
//
//   for (row = 4 * blockIdx.y + y; row < rows; row += 4 * gridDim.y) {
//     v[0..3] = four 16-byte loads                       // startRow
//     m = reduceAlongX(max of this thread's v)           // phase 0
//     e[0..3] = exp(v - m)                               // phase 1
//     s = reduceAlongX(sum of this thread's e)
//     four 16-byte stores of e * (1 / s)                 // phase 2
//   }
//
// `reduceAlongX` shuffles within each warp, and joins the two warps through
// shared memory. The row is read once, since `v` and `e` stay in registers. A
// row of 50,257 columns cannot be held so, and `sweepLongRow` reads it again
// for each sweep. Without a reduction, columns are also split between blocks.
//
// Any loop around a shuffle or a barrier has the same bounds in every thread of
// a block. A thread past the last row stays in the loop, inactive.

#include "CUDA/RunningSum.h"
#include "CUDA/Schedules.h"
#include "CUDA/Tiles.h"
#include "Common/Reduction.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;

namespace ampc::codegen {
namespace {

class GridSchedule {
public:
  GridSchedule(const KernelAnalysis &analysis, const ThreadLayout &layout,
               Collectives &threads, const LaunchView &view)
      : builder(view.rows.builder()), analysis(analysis), layout(layout),
        threads(threads), view(view), tiles(layout, threads),
        launch(builder, analysis, view.arguments, kAccessBytes),
        span(layout.threadsX * layout.width),
        splitsColumns(layout.shares.columnShare != 0),
        blockColumn(splitsColumns ? view.blockX * span : number(0)),
        columnStep(splitsColumns ? view.gridX * span : number(span)) {}

  void emit() {
    // When each thread works alone, one that has no row must read nothing:
    // another thread may be updating the same memory in place.
    bool worksAlone = layout.threadsX == 1 && !analysis.sumsColumns;
    emitIf(worksAlone
               ? view.blockY * layout.rowsAtOnce() + threads.y < view.rows
               : Term(),
           [&] { emitColumns(); });
  }

private:
  /// The values of one row, and of this thread's vectors in it.
  using Row = std::pair<Emitter, SmallVector<Emitter, 0>>;

  void emitColumns() {
    launch.hoist(0);
    if (!layout.heldVectors || !splitsColumns)
      return emitAllRows();
    emitLoop(blockColumn, view.columns, columnStep, [&](Term first) {
      blockColumn = first;
      emitAllRows();
    });
  }

  Term number(int64_t value) { return Term::integer(builder, value); }

  void emitAllRows() {
    if (!analysis.sumsColumns) {
      emitRows(view.blockY * layout.rowsAtOnce(), view.rows,
               view.gridY * layout.rowsAtOnce(), {});
      return;
    }
    Term blocks = (view.rows + view.blockRows - 1) / view.blockRows;
    emitLoop(view.blockY, blocks, view.gridY, [&](Term index) {
      block = index;
      emitRowBlock();
    });
  }

  void emitRowBlock() {
    SmallVector<ColumnSumOp> sums;
    for (const Phase &phase : analysis.phases)
      llvm::append_range(sums, phase.columnSums);
    Term begin = block * view.blockRows;
    Term end = (begin + view.blockRows).apply<arith::MinSIOp>(view.rows);
    SmallVector<Emitter, 0> held =
        holdVectors(launch.atRow(begin, threads.y.equals(0)));
    Terms partials;
    for ([[maybe_unused]] ColumnSumOp sum : sums)
      for (Emitter &vector : held)
        partials.push_back(Term::constant(builder, builder.getF32Type(), 0)
                               .spread(vector.getPoints().width));
    partials = emitRows(begin, end, number(layout.rowsAtOnce()), partials);

    Term *partial = partials.begin();
    for (ColumnSumOp sum : sums)
      for (Emitter &vector : held)
        vector.storeColumnSum(sum, block, threads.sumAlongY(*partial++));
  }

  /// Emits the rows from `begin` to `end`. `sums` are the partial column sums,
  /// ordered by sum and then by held vector. Returns their new values.
  Terms emitRows(Term begin, Term end, Term step, const Terms &sums) {
    if (!layout.tileSide)
      return emitRowLoop(begin, end, step, sums);
    return emitLoop(begin, end, step, sums, [&](Term first, Terms carried) {
      tiles.fetch(launch, first, end, blockColumn, view.columns);
      threads.barrier();
      Term tileEnd = (first + layout.tileSide).apply<arith::MinSIOp>(end);
      carried = emitRowLoop(first, tileEnd, number(layout.threadsY), carried);
      threads.barrier();
      return carried;
    });
  }

  Terms emitRowLoop(Term begin, Term end, Term step, const Terms &sums) {
    bool cooperates = analysis.needsWholeRows() && layout.threadsX > 1;
    bool keepsIdleThreads = cooperates && layout.threadsY > 1 && !layout.fillsY;
    // With one thread in y, all the block's threads have the same row, and so
    // leave the loop together.
    Term y = layout.threadsY > 1 ? threads.y : number(0);
    auto emitStep = [&](Term first, Terms carried) {
      row = keepsIdleThreads ? first + y : first;
      Term active = keepsIdleThreads ? row < end : Term();
      SmallVector<Row, 0> started;
      for (int64_t index = 0; index < layout.rowsInFlight; ++index)
        started.push_back(
            startRow(launch.atRow(row + index * layout.threadsY, active)));
      for (auto &[values, held] : started)
        finishRow(values, held, carried);
      return carried;
    };
    return emitLoop(keepsIdleThreads ? begin : begin + y, end, step, sums,
                    emitStep);
  }

  /// Emits the reads of this level that must come from memory, before any
  /// arithmetic, so that they are in flight together. ptxas would not hoist
  /// them: it moves no load above a store, or above the branch within a
  /// division.
  void readAhead(Emitter &values, Level level) const {
    constexpr int64_t kMostBytes = 256;
    int64_t bytes = 0,
            lanes = layout.width * std::max<int64_t>(layout.heldVectors, 1);
    for (GetOp get : analysis.body.getOps<GetOp>()) {
      bool isCached = analysis.columns && get.getSymbols().empty() &&
                      !get.getIndex().isFunctionOfDim(kRow);
      if (analysis.levelOf(get) != level || analysis.phaseOf(get) > 0 ||
          isCached)
        continue;
      bytes += elementBytes(get) * (level == Level::Element ? lanes : 1);
      if (bytes <= kMostBytes)
        values.get(get);
    }
  }

  Row startRow(Emitter values) {
    readAhead(values, Level::Row);
    SmallVector<Emitter, 0> held = holdVectors(values);
    for (Emitter &vector : held) {
      tiles.supply(vector);
      readAhead(vector, Level::Element);
    }
    return {values, held};
  }

  void finishRow(Emitter &values, MutableArrayRef<Emitter> held,
                 MutableArrayRef<Term> sums) {
    values.hoist(0);
    SmallVector<Phase> phases = analysis.phases;
    for (auto [index, phase] : llvm::enumerate(phases)) {
      for (Emitter &vector : held)
        vector.inherit(values);
      if (!held.empty())
        bindTotals(values, phase.reductions, visitHeld(held, phase, sums));
      else if (!analysis.reducesRows)
        loopOverVectors(values, phase);
      else if (!phase.isEmpty())
        sweepLongRow(values, phase,
                     index + 1 < phases.size()
                         ? RunningSum::extract(phase, phases[index + 1])
                         : std::nullopt);
      values.hoist(index + 1);
    }
    writeRow(values);
    if (!analysis.paddings.empty())
      emitIf((blockColumn + threads.x).equals(0), [&] {
        for (Operation *write : analysis.paddings)
          values.write(write);
      });
  }

  void bindTotals(Emitter &values, ArrayRef<RowReduceOp> reductions,
                  const Terms &partials) {
    Terms totals = threads.reduceAlongX(reductions, partials);
    for (auto [reduction, total] : llvm::zip(reductions, totals))
      values.bind(reduction->getResult(0), total);
  }

  void writeRow(Emitter &values) {
    if (analysis.rowWrites.empty())
      return;
    // An update in place waits until every thread has read the old value.
    if (layout.threadsX > 1 && !analysis.reducesRows)
      threads.barrier();
    emitIf(layout.threadsX > 1 ? threads.x.equals(0) : Term(), [&] {
      for (Operation *write : analysis.rowWrites)
        values.write(write);
    });
  }

  SmallVector<Emitter, 0> holdVectors(const Emitter &values) {
    if (!layout.heldVectors)
      return {};
    return lastVectors(values, blockColumn, layout.heldVectors);
  }

  /// This thread's `count` whole vectors from column `first` on. If columns
  /// remain after the row's last whole vector, a vector of width one follows
  /// for those.
  SmallVector<Emitter, 0> lastVectors(const Emitter &values, Term first,
                                      int64_t count) {
    SmallVector<Emitter, 0> vectors;
    int64_t wholeEnd = analysis.columns.value_or(0) & -layout.width;
    for (int64_t index = 0; index < count; ++index) {
      Term column = first + threads.x * layout.width + index * span;
      if (!analysis.columns) {
        vectors.push_back(
            values.atColumns(column, layout.width, column < view.columns));
        continue;
      }
      bool isInside = splitsColumns ? *analysis.columns % span == 0
                                    : *getConstantIntValue(Value(first)) +
                                              (index + 1) * span <=
                                          wholeEnd;
      vectors.push_back(values.atColumns(
          column, layout.width, isInside ? Term() : column < wholeEnd));
    }
    if (wholeEnd < analysis.columns.value_or(0)) {
      Term column = threads.x + wholeEnd;
      Term isLast = splitsColumns ? first + span > wholeEnd : Term();
      vectors.push_back(
          values.atColumns(column, 1, both(isLast, column < view.columns)));
    }
    return vectors;
  }

  /// Computes, writes and reduces a phase for these vectors, but leaves its
  /// column sums to the caller. Returns the new partial reductions.
  static Terms visitVectors(MutableArrayRef<Emitter> vectors,
                            const Phase &phase, Terms partials) {
    for (Emitter &vector : vectors)
      vector.compute(phase);
    for (Emitter &vector : vectors) {
      for (Operation *write : phase.writes)
        vector.write(write);
      partials = vector.accumulate(phase, partials);
    }
    return partials;
  }

  /// Runs a phase on vectors that stay in registers. It updates the phase's
  /// partial column sums at the front of `sums`, and advances `sums` past them.
  Terms visitHeld(MutableArrayRef<Emitter> held, const Phase &phase,
                  MutableArrayRef<Term> &sums) {
    Terms partials =
        visitVectors(held, phase, identitiesOf(builder, phase.reductions, 1));
    for (ColumnSumOp sum : phase.columnSums)
      for (Emitter &vector : held) {
        sums.front() = vector.accumulate(sum, sums.front());
        sums = sums.drop_front();
      }
    return partials;
  }

  /// Runs a phase on vectors that are read for this sweep alone. The block then
  /// has one thread in y, so each thread can keep its column sums in memory.
  Terms visitPassing(MutableArrayRef<Emitter> vectors, const Phase &phase,
                     Terms partials) {
    for (Emitter &vector : vectors)
      readAhead(vector, Level::Element);
    partials = visitVectors(vectors, phase, std::move(partials));
    for (ColumnSumOp sum : phase.columnSums)
      for (Emitter &vector : vectors)
        vector.storeColumnSum(sum, block, vector.get(sum.getValue()),
                              row > block * view.blockRows);
    return partials;
  }

  /// Sweeps a row that has no reduction: whole vectors first, and then any
  /// remaining columns, one to a thread.
  void loopOverVectors(const Emitter &values, const Phase &phase) {
    auto sweep = [&](Term begin, Term end, Term step, int64_t width) {
      emitLoop(begin, end, step, [&](Term at) {
        Emitter vector = values.atColumns(at, width);
        visitPassing(vector, phase, {});
      });
    };
    Term first = blockColumn + threads.x * layout.width;
    Term wholeEnd = view.columns & -layout.width;
    sweep(first, wholeEnd, columnStep, layout.width);
    if (analysis.columns.value_or(1) % layout.width != 0)
      sweep(wholeEnd + first / layout.width, view.columns,
            columnStep / layout.width, 1);
  }

  /// Reduces a row that is too long to hold, several vectors at a time. A
  /// running sum comes last among the partial results.
  void sweepLongRow(Emitter &values, const Phase &phase,
                    std::optional<RunningSum> running) {
    auto visit = [&](MutableArrayRef<Emitter> vectors, const Terms &old) {
      Terms next = visitPassing(vectors, phase, old);
      if (running)
        next.back() = running->accumulate(
            vectors, old.back(), old[running->place], next[running->place]);
      return next;
    };
    Terms partials = identitiesOf(builder, phase.reductions, 1);
    if (running)
      partials.append(identitiesOf(builder, running->sum, 1));

    int64_t count = layout.vectorsInFlight, stride = count * span;
    Term end = view.columns / stride * stride;
    partials = emitLoop(threads.x * layout.width, end, number(stride), partials,
                        [&](Term first, const Terms &old) {
                          SmallVector<Emitter, 0> vectors;
                          for (int64_t index = 0; index < count; ++index)
                            vectors.push_back(values.atColumns(
                                first + index * span, layout.width));
                          return visit(vectors, old);
                        });
    if (analysis.columns)
      count = llvm::divideCeilSigned(*analysis.columns % stride & -layout.width,
                                     span);
    if (SmallVector<Emitter, 0> rest = lastVectors(values, end, count);
        !rest.empty())
      partials = visit(rest, partials);

    Term sum = running ? partials.pop_back_val() : Term();
    bindTotals(values, phase.reductions, partials);
    if (running)
      bindTotals(values, running->sum,
                 {running->finish(sum, partials[running->place],
                                  values.get(running->maximum))});
  }

  CodeBuilder &builder;
  const KernelAnalysis &analysis;
  const ThreadLayout &layout;
  Collectives &threads;
  const LaunchView &view;
  Tiles tiles;
  Emitter launch;
  /// The columns that the block covers when each thread takes one vector.
  int64_t span;
  bool splitsColumns;
  /// The thread block's first column, and the distance to its next ones.
  Term blockColumn, columnStep;
  /// The current block of rows, and this thread's row in it.
  Term block, row;
};

} // namespace

void emitGridSchedule(const KernelAnalysis &analysis,
                      const ThreadLayout &layout, Collectives &threads,
                      const LaunchView &view) {
  GridSchedule(analysis, layout, threads, view).emit();
}

} // namespace ampc::codegen
