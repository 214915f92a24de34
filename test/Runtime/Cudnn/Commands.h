// Attention commands, laid out in an arena as the compiler might.

#ifndef AMPC_TEST_RUNTIME_CUDNN_COMMANDS_H
#define AMPC_TEST_RUNTIME_CUDNN_COMMANDS_H

#include "ampc/ABI/Program.h"

#include <utility>

namespace ampc::runtime {

struct Sizes {
  int64_t batch = 2, heads = 3, queries = 5, keys = 7;
  int64_t keyWidth = 16, valueWidth = 8, groupSize = 1;
};

enum class Arrangement {
  /// Query, key and value lie side by side in each position's row.
  Packed,
  /// Each is [batch, head, position, feature].
  ByHead,
  /// All heads share one key and one value.
  SharedHead
};

struct Layer {
  Layer(const Sizes &s, ampc_type type, Arrangement arrangement, bool causal) {
    auto dense = [&](int64_t positions, int64_t width) -> Strided<4> {
      int64_t row = s.heads * width;
      return {take(s.batch * positions * row * 2),
              type,
              {positions * row, row, width, 1}};
    };
    auto operand = [&](int64_t positions, int64_t width) {
      Strided<4> made = dense(positions, width);
      if (arrangement == Arrangement::ByHead)
        made.strides = {made.strides[0], width, positions * width, 1};
      return made;
    };
    Attention &forward = backward.forward;
    forward = {s.batch,
               s.heads,
               s.queries,
               s.keys,
               s.keyWidth,
               s.valueWidth,
               /*scale=*/0.3F,
               /*dropout=*/0,
               causal,
               operand(s.queries, s.keyWidth),
               operand(s.keys, s.keyWidth),
               operand(s.keys, s.valueWidth),
               dense(s.queries, s.valueWidth),
               /*mask=*/{},
               /*randomKey=*/{},
               take(s.batch * s.heads * s.queries * 8)};
    forward.groupSize = s.groupSize;
    if (arrangement == Arrangement::SharedHead)
      forward.key.strides[2] = forward.value.strides[2] = 0;
    if (arrangement == Arrangement::Packed) {
      int64_t row = s.heads * (2 * s.keyWidth + s.valueWidth);
      int64_t sequence = std::max(s.queries, s.keys) * row;
      Address next = take(s.batch * sequence * 2);
      for (Strided<4> *view : {&forward.query, &forward.key, &forward.value}) {
        *view = {next, type, {sequence, row, view->strides[2], 1}};
        next.offset += s.heads * s.keyWidth * 2;
      }
    }
    backward.outGradient = operand(s.queries, s.valueWidth);
    backward.queryGradient = dense(s.queries, s.keyWidth);
    backward.keyGradient = dense(s.keys, s.keyWidth);
    backward.valueGradient = dense(s.keys, s.valueWidth);
  }

  /// `varies` tells along which of batch, head and query it does.
  Layer &withMask(ampc_type type, std::array<bool, 3> varies) {
    Attention &forward = backward.forward;
    std::array sizes{forward.batch, forward.heads, forward.queries};
    Strided<4> mask{{}, type, {0, 0, 0, 1}};
    int64_t extent = (forward.keys + 7) / 8 * 8;
    for (size_t dim : {2, 1, 0})
      if (varies[dim])
        mask.strides[dim] = std::exchange(extent, extent * sizes[dim]);
    mask.address = take(extent * int64_t(byteWidth(type)));
    forward.mask = mask;
    return *this;
  }

  Layer &withMaskGradient() {
    const Attention &f = backward.forward;
    backward.maskGradient = take(f.batch * f.heads * f.queries * f.keys * 2);
    return *this;
  }

  Layer &withLengths() {
    backward.forward.lengths = take(backward.forward.batch * 8);
    return *this;
  }

  Layer &withDropout() {
    backward.forward.dropout = 0.1F;
    backward.forward.randomKey = take(8);
    return *this;
  }

  template <typename Setting>
  Layer &with(Setting Attention::*setting, auto value) {
    backward.forward.*setting = value;
    return *this;
  }

  Address take(int64_t bytes) {
    Address taken{0, arenaBytes};
    arenaBytes += (bytes + 255) / 256 * 256;
    return taken;
  }

  int64_t arenaBytes = 0;
  AttentionGradient backward;
};

} // namespace ampc::runtime

#endif // AMPC_TEST_RUNTIME_CUDNN_COMMANDS_H
