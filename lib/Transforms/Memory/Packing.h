// Gives ranges of memory their offsets, so that those in use at one time do not
// overlap.

#ifndef AMPC_LIB_TRANSFORMS_MEMORY_PACKING_H
#define AMPC_LIB_TRANSFORMS_MEMORY_PACKING_H

#include <cstdint>
#include <vector>

namespace ampc {

/// A range of the arena, in use from the op at time `first` to that at `last`.
struct Allocation {
  int64_t end() const { return offset + bytes; }
  bool meets(const Allocation &other) const {
    return first <= other.last && other.first <= last;
  }

  int64_t bytes;
  unsigned first, last;
  int64_t offset = 0;
};

/// Sets the offsets, and returns the bytes that the allocations span.
int64_t pack(std::vector<Allocation> &allocations);

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_MEMORY_PACKING_H
