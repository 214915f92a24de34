// Memory that knows its bounds, and who last wrote and read each byte.

#ifndef AMPC_TEST_SIMULATOR_MEMORY_H
#define AMPC_TEST_SIMULATOR_MEMORY_H

#include "Simulator.h"

#include <cstring>
#include <map>
#include <memory>

namespace sim {

/// Names one thread between two barriers. Zero is "never".
using Stamp = uint32_t;

/// Blocks run one at a time, and each phase between barriers takes a fresh
/// range of stamps. So comparing numbers tells whether hardware would order an
/// earlier access before the running thread's.
struct Clock {
  /// The first stamps of the running launch, block and phase.
  Stamp launch = 1, block = 1, phase = 1;
  Stamp thread = 1;
  /// Stands for more than one thread of this phase, and ends its range.
  Stamp several = 1;

  bool follows(Stamp earlier) const {
    return (earlier < launch) | (earlier - block < phase - block) |
           (earlier == thread);
  }

  /// Starts queued work, which follows all that ran before.
  void startWork();
  void startBlock(unsigned threads);
  void startPhase(unsigned threads);
};

inline Clock now;

enum class Space : uint8_t { Generic, Global, Shared, Param };

/// An allocation, a shared variable or a kernel parameter.
class Region {
public:
  static constexpr int kEveryDevice = -1;

  /// `data` holds the bytes that a kernel sees at `address`. None is written.
  Region(Space space, uint64_t address, void *data, size_t size,
         int device = kEveryDevice);

  bool holds(uint64_t at, size_t bytes) const {
    return at - address <= size && bytes <= size - (at - address);
  }

  void load(void *to, uint64_t at, size_t bytes) {
    size_t first = at - address;
    const Clock clock = now;
    bool sound = true;
    for (size_t i = first; i < first + bytes; ++i) {
      sound &= writers[i] != 0;
      sound &= clock.follows(writers[i]);
    }
    if (!sound)
      reject("read", at, bytes);
    for (size_t i = first; i < first + bytes; ++i) {
      Stamp reader = readers[i];
      Stamp rival = reader < clock.block ? reader : clock.several;
      readers[i] = clock.follows(reader) ? clock.thread : rival;
    }
    std::memcpy(to, data + first, bytes);
  }

  void store(uint64_t at, const void *from, size_t bytes) {
    size_t first = at - address;
    const Clock clock = now;
    bool afterReads = true, afterWrites = true;
    for (size_t i = first; i < first + bytes; ++i) {
      afterReads &= clock.follows(readers[i]);
      afterWrites &= clock.follows(writers[i]);
    }
    // Threads that write the same value agree in any order.
    if (!afterReads ||
        (!afterWrites && std::memcmp(data + first, from, bytes) != 0))
      reject("write", at, bytes);
    std::fill_n(&writers[first], bytes, clock.thread);
    std::memcpy(data + first, from, bytes);
  }

  /// The stamp of the latest write to a range.
  Stamp lastWrite(uint64_t at, size_t bytes) const;
  /// Counts a range, or else every byte, as written long ago.
  void markWritten(uint64_t at, size_t bytes);
  void markWritten() { markWritten(address, size); }
  /// Fills a range with junk that counts as unwritten.
  void clobber(uint64_t at, size_t bytes);
  /// Keeps only whether each byte is written, so that stamps can start again.
  void forgetStamps();

  const Space space;
  const uint64_t address;
  std::byte *const data;
  const size_t size;
  const int device;
  /// Page-locked host memory, which the host may write at any time.
  bool pinned = false;
  /// For an arena: the offset and size of each buffer that a launch may touch,
  /// by its number in "kernelsRun". Other launches may touch all of it.
  using Buffers = std::vector<std::pair<size_t, size_t>>;
  std::map<int64_t, Buffers> buffersOfLaunch;

private:
  [[noreturn]] void reject(const std::string &access, uint64_t at,
                           size_t bytes) const;

  using Stamps = std::unique_ptr<Stamp[], decltype(&std::free)>;
  Stamps writers, readers;
};

/// Device memory is host memory at the same address. Regions may overlap.
Region &addRegion(void *memory, size_t bytes, int device);
void removeRegion(const Region &region);
/// The region of any device that holds the whole range, or null.
Region *findRegion(uint64_t address, size_t bytes);
/// As above, but throws unless the current device reaches it.
Region &reachRegion(uint64_t address, size_t bytes);

std::string hex(uint64_t address);

inline uint64_t addressOf(const void *memory) {
  return reinterpret_cast<uint64_t>(memory);
}

} // namespace sim

#endif // AMPC_TEST_SIMULATOR_MEMORY_H
