// Flash attention. A task takes one head through tiles of scores that stay in
// cache, and the backward pass rebuilds each tile from the saved statistics.

#include "Library/Matmul/Blocking.h"
#include "Library/Matmul/RegisterProduct.h"
#include "Library/PrimitiveCache.h"
#include "Softmax.h"

namespace ampc::runtime::cpu {
namespace {

constexpr int64_t kTileQueries = 128, kTileKeys = 256;

/// Short strips follow a causal mask more closely. Only a register product is
/// nearly as fast on them.
int64_t stripQueriesFor(const Attention &attention) {
  constexpr int64_t kShortStrip = 8 * kRegisterRows, kShortSequence = 512;
  bool isShort = attention.causal && attention.queries <= kShortSequence &&
                 usesRegisterProducts();
  return isShort ? kShortStrip : kTileQueries;
}

/// A tile starts at a multiple of this. oneDNN needs whole panels of keys, and
/// a primitive for each width.
int64_t keyUnitFor(const Attention &attention) {
  if (!attention.mask)
    return kTileKeys;
  return usesRegisterProducts() ? kLanes : PackedMatrix::kPanelColumns;
}

/// The products of a tile of one size.
struct TileProducts {
  const Product *scores = nullptr, *out = nullptr;
  const Product *weightGradient = nullptr, *queryGradient = nullptr,
                *keyGradient = nullptr, *valueGradient = nullptr;
};

struct TilePlan {
  int64_t firstKey, keys;
  bool isFirst;
  const TileProducts &products;
};

/// Some queries, and the keys that a causal mask lets them see, in whole
/// vectors.
struct Strip {
  int64_t firstQuery, queries, keys;
  /// For tiles that are one vector wide, two, and so on.
  std::array<TileProducts, kTileKeys / kLanes> byWidth{};

  void forEachTile(KeyRange range, auto visit) const {
    for (int64_t key = range.begin; key < range.end; key += kTileKeys) {
      int64_t width = std::min(kTileKeys, range.end - key);
      visit(TilePlan{key, width, key == range.begin,
                     byWidth[width / kLanes - 1]});
    }
  }
};

/// A dense matrix in each worker's scratch memory.
struct Buffer {
  int64_t offset, rows, columns;
  ampc_type type;
};

/// One head of one batch element, and the worker that has it.
struct Head {
  const Frame &frame;
  int64_t index, batch, head;
  std::byte *scratch;
  Worker worker;

  /// The head's part of a [batch, position, head, feature] operand.
  Matrix operator[](const Strided<4> &operand) const {
    int64_t first = batch * operand.strides[0] + head * operand.strides[2];
    return {frame[operand.address] + first * byteWidth(operand.type),
            operand.type, operand.strides[1]};
  }

  Matrix operator[](const Buffer &buffer) const {
    return {scratch + buffer.offset, buffer.type, buffer.columns};
  }

  float *floats(const Buffer &buffer) const {
    return reinterpret_cast<float *>(scratch + buffer.offset);
  }

  void clear(const Buffer &buffer) const { clear(buffer, 0, buffer.rows); }
  void clear(const Buffer &buffer, int64_t firstRow, int64_t endRow) const {
    Matrix matrix = (*this)[buffer];
    std::fill(matrix.at(firstRow), matrix.at(endRow), std::byte(0));
  }
};

/// What both directions do: plan the tiles, gather operands, compute scores.
class AttentionOperation : public Operation {
public:
  size_t workspaceBytes() const final { return workers * scratch.bytes; }
  bool isParallel() const final { return workers > 1; }

  void run(const Frame &frame) final {
    frame.team.forEachTask(
        attention.batch * attention.heads, workers,
        [&](int64_t task, int worker) {
          std::byte *own = frame.workspace + worker * scratch.bytes;
          runHead({frame, task, task / attention.heads, task % attention.heads,
                   own, Worker{worker, own + libraryOffset}});
        });
  }

protected:
  AttentionOperation(const Attention &attention, PrimitiveCache &cache)
      : attention(attention), type(computeType(attention.query.type)),
        workers(std::min<int64_t>(cache.workers(),
                                  attention.batch * attention.heads)) {}

  virtual void runHead(const Head &head) const = 0;

