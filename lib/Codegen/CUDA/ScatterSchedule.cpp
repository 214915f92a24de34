// A scatter of whole rows without atomics, as for an embedding's gradient. Each
// destination belongs to one y of the grid. A block lists the rows whose
// destinations it owns, and adds them in order, with a thread for each column.
// So the result is that of a plain loop, bit for bit.

#include "CUDA/Schedules.h"
#include "Common/Emitter.h"
#include "Common/Reduction.h"
#include "ampc/Analysis/IndexSpace.h"

using namespace mlir;

namespace ampc::codegen {

namespace {
/// An amp.add_to whose index is a part for the row plus one for the column.
struct RowScatter {
  AddToOp add;
  AffineExpr destination, offset;
};
} // namespace

static std::optional<RowScatter> matchScatter(const KernelAnalysis &analysis) {
  auto adds = analysis.body.getOps<AddToOp>();
  if (!llvm::hasSingleElement(adds) || !analysis.columns ||
      !analysis.body.getOps<PutOp>().empty() || analysis.reducesRows ||
      analysis.sumsColumns)
    return std::nullopt;
  AddToOp add = *adds.begin();
  if (llvm::any_of(add.getSymbols(), [&](Value symbol) {
        return analysis.levelOf(symbol) == Level::Element;
      }))
    return std::nullopt;

  LinearForm form(indexingOf(add)->index);
  RowScatter scatter{add, getAffineConstantExpr(0, add.getContext()),
                     getAffineConstantExpr(form.constant, add.getContext())};
  for (auto [term, factor] : form.terms) {
    bool usesRow = term.isFunctionOfDim(kRow);
    for (unsigned symbol : llvm::seq<unsigned>(add.getSymbols().size()))
      usesRow |= term.isFunctionOfSymbol(symbol);
    if (usesRow && term.isFunctionOfDim(kColumn))
      return std::nullopt;
    AffineExpr &part = usesRow ? scatter.destination : scatter.offset;
    part = part + term * factor;
  }
  return scatter;
}

bool scattersWholeRows(const KernelAnalysis &analysis) {
  return matchScatter(analysis).has_value();
}

bool isLightScatter(const KernelAnalysis &analysis) {
  constexpr size_t kFewReads = 4;
  return !analysis.takesScalars &&
         llvm::range_size(analysis.body.getOps<GetOp>()) <= kFewReads;
}

/// Whether the value is a single load, perhaps widened, and so takes one
/// register while it is in flight.
static bool isOneRead(Value value) {
  while (isa<arith::ExtFOp>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value.getDefiningOp<GetOp>();
}

namespace {
class ScatterSchedule {
public:
  ScatterSchedule(const KernelAnalysis &analysis, Collectives &threads,
                  const LaunchView &view)
      : builder(view.rows.builder()), scatter(*matchScatter(analysis)),
        threads(threads), view(view),
        largestGroup(
            isLightScatter(analysis) && isOneRead(scatter.add.getValue()) ? 32
                                                                          : 8),
        launch(builder, analysis, view.arguments, kAccessBytes),
        listedRows(threads.allocateShared(builder.getI32Type(), kWindow)),
        listedDestinations(
            threads.allocateShared(builder.getI64Type(), kWindow)) {}

  void emit() {
    launch.hoist(0);
    emitLoop(view.blockX * kBlockThreads, view.columns,
             view.gridX * kBlockThreads, [&](Term firstColumn) {
               column = firstColumn + threads.x;
               emitLoop(number(0), view.rows, number(kWindow), [&](Term first) {
                 firstRow = first;
                 Term count = listRows();
                 threads.barrier();
                 emitIf(column < view.columns, [&] { addListedRows(count); });
               });
             });
  }

private:
  /// Rows are listed `kWindow` at a time, since the list lies in shared memory.
  static constexpr int64_t kRowsPerThread = 8;
  static constexpr int64_t kWindow = kRowsPerThread * kBlockThreads;

  Term number(int64_t value) { return Term::integer(builder, value); }
  Term inI32(Term x) {
    return x.convert<arith::TruncIOp>(builder.getI32Type());
  }
  Term inI64(Term x) { return x.convert<arith::ExtUIOp>(builder.getI64Type()); }

  /// The y of the blocks that own a destination. It takes a hash, since
  /// destinations are multiples of a row's length and would spread badly.
  Term ownerOf(Term destination) {
    constexpr int64_t kOdd = 0x9e3779b1;
    Term hash = inI32(destination) * kOdd;
    hash = (hash ^ hash.apply<arith::ShRUIOp>(15)) * kOdd;
    return (inI64(hash) * view.gridY) >> 32;
  }

  /// Lists the rows of the current window that this block owns, and returns
  /// their number. The scan's barriers keep any thread from overwriting the
  /// previous list while another still reads it.
  Term listRows() {
    Terms destinations, isOwn;
    Term first = threads.x * kRowsPerThread, count = inI32(number(0));
    for (int64_t index = 0; index < kRowsPerThread; ++index) {
      Term row = firstRow + first + index;
      Emitter values = launch.atRow(row.apply<arith::MinSIOp>(view.rows - 1));
      destinations.push_back(
          values.indexAt(scatter.destination, scatter.add.getSymbols()).base);
      isOwn.push_back((row < view.rows) &
                      ownerOf(destinations.back()).equals(view.blockY));
      count = count.unless(isOwn.back(), count + 1);
    }
    auto [next, total] = threads.scanAlongX(count);
    for (int64_t index = 0; index < kRowsPerThread; ++index) {
      Index slot = slotIndex(inI64(next));
      emitIf(isOwn[index], [&] {
        listedRows.store(inI32(first + index), slot);
        listedDestinations.store(destinations[index], slot);
      });
      next = next.unless(isOwn[index], next + 1);
    }
    return inI64(total);
  }

  /// Adds the listed rows to their destinations, in groups. A frequent
  /// destination makes a long list, and large groups keep many of its loads in
  /// flight.
  void addListedRows(Term count) {
    Term begin = number(0);
    for (int64_t size : {largestGroup, int64_t(4), int64_t(1)}) {
      Term end = count & -size;
      emitLoop(begin, end, number(size),
               [&](Term first) { addGroup(first, size); });
      begin = end;
    }
  }

  /// Adds `size` listed rows. A sum stays in a register for as long as the
  /// destination stays the same.
  void addGroup(Term first, int64_t size) {
    Terms values;
    for (int64_t index = 0; index < size; ++index) {
      Term row = firstRow + inI64(listedRows.load(slotIndex(first + index)));
      values.push_back(
          launch.atRow(row).atColumns(column, 1).get(scatter.add.getValue()));
    }

    Buffer sums{launch.get(scatter.add.getBuffer()), kAccessBytes};
    Term offset = emitIndex(builder, scatter.offset, {{}, column}, {}).base;
    Term destination = listedDestinations.load(slotIndex(first));
    Term sum, isNew;
    for (auto [index, value] : llvm::enumerate(values)) {
      Index place = slotIndex(destination + offset);
      Term stored = sums.load(place, isNew);
      sum = combine(scatter.add, isNew ? sum.unless(isNew, stored) : stored,
                    value);
      isNew = {};
      if (index + 1 < values.size()) {
        Term next = listedDestinations.load(slotIndex(first + (index + 1)));
        isNew = next.differs(std::exchange(destination, next));
      }
      sums.store(sum, place, isNew);
    }
  }

  CodeBuilder &builder;
  RowScatter scatter;
  Collectives &threads;
  const LaunchView &view;
  int64_t largestGroup;
  Emitter launch;
  Buffer listedRows, listedDestinations;
  /// This thread's column, and where the window starts.
  Term column, firstRow;
};
} // namespace

void emitScatterSchedule(const KernelAnalysis &analysis, Collectives &threads,
                         const LaunchView &view) {
  ScatterSchedule(analysis, threads, view).emit();
}

} // namespace ampc::codegen
