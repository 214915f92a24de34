#include "Memory.h"
#include "State.h"

#include <algorithm>
#include <map>
#include <sstream>

using namespace sim;
using std::to_string;

static std::multimap<uint64_t, Region> &regions() {
  static auto &regions = *new std::multimap<uint64_t, Region>;
  return regions;
}

std::string sim::hex(uint64_t address) {
  return (std::ostringstream() << "0x" << std::hex << address).str();
}

void Clock::startWork() {
  if (several > Stamp(1) << 31) {
    for (auto &[address, region] : regions())
      region.forgetStamps();
    several = 1;
  }
  launch = block = phase = thread = ++several;
}

void Clock::startBlock(unsigned threads) {
  startPhase(threads);
  block = phase;
}

void Clock::startPhase(unsigned threads) {
  phase = several + 1;
  several = phase + threads;
}

/// calloc touches no page, so a large workspace costs only what is used.
static Stamp *allocateStamps(size_t count) {
  return static_cast<Stamp *>(std::calloc(count + 1, sizeof(Stamp)));
}

Region::Region(Space space, uint64_t address, void *data, size_t size,
               int device)
    : space(space), address(address), data(static_cast<std::byte *>(data)),
      size(size), device(device), writers(allocateStamps(size), std::free),
      readers(allocateStamps(size), std::free) {}

Stamp Region::lastWrite(uint64_t at, size_t bytes) const {
  const Stamp *first = &writers[at - address];
  return *std::max_element(first, first + bytes);
}

void Region::markWritten(uint64_t at, size_t bytes) {
  std::fill_n(&writers[at - address], bytes, 1);
}

void Region::clobber(uint64_t at, size_t bytes) {
  size_t first = at - address;
  // All ones is a NaN in every float type.
  std::fill_n(data + first, bytes, std::byte(0xff));
  std::fill_n(&writers[first], bytes, 0);
  std::fill_n(&readers[first], bytes, 0);
}

void Region::forgetStamps() {
  for (size_t i = 0; i < size; ++i) {
    writers[i] = writers[i] != 0;
    readers[i] = 0;
  }
}

void Region::reject(const std::string &access, uint64_t at,
                    size_t bytes) const {
  auto describe = [&](size_t offset) {
    return std::string(space == Space::Shared ? "shared" : "global") +
           " memory at byte " + to_string(offset) + " of the " +
           to_string(size) + " at " + hex(address);
  };
  auto race = [&](size_t offset, const char *other, Stamp stamp) {
    return Fault("race on " + describe(offset) + ": this " + access +
                 " and a " + other + " by another " +
                 (stamp < now.block ? "block" : "thread") +
                 " have no barrier between them");
  };
  for (size_t i = at - address; i < at - address + bytes; ++i) {
    if (access == "read" && !writers[i])
      throw Fault("read of unwritten " + describe(i));
    if (access == "write" && !now.follows(readers[i]))
      throw race(i, "read", readers[i]);
    if (!now.follows(writers[i]))
      throw race(i, "write", writers[i]);
  }
  std::abort();
}

Region &sim::addRegion(void *memory, size_t bytes, int device) {
  uint64_t address = addressOf(memory);
  return regions()
      .emplace(address, Region(Space::Global, address, memory, bytes, device))
      ->second;
}

void sim::removeRegion(const Region &region) {
  auto item = regions().lower_bound(region.address);
  while (&item->second != &region)
    ++item;
  regions().erase(item);
}

Region *sim::findRegion(uint64_t address, size_t bytes) {
  for (auto item = regions().upper_bound(address); item != regions().begin();)
    if ((--item)->second.holds(address, bytes))
      return &item->second;
  return nullptr;
}

static bool reaches(const Region &region) {
  return region.device == Region::kEveryDevice ||
         region.device == currentDevice();
}

Region &sim::reachRegion(uint64_t address, size_t bytes) {
  Region *region = findRegion(address, bytes);
  if (region && reaches(*region))
    return *region;
  std::string message = "access of " + to_string(bytes) + " bytes at ";
  if (region) {
    message +=
        hex(address) + ", which belongs to device " + to_string(region->device);
  } else if (auto after = regions().upper_bound(address);
             after != regions().begin()) {
    const Region &before = std::prev(after)->second;
    message = "out-of-bounds " + message + "byte " +
              to_string(address - before.address) + " of the " +
              to_string(before.size) + " at " + hex(before.address);
  } else {
    message = "out-of-bounds " + message + hex(address);
  }
  throw Fault(message, CUDA_ERROR_ILLEGAL_ADDRESS);
}

bool sim::isDeviceMemory(const void *memory, size_t bytes) {
  Lock lock;
  Region *region = findRegion(addressOf(memory), bytes);
  return region && reaches(*region);
}

void sim::read(void *to, const void *from, size_t bytes) {
  reachRegion(addressOf(from), bytes).load(to, addressOf(from), bytes);
}

void sim::write(void *to, const void *from, size_t bytes) {
  reachRegion(addressOf(to), bytes).store(addressOf(to), from, bytes);
}

void sim::clobber(void *memory, size_t bytes) {
  if (bytes)
    reachRegion(addressOf(memory), bytes).clobber(addressOf(memory), bytes);
}
