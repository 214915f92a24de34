// Compiled for the GPU: writes attention's dropout mask as 16-bit ones and
// zeros. A thread writes 16 bytes at a time.

#include "ampc/ABI/Random.h"

using namespace ampc::random;

using Piece = uint32_t __attribute__((ext_vector_type(4)));
static_assert(kGroupSize * sizeof(uint16_t) == sizeof(Piece));

/// A piece is one group of random numbers. `one` is the bit pattern of 1.0 in
/// the mask's type.
extern "C" __attribute__((nvptx_kernel)) void
dropoutMask(Piece *mask, const uint64_t *randomKey, uint64_t firstGroup,
            uint32_t pieces, uint32_t least, uint32_t one) {
  uint64_t key = *randomKey;
  uint32_t threads = __nvvm_read_ptx_sreg_ntid_x();
#pragma nounroll
  for (uint32_t piece = __nvvm_read_ptx_sreg_ctaid_x() * threads +
                        __nvvm_read_ptx_sreg_tid_x();
       piece < pieces; piece += __nvvm_read_ptx_sreg_nctaid_x() * threads) {
    Group group = Group::at(key, firstGroup + piece);
    auto pair = [&](uint32_t place) {
      return (group.draw(place) >= least ? one : 0) |
             (group.draw(place + 1) >= least ? one << 16 : 0);
    };
    mask[piece] = {pair(0), pair(2), pair(4), pair(6)};
  }
}
