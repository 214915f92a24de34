// What the simulated driver offers beyond cuda.h, to tests and to the stand-ins
// for NVIDIA's libraries. See docs/simulator.md.

#ifndef AMPC_TEST_SIMULATOR_SIMULATOR_H
#define AMPC_TEST_SIMULATOR_SIMULATOR_H

#include <array>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#pragma GCC visibility push(default)
#include <cuda.h>
#include <library_types.h>

namespace sim {

/// Thrown by queued work. It becomes the driver's sticky error, whose text
/// cuGetErrorString gives.
struct Fault : std::runtime_error {
  explicit Fault(const std::string &message,
                 CUresult status = CUDA_ERROR_LAUNCH_FAILED)
      : runtime_error(message), status(status) {}
  CUresult status;
};

/// A setting or a counter, created at zero on first use. The names are listed
/// in docs/simulator.md. `reset` keeps the reference valid.
int64_t &variable(const std::string &name);

/// Adds to a counter, which several threads may do at once.
void count(const std::string &name, int64_t change);

/// Drops queued work and the sticky error, and gives every variable but
/// "liveHandles" and "contextDepth" its first value.
void reset();

/// The last fault, or why the last call was refused.
const std::string &lastMessage();

struct KernelLaunch {
  std::string name;
  std::array<unsigned, 3> grid, threads;
  /// The parameters, in words of 8 bytes.
  std::vector<uint64_t> parameters;
};
/// The kernels that have run while "recordLaunches" was set.
std::vector<KernelLaunch> &launches();

// For library calls.

/// Whether this call is the one that "failIn" counts down to.
bool failsNow();

/// Counts a call in "calls:NAME", and returns the status with which a test
/// wants it to fail: that in "fail:NAME", `general` if `failsNow`, or zero.
int countCall(std::string_view name, int general);

/// The device of the calling thread's context, or -1.
int currentDevice();

/// Records why a call is refused, and prints it.
void explain(const std::string &message);

/// Queues `work`, or adds it to the graph that `stream` is capturing. It runs
/// when something waits for it, and at each replay, so it must own its data.
CUresult enqueue(CUstream stream, std::string name, std::function<void()> work);

/// Whether the range lies in one allocation that the current device reaches.
bool isDeviceMemory(const void *memory, size_t bytes);

// For queued work. Each throws a Fault if out of bounds, and reads do so on
// unwritten memory too.

void read(void *to, const void *from, size_t bytes);
void write(void *to, const void *from, size_t bytes);
/// Fills with junk that counts as unwritten, as a workspace is after a call.
void clobber(void *memory, size_t bytes);

/// Elements are CUDA_R_32F, CUDA_R_16F or CUDA_R_16BF, aligned to their width.
inline bool isFp8(cudaDataType type) {
  return type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2;
}
inline size_t widthOf(cudaDataType type) {
  return type == CUDA_R_32F ? 4 : isFp8(type) ? 1 : 2;
}
float readElement(cudaDataType type, const void *base, int64_t index);
void writeElement(cudaDataType type, void *base, int64_t index, float value);

// For handles.

/// Counts a handle in "liveHandles" until `dispose`.
template <typename Handle, typename Object>
void create(Handle *handle, Object object) {
  count("liveHandles", 1);
  *handle = reinterpret_cast<Handle>(new Object(std::move(object)));
}

template <typename Object, typename Handle>
void dispose(Handle handle) {
  count("liveHandles", -1);
  delete reinterpret_cast<Object *>(handle);
}

} // namespace sim
#pragma GCC visibility pop

#endif // AMPC_TEST_SIMULATOR_SIMULATOR_H