  /// Prepares each size of tile that a strip may need. `addProducts(queries,
  /// keys, products)` adds those of one direction.
  template <typename AddProducts>
  void planTiles(PrimitiveCache &cache, const AddProducts &addProducts) {
    Axis rows{attention.queries, stripQueriesFor(attention)};
    for (int64_t row = 0; row < rows.blocks(); ++row) {
      int64_t seen = attention.keys;
      if (attention.causal)
        seen = std::min(seen, rows.begin(row) + rows.length(row));
      Strip &strip = strips.emplace_back(
          Strip{rows.begin(row), rows.length(row), roundUp(seen, kLanes)});
      for (int64_t keys = kLanes; keys <= std::min(kTileKeys, strip.keys);
           keys += kLanes) {
        if (keys % keyUnit != 0 && keys % keyUnit != strip.keys % keyUnit)
          continue;
        TileProducts &products = strip.byWidth[keys / kLanes - 1];
        products.scores =
            &cache.get(againstKeys(strip.queries, keys, attention.keyWidth));
        addProducts(strip.queries, keys, products);
      }
    }
    libraryOffset = scratch.add(cache.scratchBytes());
  }

  /// The keys that the strip's tiles must cover. There is at least one tile.
  KeyRange keysOf(const Head &head, const Strip &strip) const {
    if (!attention.mask)
      return {0, strip.keys};
    auto [begin, end] = findVisibleKeys(describeTile(
        head, strip, {0, strip.keys, true, {}}, head.floats(weights)));
    if (begin >= end)
      return {0, std::min(keyUnit, strip.keys)};
    return {begin - begin % keyUnit,
            std::min(roundUp(end, keyUnit), strip.keys)};
  }

  /// [queries, width] x [keys, width]^T
  ProductShape againstKeys(int64_t queries, int64_t keys, int64_t width) const {
    return {.m = queries,
            .n = keys,
            .k = width,
            .type = type,
            .rhs = Layout::Packed};
  }

  /// [queries, keys] x [keys, width], summed along the strip.
  ProductShape overKeys(int64_t queries, int64_t keys, int64_t width) const {
    return {
        .m = queries, .n = width, .k = keys, .type = type, .accumulates = true};
  }

  /// [queries, keys]^T x [queries, width], summed over the strips.
  ProductShape overQueries(int64_t queries, int64_t keys, int64_t width) const {
    return {.m = keys,
            .n = width,
            .k = queries,
            .type = type,
            .lhs = Layout::ColumnMajor,
            .accumulates = true};
  }

  Buffer addBuffer(int64_t rows, int64_t columns, ampc_type elementType) {
    return {scratch.add(rows * columns * byteWidth(elementType)), rows, columns,
            elementType};
  }

  /// Copies the keys or the values, with zero rows up to a whole vector.
  void gatherRows(const Head &head, const Strided<4> &from,
                  const Buffer &to) const {
    copyMatrix(head[from], head[to], attention.keys, to.columns);
    head.clear(to, attention.keys, to.rows);
  }

  /// Room for the transposed keys or values, packed as a right operand.
  Buffer addPanels(int64_t width) {
    return {scratch.add(PackedMatrix(width, attention.keys, type).bytes()),
            width, attention.keys, type};
  }

  static void gatherPanels(const Head &head, const Strided<4> &from,
                           const Buffer &to) {
    PackedMatrix(to.rows, to.columns, to.type)
        .pack(head[from].transposed(), head[to].data);
  }

  static const std::byte *panelsOf(const Head &head, const Buffer &panels,
                                   const TilePlan &tile) {
    return head[panels].data +
           PackedMatrix(panels.rows, tile.firstKey, panels.type).bytes();
  }

  static void gatherStrip(const Head &head, const Strip &strip,
                          const Strided<4> &from, const Buffer &to) {
    copyMatrix(head[from].from(strip.firstQuery), head[to], strip.queries,
               to.columns);
  }

  static void scatterStrip(const Head &head, const Strip &strip,
                           const Buffer &from, const Strided<4> &to) {
    copyMatrix(head[from], head[to].from(strip.firstQuery), strip.queries,
               from.columns);
  }

  RowStatistics *statistics(const Head &head, const Strip &strip) const {
    return reinterpret_cast<RowStatistics *>(head.frame[attention.statistics]) +
           head.index * attention.queries + strip.firstQuery;
  }

