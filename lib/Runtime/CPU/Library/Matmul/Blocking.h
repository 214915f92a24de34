// Chooses the blocks in which a matmul is computed.

#ifndef AMPC_LIB_RUNTIME_CPU_LIBRARY_MATMUL_BLOCKING_H
#define AMPC_LIB_RUNTIME_CPU_LIBRARY_MATMUL_BLOCKING_H

#include "Operation.h"

#include <algorithm>

namespace ampc::runtime::cpu {

/// A dimension cut into blocks, of which the last may be shorter.
struct Axis {
  int64_t size, block;

  int64_t blocks() const { return ceilDiv(size, block); }
  int64_t begin(int64_t index) const { return index * block; }
  int64_t length(int64_t index) const {
    return std::min(block, size - begin(index));
  }
  bool isWhole() const { return block >= size; }
};

/// Cuts `size` into nearly equal blocks of whole units.
inline Axis divide(int64_t size, int64_t parts, int64_t unit) {
  return {size, std::min(size, roundUp(ceilDiv(size, parts), unit))};
}

/// A task computes one block of the result, a block of `depth` at a time.
struct Blocking {
  Axis rows, columns, depth;
  int workers;
  /// Whether several tasks read each block of the right operand. If so it is
  /// packed beforehand, and otherwise by its task, just before use.
  bool sharesRhs;
  /// Whether the product writes the result in place, not through an f32 buffer.
  bool writesInPlace;
};

/// The number of workers to use, which is one if the matmul is too small to
/// split.
int usefulWorkers(const Matmul &matmul, int workers);

Blocking chooseBlocking(const Matmul &matmul, int workers, bool keepsRhs);

} // namespace ampc::runtime::cpu

#endif // AMPC_LIB_RUNTIME_CPU_LIBRARY_MATMUL_BLOCKING_H
