#include "Matrix.h"

#include <algorithm>
#include <utility>

namespace ampc::runtime::cpu {
namespace {

constexpr int64_t kWordBytes = sizeof(uint32_t);
constexpr int64_t kSlabRows = 32, kCacheLineBytes = 64;

/// Shows a row-major matrix as lines of 32-bit words. A word is one element
/// widened to f32, or a `Height` by `Width` pair of bf16 elements. Elements
/// that are `Stored` in f32 are first rounded to `Type`.
template <ampc_type Type, int64_t Height = 1, int64_t Width = 1,
          ampc_type Stored = Type>
struct Reader {
  static constexpr int64_t kElementBytes = byteWidth(Stored);
  static constexpr int64_t kTileRows = kLanes * Height;
  static constexpr int64_t kTileColumns = kLanes * Width;

  const std::byte *data;
  int64_t stride, rows, columns;

  AMPC_INLINE Reader(Matrix source, int64_t rows, int64_t columns)
      : data(source.data), stride(source.rowStride * kElementBytes), rows(rows),
        columns(columns) {}

  int64_t lines() const { return ceilDiv(rows, Height); }
  int64_t words() const { return ceilDiv(columns, Width); }

  AMPC_INLINE Reader from(int64_t line, int64_t word) const {
    Reader rest = *this;
    rest.data += line * Height * stride + word * Width * kElementBytes;
    rest.rows -= line * Height;
    rest.columns -= word * Width;
    return rest;
  }

  /// The first 16 words, with zeros past the end.
  AMPC_INLINE Words read() const {
    if constexpr (Width == 2 && Stored == Type)
      return load<Words>(data, columns * kElementBytes);
    Words first = widened(data, columns);
    if constexpr (Width == 2) {
      Words second = columns > kLanes
                         ? widened(data + sizeof(Words), columns - kLanes)
                         : Words(0);
      Words pairs;
      pairs.lo = first.even >> 16 | first.odd;
      pairs.hi = second.even >> 16 | second.odd;
      return pairs;
    }
    if constexpr (Height == 1)
      return first;
    if (rows == 1)
      return first >> 16;
    return first >> 16 | widened(data + stride, columns);
  }

  AMPC_INLINE static Words widened(const std::byte *from, int64_t count) {
    Floats elements = loadFloats<Stored>(from, count);
    return Words(Stored == Type ? elements : roundTo<Type>(elements));
  }

  /// Prefetches the same words one tile below. The hardware's prefetcher misses
  /// those when lines are short and far apart.
  AMPC_INLINE void prefetch() const {
    for (int64_t row = 0; row < Height; ++row)
      for (int64_t at = 0; at < kTileColumns * kElementBytes;
           at += kCacheLineBytes)
        __builtin_prefetch(data + (kTileRows + row) * stride + at, /*write*/ 0,
                           /*into L2*/ 2);
  }
};

/// Lines of `length` bytes, `stride` bytes apart.
struct Writer {
  std::byte *data;
  int64_t stride, length;

