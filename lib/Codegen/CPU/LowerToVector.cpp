// The CPU schedule: a worker takes its tile row by row, and sweeps each row
// once for each phase.

#include "CPU/Host.h"
#include "CPU/RowBuffers.h"
#include "Common/Emitter.h"
#include "Common/Lowered.h"
#include "Common/Reduction.h"
#include "ampc/Codegen/Passes.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <numeric>

namespace ampc {
#define GEN_PASS_DEF_LOWERTOVECTOR
#include "ampc/Codegen/Passes.h.inc"
} // namespace ampc

using namespace mlir;
using namespace ampc;
using namespace ampc::codegen;

static constexpr int64_t kCacheLineBytes = 64;

static int64_t countGathers(const KernelAnalysis &analysis, int64_t width,
                            std::optional<int64_t> runLength) {
  return llvm::count_if(analysis.accesses, [&](const auto &access) {
    LanePattern pattern = analysis.patternOf(access.second, width, runLength);
    return !pattern.isUniform() && !pattern.isContiguous();
  });
}

/// A vector that straddles the pieces of a row has to be gathered. So a row of
/// pieces that are not whole vectors is swept in runs, each with its own tail.
static std::optional<int64_t> chooseRunLength(const KernelAnalysis &analysis,
                                              int64_t lanes) {
  int64_t length = analysis.columns.value_or(1);
  for (const auto &[type, indexing] : analysis.accesses)
    indexing.index.walk([&](AffineExpr part) {
      if (part.getKind() != AffineExprKind::Mod &&
          part.getKind() != AffineExprKind::FloorDiv)
        return;
      // The walk visits inner divisions first, so `length` already makes their
      // quotients constant within a run.
      auto division = cast<AffineBinaryOpExpr>(part);
      AffineExpr run = getAffineSymbolExpr(0, part.getContext());
      if (indexInRun(division.getLHS(), run, length).isFunctionOfDim(kColumn))
        length = std::gcd(length, division.getRHS().getLargestKnownDivisor());
    });
  if (length < lanes || countGathers(analysis, lanes, length) >=
                            countGathers(analysis, lanes, std::nullopt))
    return std::nullopt;
  return length;
}

/// Chooses the columns in a vector. A vector of two registers gives independent
/// chains of arithmetic, and two accumulators for each reduction. The long
/// chain of a polynomial gains from four, given AVX-512's 32 registers. A
/// kernel that gathers gains nothing, and nor does one of many cheap ops, which
/// would take twice as long to compile.
static int64_t chooseWidth(const KernelAnalysis &analysis, int64_t lanes,
                           std::optional<int64_t> runLength) {
  constexpr int64_t kManyOps = 32;
  int64_t ops = 0;
  bool hasPolynomial = false;
  for (Operation &op : analysis.body) {
    if (op.getNumResults() != 1 ||
        analysis.levelOf(op.getResult(0)) != Level::Element)
      continue;
    ++ops;
    hasPolynomial |=
        isa<math::ExpOp, math::ExpM1Op, math::TanhOp, math::ErfOp>(op);
  }
  int64_t width = lanes * (hasPolynomial    ? (lanes == 16 ? 4 : 2)
                           : ops > kManyOps ? 1
                                            : 2);
  while (width > lanes && countGathers(analysis, width, runLength) > 0)
    width /= 2;
  int64_t columns = runLength.value_or(analysis.columns.value_or(width));
  return std::min(width, int64_t(llvm::PowerOf2Ceil(columns)));
}

namespace {
class TileSchedule {
public:
  TileSchedule(CodeBuilder &builder, const KernelAnalysis &analysis,
               ValueRange arguments, int64_t lanes,
               std::optional<int64_t> runLength)
      : builder(builder), analysis(analysis), runLength(runLength),
        columns(runLength ? runLength : analysis.columns),
        width(chooseWidth(analysis, lanes, runLength)),
        hasCheapMasks(lanes == 16),
        arguments(arguments.drop_back(kTileBounds)) {
    Term *fields[] = {&rowBegin, &rowEnd, &columnBegin, &columnEnd, &blockRows};
    for (auto [field, argument] :
         llvm::zip_equal(fields, arguments.take_back(kTileBounds)))
      *field = {builder, argument};
    if (columns && (runLength || analysis.needsWholeRows())) {
      columnBegin = Term::integer(builder, 0);
      columnEnd = Term::integer(builder, *columns);
    }
  }

