// What a device gives the runtime. Each back end is a shared module beside
// libampc, loaded on first use, so that a machine needs only the libraries of
// the device that it trains on.

#ifndef AMPC_RUNTIME_BACKEND_H
#define AMPC_RUNTIME_BACKEND_H

#include "ampc/ABI/Variant.h"
#include "ampc/Runtime/Ranks.h"

#include <algorithm>
#include <deque>
#include <span>
#include <stdexcept>

namespace ampc::runtime {

/// Any failure of the runtime. The C API turns it into an `ampc_error`.
using Error = std::runtime_error;

inline Error outOfMemory(const std::string &device, size_t bytes) {
  return Error(device + " is out of memory: cannot allocate " +
               std::to_string(bytes) + " more bytes");
}

/// A library's refusal of a call that the compiler can do without.
struct Refusal : Error {
  Refusal(const std::string &message, FusedCall call)
      : Error(message), call(call) {}

  FusedCall call;
};

/// The slower paths that a trainer has had to take, each with its cause.
class Fallbacks {
public:
  void add(std::string reason) {
    if (reasons.size() < kMostKept &&
        std::ranges::find(reasons, reason) == reasons.end())
      reasons.push_back(std::move(reason));
  }
  /// Null beyond the last. The text stays in place as others are added.
  const char *at(size_t index) const {
    return index < reasons.size() ? reasons[index].c_str() : nullptr;
  }

private:
  static constexpr size_t kMostKept = 16;
  std::deque<std::string> reasons;
};

using StepStatus = std::array<float, size_t(StatusField::Size)>;

/// One entry of a program, with its library calls prepared.
class Executable {
public:
  virtual ~Executable() = default;
  /// Scratch memory that `run` needs beyond the arena.
  virtual size_t workspaceBytes() const = 0;
  /// Queues the commands. `bases` is indexed by `Address::base`; a copy to a
  /// null base is left out. Allocates nothing while only inputs and outputs
  /// move.
  virtual void run(std::span<std::byte *const> bases, std::byte *workspace) = 0;
  /// Runs the commands to their end, and gives the seconds that each took.
  virtual std::vector<double> profile(std::span<std::byte *const> bases,
                                      std::byte *workspace) = 0;
  /// Where the latest run's copy of an input is, or null if it made none.
  virtual std::byte *copyOfInput(size_t input) const { return nullptr; }
};

class Backend {
public:
  virtual ~Backend() = default;
  virtual Target target() const { return {}; }
  /// Memory aligned to 256 bytes.
  virtual std::byte *allocate(size_t bytes) = 0;
  virtual void release(std::byte *memory) noexcept = 0;
  /// More than this cannot be had, even where an allocation would seem to work.
  virtual size_t totalMemory() const { return SIZE_MAX; }
  /// What more can be had now, apart from what a host's allocator has cached.
  virtual size_t freeMemory() { return SIZE_MAX; }
  /// Waits for queued work, before memory goes back to the host's allocator.
  virtual void drain() noexcept {}
  /// Whether the device can use memory that the host provides.
  virtual bool reaches(const void *memory) { return true; }
  /// What kernels assume of every operand's address, beyond its element's size.
  virtual size_t operandAlignment() const { return 1; }
  /// Both copies are ordered after queued work. On return the host's memory is
  /// no longer in use.
  virtual void upload(std::byte *to, const void *from, size_t bytes) = 0;
  virtual void download(void *to, const std::byte *from, size_t bytes) = 0;
  virtual void setStream(void *stream) = 0;
  /// The program outlives the result. May throw `Refusal`.
  virtual std::unique_ptr<Executable> prepare(const Program &program,
                                              const Entry &entry) = 0;
  /// Waits for the latest `Publish` command.
  virtual StepStatus awaitStatus() = 0;

  /// Runs the collectives of every executable.
  Ranks ranks{};
  Fallbacks fallbacks;
};

} // namespace ampc::runtime

/// The one symbol that a back end's module exports. The caller owns the result.
extern "C" AMPC_API ampc::runtime::Backend *ampc_create_backend(int device);

#endif // AMPC_RUNTIME_BACKEND_H
