// The functions that simulator.py calls.

#include "Driver/Streams.h"
#include "Memory.h"

using namespace sim;

#pragma GCC visibility push(default)
extern "C" {

int64_t *simVariable(const char *name) { return &variable(name); }
const char *simLastMessage() { return lastMessage().c_str(); }
void simReset() { reset(); }
void simEditPtx(const char *(*edit)(const char *)) { editPtx = edit; }

/// Makes the caller's memory device memory, until `simReclaim`.
Region *simLend(void *memory, size_t bytes, int device) {
  Lock lock;
  Region &region = addRegion(memory, bytes, device);
  region.markWritten();
  return &region;
}

void simReclaim(Region *region) {
  Lock lock;
  removeRegion(*region);
}

void simClobber(Region *region) {
  Lock lock;
  region->clobber(region->address, region->size);
}

/// The host has written there, as a collective's library would on the card.
void simNoteWrite(void *memory, size_t bytes) {
  Lock lock;
  if (Region *region = findRegion(addressOf(memory), bytes))
    region->markWritten(addressOf(memory), bytes);
}

void simAllow(Region *arena, int64_t launch, size_t offset, size_t size) {
  Lock lock;
  arena->buffersOfLaunch[launch].emplace_back(offset, size);
}

bool simIsUnwritten(Region *region) {
  Lock lock;
  return !region->lastWrite(region->address, region->size);
}

/// Runs all queued work without counting a wait. Returns the sticky error.
CUresult simFinish() {
  Lock lock;
  finishEverything();
  return stickyError();
}

} // extern "C"
#pragma GCC visibility pop
