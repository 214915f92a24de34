#include "Card.h"

#include <cstdlib>

#include <cstring>

namespace ampc::runtime::cuda {

Card::Card(int index, const Ranks &ranks, Fallbacks &fallbacks)
    : Context(index), ranks(ranks), fallbacks(fallbacks),
      usesGraphs(!std::getenv("AMPC_NO_CUDA_GRAPHS")) {
  Scope scope(*this);
  void *pinned = nullptr;
  driver().cuMemAllocHost(&pinned, sizeof(StepStatus));
  pinnedStatus = own(pinned, driver().cuMemFreeHost);
  published = createEvent();
  switched = createEvent();
  // The capturing stream is non-blocking. While a blocking stream captures, no
  // thread may use the legacy stream.
  CUstream created = nullptr;
  driver().cuStreamCreate(&created, CU_STREAM_NON_BLOCKING);
  capturing = own(created, driver().cuStreamDestroy);
}

Owned<std::byte *> Card::allocate(size_t bytes) {
  CUdeviceptr memory = 0;
  CUresult status = driver().cuMemAlloc.unchecked(&memory, bytes);
  if (status == CUDA_ERROR_OUT_OF_MEMORY)
    throw outOfMemory(name, bytes);
  check(status, driver().cuMemAlloc.name);
  return {reinterpret_cast<std::byte *>(memory), [this](std::byte *old) {
            destroy(driver().cuMemFree, onDevice(old));
          }};
}

void Card::upload(std::byte *to, const void *from, size_t bytes) {
  std::array<uint32_t, 4> words{};
  if (bytes > sizeof(words) || bytes % sizeof(uint32_t) != 0) {
    driver().cuMemcpyHtoDAsync(onDevice(to), from, bytes, stream);
    driver().cuStreamSynchronize(stream);
    return;
  }
  // A few words are written by memsets, which carry their value with them. So
  // setting a new learning rate does not wait for the device.
  std::memcpy(words.data(), from, bytes);
  for (size_t i = 0; i < bytes / sizeof(uint32_t); ++i)
    driver().cuMemsetD32Async(onDevice(to + i * sizeof(uint32_t)), words[i],
                              size_t(1), stream);
}

Owned<CUevent> Card::createEvent(CUevent_flags flags) {
  CUevent event = nullptr;
  driver().cuEventCreate(&event, flags);
  return own(event, driver().cuEventDestroy);
}

void Card::switchStream(CUstream next) {
  if (next == stream)
    return;
  driver().cuEventRecord(switched.get(), stream);
  driver().cuStreamWaitEvent(next, switched.get(), 0U);
  stream = next;
}

Owned<CUmodule> Card::loadModule(const std::string &ptx) {
  std::array<char, 4096> log{};
  std::array options = {CU_JIT_ERROR_LOG_BUFFER,
                        CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  // The driver takes the size in place of a pointer.
  std::array<void *, 2> values = {log.data(),
                                  reinterpret_cast<void *>(log.size() - 1)};
  CUmodule module = nullptr;
  try {
    driver().cuModuleLoadDataEx(&module, ptx.c_str(), options.size(),
                                options.data(), values.data());
  } catch (const Error &error) {
    throw Error(std::string(error.what()) + (log[0] ? "\n" : "") + log.data());
  }
  return own(module, driver().cuModuleUnload);
}

std::shared_ptr<CUmod_st> Card::getModule(const CudaKernel &kernel) {
  return modules.findOrCreate(kernel.ptx,
                              [&] { return loadModule(kernel.ptx); });
}

void Card::publish(const std::byte *status, CUstream on) {
  driver().cuMemcpyDtoHAsync(pinnedStatus.get(), onDevice(status),
                             sizeof(StepStatus), on);
  // In a capture, only an external event becomes a node of the graph, which
  // each launch then records again.
  driver().cuEventRecordWithFlags(published.get(), on,
                                  on == capturing.get()
                                      ? CU_EVENT_RECORD_EXTERNAL
                                      : CU_EVENT_RECORD_DEFAULT);
}

StepStatus Card::awaitStatus() {
  driver().cuEventSynchronize(published.get());
  return *static_cast<const StepStatus *>(pinnedStatus.get());
}

} // namespace ampc::runtime::cuda