  AMPC_INLINE Writer from(int64_t line, int64_t word) const {
    return {data + line * stride + word * kWordBytes, stride,
            length - word * kWordBytes};
  }
  AMPC_INLINE void write(Words words) const { store(data, words, length); }
};

template <typename Source>
AMPC_INLINE inline void copyWords(Source source, Writer to) {
  for (int64_t line = 0; line < source.lines(); ++line) {
    int64_t word = 0;
    for (; source.from(line, word).columns >= source.kTileColumns;
         word += kLanes) {
      Source whole = source.from(line, word);
      whole.columns = source.kTileColumns;
      whole.prefetch();
      store(to.from(line, word).data, whole.read());
    }
    if (word < source.words())
      to.from(line, word).write(source.from(line, word).read());
  }
}

/// Four perfect shuffles transpose 16 by 16 words.
AMPC_INLINE inline void transposeTile(Words (&tile)[kLanes]) {
#pragma unroll
  for (int round = 0; round < 4; ++round) {
    Words next[kLanes];
#pragma unroll
    for (int i = 0; i < kLanes / 2; ++i) {
      Words a = tile[i], b = tile[i + kLanes / 2];
      next[2 * i] = __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4,
                                            20, 5, 21, 6, 22, 7, 23);
      next[2 * i + 1] = __builtin_shufflevector(
          a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
    std::memcpy(tile, next, sizeof(tile));
  }
}

template <typename Source>
AMPC_INLINE inline void transposeCorner(Source source, Writer to) {
  Words tile[kLanes];
#pragma unroll
  for (int64_t line = 0; line < kLanes; ++line) {
    source.from(line, 0).prefetch();
    tile[line] = line < source.lines() ? source.from(line, 0).read() : Words(0);
  }
  transposeTile(tile);
#pragma unroll
  for (int64_t word = 0; word < kLanes; ++word)
    if (word < source.words())
      to.from(word, 0).write(tile[word]);
}

/// Transposes a whole tile as four 8 by 8 quarters, for AVX2. Sixteen lines
/// would not fit its registers, and its shuffles are cheap only within each
/// half of a register.
template <typename Source>
AMPC_INLINE inline void transposeQuarters(Source source, Writer to) {
  constexpr int64_t kSide = kLanes / 2;
  using Line [[clang::ext_vector_type(kSide)]] = float;
#pragma unroll
  for (int64_t quarter = 0; quarter < 4; ++quarter) {
    int64_t top = quarter / 2 * kSide, left = quarter % 2 * kSide;
    Line x[kSide], y[kSide];
#pragma unroll
    for (int64_t i = 0; i < kSide; ++i) {
      auto line = Floats(source.from(top + i, 0).read());
      x[i] = left ? line.hi : line.lo;
      if (left)
        source.from(top + i, 0).prefetch();
    }
#pragma unroll
    for (int64_t i = 0; i < kSide; i += 2) {
      y[i] = __builtin_shufflevector(x[i], x[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
      y[i + 1] =
          __builtin_shufflevector(x[i], x[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
#pragma unroll
    for (int64_t i = 0; i < kSide; i += 2) {
      Line a = y[i / 4 * 4 + i % 4 / 2], b = y[i / 4 * 4 + i % 4 / 2 + 2];
      x[i] = __builtin_shufflevector(a, b, 0, 1, 8, 9, 4, 5, 12, 13);
      x[i + 1] = __builtin_shufflevector(a, b, 2, 3, 10, 11, 6, 7, 14, 15);
    }
#pragma unroll
    for (int64_t i = 0; i < kSide / 2; ++i) {
      store(to.from(left + i, top).data,
            __builtin_shufflevector(x[i], x[i + 4], 0, 1, 2, 3, 8, 9, 10, 11));
      store(
          to.from(left + i + 4, top).data,
          __builtin_shufflevector(x[i], x[i + 4], 4, 5, 6, 7, 12, 13, 14, 15));
    }
  }
}

template <typename Source>
AMPC_INLINE inline void transposeWords(Source source, Writer to) {
  bool hasFewRegisters = usesRegisterProducts();
  for (int64_t line = 0; line < source.lines(); line += kLanes) {
    for (int64_t word = 0; word < source.words(); word += kLanes) {
      Source rest = source.from(line, word);
      Writer target = to.from(word, line);
      if (rest.rows < rest.kTileRows || rest.columns < rest.kTileColumns) {
        transposeCorner(rest, target);
        continue;
      }
      // With constant sizes, every check of an edge folds away.
      rest.rows = rest.kTileRows;
      rest.columns = rest.kTileColumns;
      target.length = sizeof(Words);
      if (hasFewRegisters)
        transposeQuarters(rest, target);
      else
        transposeCorner(rest, target);
    }
  }
}

/// Writes lines of words, each made of `Height` by `Width` elements.
template <ampc_type Type, int64_t Height = 1, int64_t Width = 1,
          ampc_type Stored = Type>
void copyAsWords(Matrix from, Writer to, int64_t rows, int64_t columns) {
  vectorized([&]() AMPC_INLINE {
    Matrix transposed{from.data, from.type, from.columnStride};
    if (from.isRowMajor())
      copyWords(Reader<Type, Height, Width, Stored>(from, rows, columns), to);
    else
      transposeWords(
          Reader<Type, Width, Height, Stored>(transposed, columns, rows), to);
  });
}

constexpr auto pairAlongRows = copyAsWords<AMPC_BF16, 1, 2>;

void pairAlongColumns(Matrix from, Writer to, int64_t rows, int64_t columns) {
  if (from.type == AMPC_F32)
    copyAsWords<AMPC_BF16, 2, 1, AMPC_F32>(from, to, rows, columns);
  else
    copyAsWords<AMPC_BF16, 2, 1>(from, to, rows, columns);
}

void widen(Matrix from, Writer to, int64_t rows, int64_t columns) {
  bool isWide = from.type == AMPC_F32;
  withFloatType(isWide ? from.roundsTo : from.type, [&]<ampc_type Type>() {
    if (isWide)
      copyAsWords<Type, 1, 1, AMPC_F32>(from, to, rows, columns);
    else
      copyAsWords<Type>(from, to, rows, columns);
  });
}

void narrow(Matrix from, Matrix to, int64_t rows, int64_t columns) {
  vectorized([&]() AMPC_INLINE {
    withFloatType(to.type, [=]<ampc_type Type>() AMPC_INLINE {
      Reader<AMPC_F32> source{from, rows, columns};
      for (int64_t row = 0; row < rows; ++row) {
        std::byte *line = to.at(row);
        for (int64_t column = 0; column < columns; column += kLanes)
          storeFloats<Type>(line + column * byteWidth(Type),
                            Floats(source.from(row, column).read()),
                            columns - column);
      }
    });
  });
}

} // namespace

void copyMatrix(Matrix from, Matrix to, int64_t rows, int64_t columns) {
  // Two dense matrices are copied as one long row, since short rows would waste
  // most of each vector.
  if (from.isRowMajor() && from.rowStride == columns && to.rowStride == columns)
    columns *= std::exchange(rows, 1);
  int64_t size = byteWidth(to.type);
  Writer writer{to.data, to.rowStride * size, columns * size};
  if (to.type == AMPC_F32)
    widen(from, writer, rows, columns);
  else if (from.type == AMPC_F32)
    narrow(from, to, rows, columns);
  else
    pairAlongRows(from, writer, rows, columns);
}

void addTo(std::byte *sums, const std::byte *terms, int64_t count) {
  vectorized([=]() AMPC_INLINE {
    int64_t bytes = count * kWordBytes;
    for (int64_t at = 0; at < bytes; at += sizeof(Floats))
      store(sums + at,
            load<Floats>(sums + at, bytes - at) +
                load<Floats>(terms + at, bytes - at),
            bytes - at);
  });
}

void addRows(Matrix from, Matrix to, int64_t rows, int64_t columns) {
  for (int64_t row = 1; row < rows; ++row)
    addTo(from.data, from.at(row), columns);
  if (to.data != from.data)
    copyMatrix(from, to, 1, columns);
}

PackedMatrix::PackedMatrix(int64_t rows, int64_t columns, ampc_type type,
                           bool forRegisters)
    : rows(rows), columns(columns),
      paddedRows(type == AMPC_F32 ? rows : roundUp(rows, 4)), width(kLanes),
      type(type) {
  if (!forRegisters) {
    paddedRows = roundUp(rows, type == AMPC_F32 ? 16 : 32);
    width = kPanelColumns;
  }
}

int64_t PackedMatrix::slabs(bool rowMajorSource) const {
  return rowMajorSource ? ceilDiv(rows, kSlabRows)
                        : ceilDiv(columns, kPanelColumns);
}

void PackedMatrix::packSlab(Matrix from, std::byte *to, int64_t slab) const {
  int64_t top = 0, bottom = paddedRows, left = 0, right = columns;
  if (from.isRowMajor()) {
    top = slab * kSlabRows;
    bottom = std::min(bottom, top + kSlabRows);
  } else {
    left = slab * kPanelColumns;
    right = std::min(right, left + kPanelColumns);
  }
  int64_t height = std::min(bottom, rows) - top, size = byteWidth(type);
  for (int64_t column = left; column < right; column += width) {
    int64_t count = std::min(width, right - column);
    std::byte *piece = to + column / width * panelBytes() +
                       (top * width + column % width) * size;
    // The padding is zeroed, since a product may read it.
    if (count < width || bottom > rows)
      std::memset(piece, 0, (bottom - top) * width * size);
    Writer writer{piece, width * kWordBytes, count * kWordBytes};
    auto *copy = type == AMPC_F32 ? widen : pairAlongColumns;
    copy(from.from(top, column), writer, height, count);
  }
}

void PackedMatrix::pack(Matrix from, std::byte *to) const {
  for (int64_t slab = 0; slab < slabs(from.isRowMajor()); ++slab)
    packSlab(from, to, slab);
}

} // namespace ampc::runtime::cpu
