// A named device: its back end, its memory, and what it accepts from the host.

#ifndef AMPC_RUNTIME_DEVICE_H
#define AMPC_RUNTIME_DEVICE_H

#include "ampc/Runtime/Backend.h"

#include <algorithm>
#include <string_view>

namespace ampc::runtime {

struct Release {
  Backend *backend;
  size_t bytes;
  /// All null if the memory is the back end's own.
  ampc_allocator allocator{};

  void operator()(std::byte *memory) const;
};

/// Device memory, which must not outlive its device.
using Memory = std::unique_ptr<std::byte, Release>;

inline size_t capacityOf(const Memory &memory) {
  return memory ? memory.get_deleter().bytes : 0;
}

class Device {
public:
  /// Loads the back end of "cpu", "cuda" or "cuda:N".
  explicit Device(std::string_view name);

  Backend &backend() { return *implementation; }
  const std::string &getTargetName() const { return targetName; }

  void setAllocator(const ampc_allocator &given) { allocator = given; }
  Memory allocate(size_t bytes);
  bool hasRoomFor(size_t bytes);
  /// Memory that repeats `pattern`, or holds zeros if that is empty.
  Memory allocateFilled(size_t bytes, std::span<const std::byte> pattern);

  void checkTarget(const Program &program) const;
  /// Errors call the tensor `role` `tensorName`, such as: input "tokens".
  void checkAddress(const ampc_tensor &tensor, ampc_role role,
                    std::string_view tensorName);
  /// Checks memory that kernels use where it lies. `describe` names it.
  void checkOperand(const void *data, size_t elementBytes,
                    const auto &describe) {
    size_t alignment =
        std::max(elementBytes, implementation->operandAlignment());
    if (std::string problem = findProblem(data, alignment); !problem.empty())
      throw Error(describe() + problem);
  }

private:
  /// Why the device cannot use the memory, or nothing.
  std::string findProblem(const void *data, size_t alignment);

  std::string name, targetName;
  std::unique_ptr<Backend> implementation;
  ampc_allocator allocator{};
};

} // namespace ampc::runtime

#endif // AMPC_RUNTIME_DEVICE_H
