// Neither of two greedy orders always wins, so both are tried. The first suits
// a few large tensors, and the second the nested lives of activations.

#include "Packing.h"

#include "llvm/ADT/STLExtras.h"

using namespace ampc;

/// The largest goes first, each into the lowest gap that is free for all of its
/// life.
static void placeLargestFirst(std::vector<Allocation> &allocations) {
  llvm::SmallVector<Allocation *> bySize(llvm::make_pointer_range(allocations));
  llvm::sort(bySize, [](Allocation *lhs, Allocation *rhs) {
    return std::tie(rhs->bytes, lhs) < std::tie(lhs->bytes, rhs);
  });
  std::vector<Allocation> byOffset;
  for (Allocation *next : bySize) {
    for (const Allocation &placed : byOffset) {
      if (!placed.meets(*next))
        continue;
      if (next->end() <= placed.offset)
        break;
      next->offset = std::max(next->offset, placed.end());
    }
    byOffset.insert(std::ranges::upper_bound(byOffset, next->offset, {},
                                             &Allocation::offset),
                    *next);
  }
}

/// Fills the arena from the bottom. Of those that can lie lowest, the one that
/// takes the most bytes for the longest goes next.
static void placeLowestFirst(std::vector<Allocation> &allocations) {
  llvm::SmallVector<Allocation *> left(llvm::make_pointer_range(allocations));
  auto area = [](const Allocation *each) {
    return double(each->bytes) * (each->last - each->first + 1);
  };
  llvm::sort(left, [&](Allocation *lhs, Allocation *rhs) {
    return std::pair(area(rhs), lhs) < std::pair(area(lhs), rhs);
  });
  while (!left.empty()) {
    auto *lowest = std::ranges::min_element(left, {}, &Allocation::offset);
    const Allocation &placed = **lowest;
    left.erase(lowest);
    for (Allocation *other : left)
      if (other->meets(placed))
        other->offset = std::max(other->offset, placed.end());
  }
}

static int64_t extentOf(const std::vector<Allocation> &allocations) {
  int64_t extent = 0;
  for (const Allocation &allocation : allocations)
    extent = std::max(extent, allocation.end());
  return extent;
}

int64_t ampc::pack(std::vector<Allocation> &allocations) {
  std::vector<Allocation> other = allocations;
  placeLargestFirst(allocations);
  placeLowestFirst(other);
  if (extentOf(other) < extentOf(allocations))
    allocations = std::move(other);
  return extentOf(allocations);
}
