#include "CUDA/Tiles.h"

#include <numeric>

using namespace mlir;

namespace ampc::codegen {

/// How far an index without symbols moves from the first point to another.
static int64_t distanceTo(AffineExpr index, int64_t row, int64_t column) {
  auto at = [&](int64_t row, int64_t column) {
    AffineExpr number = index.replaceDims(
        getAffineConstantExprs({row, column}, index.getContext()));
    return cast<AffineConstantExpr>(number).getValue();
  };
  return at(row, column) - at(0, 0);
}

SmallVector<GetOp> findTransposedReads(const KernelAnalysis &analysis) {
  // If the column's stride is smaller, the next rows find the rest of each
  // cache line still cached, and a tile gains nothing.
  constexpr int64_t kShortestLeap = 8;
  if (!analysis.columns || analysis.needsWholeRows() || analysis.ordersRows)
    return {};
  return llvm::filter_to_vector(analysis.body.getOps<GetOp>(), [](GetOp get) {
    AffineExpr index = indexingOf(get)->index;
    return get.getSymbols().empty() && distanceTo(index, 1, 0) == 1 &&
           std::abs(distanceTo(index, 0, 1)) >= kShortestLeap;
  });
}

/// The distance between a tile's columns in shared memory. It is an odd number
/// of banks, so that reading along a row has no bank conflicts either.
static int64_t pitchOf(GetOp read, int64_t side) {
  constexpr int64_t kBankBytes = 4;
  return side + llvm::divideCeilSigned(kBankBytes, elementBytes(read));
}

int64_t tileBytes(GetOp read, int64_t side) {
  return side * pitchOf(read, side) * elementBytes(read);
}

/// The index with rows for columns, so that a vector's lanes are rows.
static AffineExpr transposedIndex(GetOp read) {
  MLIRContext *context = read.getContext();
  return indexingOf(read)->index.replaceDims(
      {getAffineDimExpr(kColumn, context), getAffineDimExpr(kRow, context)});
}

int64_t rowsPerFetch(GetOp read, int64_t side, int64_t rowMultiple) {
  if (read.getGuard() || rowMultiple == 0)
    return 1;
  int64_t rows =
      std::min(kAccessBytes / elementBytes(read), side * side / kBlockThreads);
  for (; rows > 1; rows /= 2) {
    LanePattern pattern =
        patternOf(transposedIndex(read), rows, [](unsigned) { return false; });
    if (pattern.isContiguous() && pattern.divisor % rows == 0 &&
        rowMultiple % rows == 0)
      break;
  }
  return rows;
}

Tiles::Tiles(const ThreadLayout &layout, Collectives &threads)
    : layout(layout), threads(threads) {
  for (auto [read, rows] : layout.tiledReads)
    buffers.push_back(threads.allocateShared(
        read.getType(), layout.tileSide * pitchOf(read, layout.tileSide)));
}

void Tiles::fetch(Emitter launch, Term row, Term rowEnd, Term column,
                  Term columnEnd) {
  firstRow = row;
  firstColumn = column;
  Term thread = threads.y * layout.threadsX + threads.x;
  int64_t side = layout.tileSide;
  for (auto [tiled, tile] : llvm::zip(layout.tiledReads, buffers)) {
    auto [read, rows] = tiled;
    int64_t threadsDown = side / rows, pitch = pitchOf(read, side);
    Term down = thread % threadsDown * rows;
    // All the loads come first, so that they are in flight together.
    SmallVector<std::pair<Term, Index>> fetched;
    for (int64_t done = 0; done < side; done += kBlockThreads / threadsDown) {
      Term across = thread / threadsDown + done;
      Term r = row + down, c = column + across;
      Term inside = (r < rowEnd) & (c < columnEnd);
      Term value;
      if (rows == 1) {
        value = launch.atRow(r, inside).atColumns(c, 1).get(read);
      } else {
        Buffer source{launch.get(read.getBuffer()), kAccessBytes};
        value = source.load(
            emitIndex(r.builder(), transposedIndex(read), {c, r, rows}, {}),
            inside);
      }
      LanePattern lanes{rows > 1 ? 1 : 0, std::gcd(pitch, rows)};
      fetched.push_back(
          {value, {lanes, rows, across * pitch + down, {}, double(rows)}});
    }
    for (auto [value, slot] : fetched)
      tile.store(value, slot);
  }
}

void Tiles::supply(Emitter &vector) const {
  for (auto [tiled, tile] : llvm::zip(layout.tiledReads, buffers)) {
    GetOp read = tiled.first;
    auto [row, column, width, run, runLength] = vector.getPoints();
    int64_t side = layout.tileSide, pitch = pitchOf(read, side);
    // An idle thread's column may lie outside the tile, so it is wrapped
    // around.
    Term slot = ((column - firstColumn) & (side - 1)) * pitch + row - firstRow;
    LanePattern lanes{width > 1 ? pitch : 0, 1};
    vector.bind(read,
                tile.load({lanes, width, slot, {}, double(pitch * width)}));
  }
}

} // namespace ampc::codegen