  void emit() {
    for (auto [value, phase] : chooseRowBuffers(analysis)) {
      auto type = MemRefType::get(*analysis.mostColumns, value.getType());
      Value memory = memref::AllocaOp::create(
          builder, type, builder.getI64IntegerAttr(kCacheLineBytes));
      rowBuffers.push_back({value, phase, {memory, kCacheLineBytes}});
    }
    Emitter launch(builder, analysis, arguments, /*alignment=*/1);
    launch.hoist(0);
    emitLoop(rowBegin, rowEnd, rowBegin.like(1),
             [&](Term row) { emitRow(launch.atRow(row), row); });
  }

private:
  struct RowBuffer {
    Value value;
    size_t phase;
    Buffer buffer;
  };

  void emitRow(Emitter row, Term number) {
    if (analysis.sumsColumns) {
      block = number / blockRows;
      continuesBlock = (number % blockRows).differs(0);
    }
    row.hoist(0);
    for (auto [index, phase] : llvm::enumerate(analysis.phases)) {
      Terms partials = emitSweep(row, index);
      for (auto [reduction, lanes] : llvm::zip(phase.reductions, partials))
        row.bind(reduction->getResult(0), combineLanes(reduction, lanes));
      row.hoist(index + 1);
    }
    for (Operation *write : analysis.rowWrites)
      row.write(write);
    if (!analysis.paddings.empty())
      emitIf(columnBegin.equals(0), [&] {
        for (Operation *write : analysis.paddings)
          row.write(write);
      });
  }

  /// Sweeps the row once for a phase, and returns each reduction's partial
  /// results.
  Terms emitSweep(const Emitter &row, size_t phase) {
    Terms partials =
        identitiesOf(builder, analysis.phases[phase].reductions, width);
    if (!runLength)
      return emitRun(row, phase, partials);
    return emitLoop(columnBegin, columnEnd.like(*analysis.columns / *runLength),
                    columnEnd.like(1), partials, [&](Term run, Terms carried) {
                      return emitRun(row.atRun(run, *runLength), phase,
                                     std::move(carried));
                    });
  }

  /// Sweeps a run of columns: whole vectors, and then the tail, as one masked
  /// vector or as one or two narrower ones.
  Terms emitRun(const Emitter &row, size_t phase, Terms partials) {
    bool hasTail = width > 1 && columns.value_or(1) % width != 0;
    Term wholeEnd = hasTail ? columnEnd & -width : columnEnd;
    if (columns.value_or(width) >= width)
      partials = emitLoop(columnBegin, wholeEnd, wholeEnd.like(width), partials,
                          [&](Term column, Terms carried) {
                            return emitVector(row.atColumns(column, width),
                                              phase, std::move(carried));
                          });
    if (!hasTail)
      return partials;

    // Without AVX-512, a masked store takes dozens of cycles or does not exist,
    // so narrower vectors are faster.
    auto tail = uint64_t(columns.value_or(0) % width);
    if (!hasCheapMasks && tail > 0 && llvm::popcount(tail) <= 2 &&
        partials.empty()) {
      emitIf(wholeEnd < columnEnd, [&] {
        for (uint64_t left = tail; left > 0; left -= llvm::bit_floor(left))
          emitVector(row.atColumns(wholeEnd + int64_t(tail - left),
                                   int64_t(llvm::bit_floor(left))),
                     phase, {});
      });
      return partials;
    }
    auto emitTail = [&](Term column, Terms carried) {
      Type i32 = builder.getI32Type();
      Term count = (columnEnd - column).convert<arith::TruncIOp>(i32);
      Term mask = Term::ramp(builder, i32, width, 1) < count;
      return emitVector(row.atColumns(column, width, mask), phase,
                        std::move(carried));
    };
    if (!analysis.reducesRows) {
      emitIf(wholeEnd < columnEnd, [&] { emitTail(wholeEnd, {}); });
      return partials;
    }
    // A reduced row is never split between tiles. So if its length is fixed,
    // this tile is sure to have the tail.
    return columns ? emitTail(wholeEnd, partials)
                   : emitLoop(wholeEnd, columnEnd, wholeEnd.like(width),
                              partials, emitTail);
  }