  ScoreTile computeScores(const Head &head, const Strip &strip,
                          const TilePlan &tile, float *scores) const {
    tile.products.scores->run(head.worker, head[queries].data,
                              panelsOf(head, keyPanels, tile),
                              reinterpret_cast<std::byte *>(scores));
    return describeTile(head, strip, tile, scores);
  }

  ScoreTile describeTile(const Head &head, const Strip &strip,
                         const TilePlan &tile, float *scores) const {
    const float *mask = nullptr;
    if (attention.mask)
      mask = reinterpret_cast<float *>(head.frame[attention.mask->address]) +
             head.batch * attention.mask->strides[0] +
             head.head * attention.mask->strides[1];
    uint64_t randomKey = 0;
    if (attention.randomKey)
      std::memcpy(&randomKey, head.frame[*attention.randomKey],
                  sizeof(randomKey));
    return {.attention = attention,
            .firstQuery = strip.firstQuery,
            .queries = strip.queries,
            .firstKey = tile.firstKey,
            .keys = tile.keys,
            .scores = scores,
            .mask = mask,
            .randomKey = randomKey,
            .randomIndex =
                uint64_t(head.index * attention.queries * attention.keys),
            .statistics = statistics(head, strip),
            .isFirst = tile.isFirst};
  }

  /// A buffer of the largest tile's size, seen as this tile.
  static Matrix asTile(const Head &head, const Buffer &buffer,
                       const TilePlan &tile) {
    return {head[buffer].data, buffer.type, tile.keys};
  }

  const Attention &attention;
  ampc_type type;
  int workers;
  std::vector<Strip> strips;

  ScratchLayout scratch;
  int64_t libraryOffset = 0;
  int64_t keyUnit = keyUnitFor(attention);
  /// A row of scores is whole vectors.
  int64_t paddedKeys = roundUp(attention.keys, kLanes);
  Buffer keyPanels = addPanels(attention.keyWidth);
  Buffer queries = addBuffer(kTileQueries, attention.keyWidth, type);
  Buffer weights = addBuffer(kTileQueries, kTileKeys, type);
};

class Forward final : public AttentionOperation {
public:
  Forward(const Attention &attention, PrimitiveCache &cache)
      : AttentionOperation(attention, cache) {
    planTiles(cache, [&](int64_t queries, int64_t keys, TileProducts &tile) {
      tile.out = &cache.get(overKeys(queries, keys, attention.valueWidth));
    });
  }

private:
  void runHead(const Head &head) const override {
    gatherPanels(head, attention.key, keyPanels);
    gatherRows(head, attention.value, values);
    for (const Strip &strip : strips) {
      gatherStrip(head, strip, attention.query, queries);
      head.clear(sums, 0, strip.queries);
      strip.forEachTile(keysOf(head, strip), [&](const TilePlan &tile) {
        accumulateWeights(computeScores(head, strip, tile, head.floats(scores)),
                          asTile(head, weights, tile), head[sums]);
        tile.products.out->run(head.worker, head[weights].data,
                               head[values].at(tile.firstKey), head[sums].data);
      });
      normalize(head[sums], statistics(head, strip), strip.queries);
      scatterStrip(head, strip, sums, attention.out);
    }
  }

