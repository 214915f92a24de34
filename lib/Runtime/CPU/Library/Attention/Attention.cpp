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

/// A tile's place, and the products that it needs.
struct TilePlan {
  int64_t firstKey, keys;
  const Product *scores = nullptr, *out = nullptr;
  const Product *weightGradient = nullptr, *queryGradient = nullptr,
                *keyGradient = nullptr, *valueGradient = nullptr;
};

/// Some queries, and the tiles that cover the keys that they see.
struct Strip {
  int64_t firstQuery, queries;
  std::vector<TilePlan> tiles;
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

  void clear(const Buffer &buffer, int64_t firstRow = 0) const {
    Matrix matrix = (*this)[buffer];
    std::fill(matrix.at(firstRow), matrix.at(buffer.rows), std::byte(0));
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

  /// Lists the tiles that hold a visible score. `addProducts(queries, tile)`
  /// completes each.
  template <typename AddProducts>
  void planTiles(PrimitiveCache &cache, const AddProducts &addProducts) {
    Axis rows{attention.queries, stripQueriesFor(attention)};
    for (int64_t row = 0; row < rows.blocks(); ++row) {
      Strip strip{rows.begin(row), rows.length(row), {}};
      int64_t seen = attention.keys;
      if (attention.causal)
        seen = std::min(seen, strip.firstQuery + strip.queries);
      Axis columns{roundUp(seen, kLanes), kTileKeys};
      for (int64_t column = 0; column < columns.blocks(); ++column) {
        TilePlan tile{columns.begin(column), columns.length(column)};
        tile.scores =
            &cache.get(againstKeys(strip.queries, tile, attention.keyWidth));
        addProducts(strip.queries, tile);
        strip.tiles.push_back(tile);
      }
      strips.push_back(std::move(strip));
    }
    libraryOffset = scratch.add(cache.scratchBytes());
  }

  /// [queries, width] x [keys, width]^T
  ProductShape againstKeys(int64_t queries, const TilePlan &tile,
                           int64_t width) const {
    return {.m = queries,
            .n = tile.keys,
            .k = width,
            .type = type,
            .rhs = Layout::ColumnMajor};
  }

  /// [queries, keys] x [keys, width], summed along the strip.
  ProductShape overKeys(int64_t queries, const TilePlan &tile,
                        int64_t width) const {
    return {.m = queries,
            .n = width,
            .k = tile.keys,
            .type = type,
            .accumulates = tile.firstKey > 0};
  }

  /// [queries, keys]^T x [queries, width], summed over the strips.
  ProductShape overQueries(int64_t queries, const TilePlan &tile,
                           int64_t width) const {
    return {.m = tile.keys,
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

  void gatherKeysAndValues(const Head &head) const {
    copyMatrix(head[attention.key], head[keys], attention.keys, keys.columns);
    copyMatrix(head[attention.value], head[values], attention.keys,
               values.columns);
    head.clear(keys, attention.keys);
    head.clear(values, attention.keys);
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
    tile.scores->run(head.worker, head[queries].data,
                     head[keys].at(tile.firstKey),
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
            .statistics = statistics(head, strip)};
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
  /// Keys and values get zero rows, so that a row of scores is whole vectors.
  int64_t paddedKeys = roundUp(attention.keys, kLanes);
  Buffer keys = addBuffer(paddedKeys, attention.keyWidth, type);
  Buffer values = addBuffer(paddedKeys, attention.valueWidth, type);
  Buffer queries = addBuffer(kTileQueries, attention.keyWidth, type);
  Buffer weights = addBuffer(kTileQueries, kTileKeys, type);
};

class Forward final : public AttentionOperation {
public:
  Forward(const Attention &attention, PrimitiveCache &cache)
      : AttentionOperation(attention, cache) {
    planTiles(cache, [&](int64_t queries, TilePlan &tile) {
      tile.out = &cache.get(overKeys(queries, tile, attention.valueWidth));
    });
  }

private:
  void runHead(const Head &head) const override {
    gatherKeysAndValues(head);
    for (const Strip &strip : strips) {
      gatherStrip(head, strip, attention.query, queries);
      for (const TilePlan &tile : strip.tiles) {
        accumulateWeights(computeScores(head, strip, tile, head.floats(scores)),
                          asTile(head, weights, tile), head[sums]);
        tile.out->run(head.worker, head[weights].data,
                      head[values].at(tile.firstKey), head[sums].data);
      }
      normalize(head[sums], statistics(head, strip), strip.queries);
      scatterStrip(head, strip, sums, attention.out);
    }
  }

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
    planTiles(cache, [&](int64_t queries, TilePlan &tile) {
      tile.weightGradient = &cache.get(againstKeys(queries, tile, valueWidth));
      tile.queryGradient = &cache.get(overKeys(queries, tile, keyWidth));
      tile.keyGradient = &cache.get(overQueries(queries, tile, keyWidth));
      tile.valueGradient = &cache.get(overQueries(queries, tile, valueWidth));
    });
  }

private:
  void runHead(const Head &head) const override {
    gatherKeysAndValues(head);
    head.clear(keySums);
    head.clear(valueSums);
    for (const Strip &strip : strips) {
      gatherStrip(head, strip, attention.query, queries);
      gatherStrip(head, strip, gradient.outGradient, outGradients);
      head.clear(projections);
      for (const TilePlan &tile : strip.tiles)
        sumProjections(head, strip, tile);
      for (const TilePlan &tile : strip.tiles)
        differentiateTile(head, strip, tile);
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
    tile.weightGradient->run(head.worker, head[outGradients].data,
                             head[values].at(tile.firstKey),
                             reinterpret_cast<std::byte *>(gradients));
    rebuildWeights(
        computeScores(head, strip, tile, partOf(head, scores, strip, tile)),
        gradients, head.floats(projections), asTile(head, weights, tile));
    tile.valueGradient->run(head.worker, head[weights].data,
                            head[outGradients].data,
                            head[valueSums].at(tile.firstKey));
  }

  void differentiateTile(const Head &head, const Strip &strip,
                         const TilePlan &tile) const {
    differentiateWeights(
        describeTile(head, strip, tile, partOf(head, scores, strip, tile)),
        partOf(head, weightGradients, strip, tile), head.floats(projections),
        asTile(head, scoreGradients, tile));
    tile.keyGradient->run(head.worker, head[scoreGradients].data,
                          head[queries].data, head[keySums].at(tile.firstKey));
    tile.queryGradient->run(head.worker, head[scoreGradients].data,
                            head[keys].at(tile.firstKey), head[querySums].data);
  }

  const AttentionGradient &gradient;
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