  Terms emitVector(Emitter lanes, size_t index, Terms partials) {
    const codegen::Phase &phase = analysis.phases[index];
    for (const RowBuffer &kept : rowBuffers)
      if (kept.phase < index)
        lanes.bind(kept.value, lanes.loadColumns(kept.buffer));
    lanes.compute(phase);
    for (const RowBuffer &kept : rowBuffers)
      if (kept.phase == index)
        lanes.storeColumns(kept.buffer, lanes.get(kept.value));
    for (Operation *write : phase.writes)
      lanes.write(write);
    for (ColumnSumOp sum : phase.columnSums)
      lanes.storeColumnSum(sum, block, lanes.get(sum.getValue()),
                           continuesBlock);
    return lanes.accumulate(phase, std::move(partials));
  }

  CodeBuilder &builder;
  const KernelAnalysis &analysis;
  /// `columns` is the length of a run if there are runs, and otherwise of a
  /// row.
  std::optional<int64_t> runLength, columns;
  int64_t width;
  bool hasCheapMasks;
  ValueRange arguments;
  Term rowBegin, rowEnd, columnBegin, columnEnd, blockRows;
  /// The block of rows that the current row's column sums go to, and whether an
  /// earlier row has already written that block's sums.
  Term block, continuesBlock;
  SmallVector<RowBuffer> rowBuffers;
};

struct LowerToVector : ampc::impl::LowerToVectorBase<LowerToVector> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    unsigned bits = registerBits;
    if (bits == 0)
      bits = hostHas("avx512f") ? 512 : hostHas("avx2") ? 256 : 128;
    if (!llvm::is_contained({128U, 256U, 512U}, bits)) {
      emitError(module.getLoc())
          << "expected register-bits of 128, 256 or 512, but found " << bits;
      return signalPassFailure();
    }
    startLowering(module, ampc::Target());
    auto builder = CodeBuilder::atBlockEnd(module.getLoc(), module.getBody());
    auto code = ModuleOp::create(builder, StringRef(kCode));
    SymbolTable symbols(module);
    for (Attribute entry : entriesToLower(module)) {
      auto name = dyn_cast<FlatSymbolRefAttr>(entry);
      if (!name) {
        emitError(module.getLoc(), "only CUDA runs launches in batches");
        return signalPassFailure();
      }
      lower(symbols.lookup<KernelOp>(name.getAttr()), code, bits / 32);
    }
  }

  static void lower(KernelOp kernel, ModuleOp code, int64_t lanes) {
    KernelAnalysis analysis(kernel);
    auto builder = CodeBuilder::atBlockEnd(kernel.getLoc(), code.getBody());
    SmallVector<Type> types(analysis.body.getArgumentTypes());
    types.append(kTileBounds, builder.getI64Type());
    auto function = func::FuncOp::create(builder, kernel.getSymName(),
                                         builder.getFunctionType(types, {}));
    if (!analysis.ordersRows)
      function->setAttr(kSplitsRows, builder.getUnitAttr());
    std::optional<int64_t> runLength = chooseRunLength(analysis, lanes);
    if (!runLength && !analysis.needsWholeRows())
      function->setAttr(kSplitsColumns, builder.getUnitAttr());

    builder.setInsertionPointToStart(function.addEntryBlock());
    TileSchedule(builder, analysis, function.getArguments(), lanes, runLength)
        .emit();
    func::ReturnOp::create(builder);
  }
};
} // namespace