  Buffer values = addBuffer(paddedKeys, attention.valueWidth, type);
  Buffer scores = addBuffer(kTileQueries, kTileKeys, AMPC_F32);
  Buffer sums = addBuffer(kTileQueries, attention.valueWidth, AMPC_F32);
};

/// A score's gradient is its weight times (the weight's gradient less the row's
/// projection). The projection equals the result times its gradient, but the
/// result has 16 bits: an offset that keys and values share would magnify that
/// rounding. So a first sweep over the strip sums it from the tiles themselves.
class Backward final : public AttentionOperation {
public:
  Backward(const AttentionGradient &gradient, PrimitiveCache &cache)
      : AttentionOperation(gradient.forward, cache), gradient(gradient) {
    int64_t keyWidth = attention.keyWidth, valueWidth = attention.valueWidth;
    planTiles(cache, [&](int64_t queries, int64_t keys, TileProducts &tile) {
      tile.weightGradient = &cache.get(againstKeys(queries, keys, valueWidth));
      tile.queryGradient = &cache.get(overKeys(queries, keys, keyWidth));
      tile.keyGradient = &cache.get(overQueries(queries, keys, keyWidth));
      tile.valueGradient = &cache.get(overQueries(queries, keys, valueWidth));
    });
  }

private:
  void runHead(const Head &head) const override {
    gatherPanels(head, attention.key, keyPanels);
    gatherPanels(head, attention.value, valuePanels);
    gatherRows(head, attention.key, keyRows);
    head.clear(keySums);
    head.clear(valueSums);
    for (const Strip &strip : strips) {
      gatherStrip(head, strip, attention.query, queries);
      gatherStrip(head, strip, gradient.outGradient, outGradients);
      head.clear(projections);
      head.clear(querySums, 0, strip.queries);
      KeyRange range = keysOf(head, strip);
      strip.forEachTile(range, [&](const TilePlan &tile) {
        sumProjections(head, strip, tile);
      });
      strip.forEachTile(range, [&](const TilePlan &tile) {
        differentiateTile(head, strip, tile);
      });
      scatterStrip(head, strip, querySums, gradient.queryGradient);
    }
    copyMatrix(head[keySums], head[gradient.keyGradient], attention.keys,
               attention.keyWidth);
    copyMatrix(head[valueSums], head[gradient.valueGradient], attention.keys,
               attention.valueWidth);
  }

  /// A tile's part of a buffer that holds the whole strip.
  static float *partOf(const Head &head, const Buffer &buffer,
                       const Strip &strip, const TilePlan &tile) {
    return head.floats(buffer) + tile.firstKey * strip.queries;
  }

  void sumProjections(const Head &head, const Strip &strip,
                      const TilePlan &tile) const {
    float *gradients = partOf(head, weightGradients, strip, tile);
    tile.products.weightGradient->run(head.worker, head[outGradients].data,
                                      panelsOf(head, valuePanels, tile),
                                      reinterpret_cast<std::byte *>(gradients));
    rebuildWeights(
        computeScores(head, strip, tile, partOf(head, scores, strip, tile)),
        gradients, head.floats(projections), asTile(head, weights, tile));
    tile.products.valueGradient->run(head.worker, head[weights].data,
                                     head[outGradients].data,
                                     head[valueSums].at(tile.firstKey));
  }

  void differentiateTile(const Head &head, const Strip &strip,
                         const TilePlan &tile) const {
    differentiateWeights(
        describeTile(head, strip, tile, partOf(head, scores, strip, tile)),
        partOf(head, weightGradients, strip, tile), head.floats(projections),
        asTile(head, scoreGradients, tile));
    tile.products.keyGradient->run(head.worker, head[scoreGradients].data,
                                   head[queries].data,
                                   head[keySums].at(tile.firstKey));
    tile.products.queryGradient->run(head.worker, head[scoreGradients].data,
                                     head[keyRows].at(tile.firstKey),
                                     head[querySums].data);
  }

  const AttentionGradient &gradient;
  Buffer valuePanels = addPanels(attention.valueWidth);
  Buffer keyRows = addBuffer(paddedKeys, attention.keyWidth, type);
  Buffer outGradients = addBuffer(kTileQueries, attention.valueWidth, type);
  Buffer projections = addBuffer(kTileQueries, 1, AMPC_F32);
  Buffer scores = addBuffer(kTileQueries, paddedKeys, AMPC_F32);
  Buffer weightGradients = addBuffer(kTileQueries, paddedKeys, AMPC_F32);
  Buffer scoreGradients = addBuffer(kTileQueries, kTileKeys, type);
  Buffer querySums = addBuffer(kTileQueries, attention.keyWidth, AMPC_F32);
  Buffer keySums = addBuffer(paddedKeys, attention.keyWidth, AMPC_F32);
  Buffer valueSums = addBuffer(paddedKeys, attention.valueWidth, AMPC_F32);
};

} // namespace

std::unique_ptr<Operation> prepareAttention(const Attention &attention,
                                            PrimitiveCache &cache) {
  return std::make_unique<Forward>(attention, cache);
}

std::unique_ptr<Operation> prepareAttention(const AttentionGradient &gradient,
                                            PrimitiveCache &cache) {
  return std::make_unique<Backward>(gradient, cache);
}

} // namespace ampc::runtime::cpu
