// Allocations, and copies between them and the host.

#include "../Memory.h"
#include "Streams.h"

#include <new>

using namespace sim;

static constexpr std::align_val_t kAlignment{256};

static void *toPointer(CUdeviceptr address) {
  return reinterpret_cast<void *>(address);
}

static Region &allocate(size_t bytes, int device) {
  requireNoCapture();
  require(bytes > 0, CUDA_ERROR_INVALID_VALUE, "the size is zero");
  require(bytes <= uint64_t(variable("largestAllocation")),
          CUDA_ERROR_OUT_OF_MEMORY, "");
  // The gap keeps an overrun out of the next allocation.
  void *memory = operator new(bytes + 4096, kAlignment, std::nothrow);
  require(memory, CUDA_ERROR_OUT_OF_MEMORY, "");
  ++variable("allocations");
  ++variable("liveHandles");
  std::memset(memory, 0xff, bytes);
  return addRegion(memory, bytes, device);
}

/// The driver waits for the device before it frees.
static void release(void *memory, bool pinned) {
  requireNoCapture();
  Region *region = findRegion(addressOf(memory), 1);
  require(region && region->data == memory && region->pinned == pinned,
          CUDA_ERROR_INVALID_VALUE, "no such allocation");
  ++variable("hostWaits");
  finishEverything();
  removeRegion(*region);
  operator delete(memory, kAlignment);
  --variable("liveHandles");
}

CUresult cuMemAlloc(CUdeviceptr *memory, size_t bytes) {
  return call(__func__, Needs::Context,
              [&] { *memory = allocate(bytes, currentDevice()).address; });
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
  return call(__func__, Needs::Context,
              [&] { *free = *total = size_t(variable("largestAllocation")); });
}

CUresult cuMemFree(CUdeviceptr memory) {
  return call(__func__, Needs::ContextToRelease,
              [&] { release(toPointer(memory), /*pinned=*/false); });
}

CUresult cuMemAllocHost(void **memory, size_t bytes) {
  return call(__func__, Needs::Context, [&] {
    Region &region = allocate(bytes, Region::kEveryDevice);
    region.pinned = true;
    region.markWritten();
    *memory = region.data;
  });
}

CUresult cuMemFreeHost(void *memory) {
  return call(__func__, Needs::ContextToRelease,
              [&] { release(memory, /*pinned=*/true); });
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute name,
                               CUdeviceptr memory) {
  return call(__func__, Needs::Context, [&] {
    Region *region = findRegion(memory, 1);
    require(region, CUDA_ERROR_INVALID_VALUE, "");
    if (name == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
      *static_cast<int *>(value) = std::max(region->device, 0);
      return;
    }
    require(name == CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
            CUDA_ERROR_NOT_SUPPORTED, "the attribute is not simulated");
    require(isDeviceMemory(toPointer(memory), 1), CUDA_ERROR_INVALID_VALUE, "");
    *static_cast<CUdeviceptr *>(value) = memory;
  });
}

static void requireDeviceMemory(CUdeviceptr address, size_t bytes) {
  require(!bytes || isDeviceMemory(toPointer(address), bytes),
          CUDA_ERROR_INVALID_VALUE, "the range is not within one allocation");
}

static void queueCopy(CUstream stream, CUdeviceptr to, CUdeviceptr from,
                      size_t bytes) {
  requireDeviceMemory(to, bytes);
  requireDeviceMemory(from, bytes);
  require(to + bytes <= from || from + bytes <= to, CUDA_ERROR_INVALID_VALUE,
          "the ranges overlap");
  if (bytes)
    append(stream, {.name = "copy", .work = [=] {
                      std::vector<std::byte> values(bytes);
                      read(values.data(), toPointer(from), bytes);
                      write(toPointer(to), values.data(), bytes);
                    }});
}

static bool isPinned(const void *memory) {
  Region *region = findRegion(addressOf(memory), 1);
  return region && region->pinned;
}

static void requirePinnedInCapture(CUstream stream) {
  if (const Frontier &frontier = resolve(stream).frontier; frontier.isOpen())
    breakCapture(*frontier.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                 "a captured copy needs page-locked host memory");
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes,
                       CUstream stream) {
  return call(__func__, Needs::Context,
              [&] { queueCopy(stream, to, from, bytes); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes,
                           CUstream stream) {
  return call(__func__, Needs::Context, [&] {
    if (isPinned(from))
      return queueCopy(stream, to, addressOf(from), bytes);
    // Pageable memory is staged before the call returns.
    requirePinnedInCapture(stream);
    requireDeviceMemory(to, bytes);
    std::string staged(static_cast<const char *>(from), bytes);
    if (bytes)
      append(stream, {.name = "copy", .work = [=] {
                        write(toPointer(to), staged.data(), bytes);
                      }});
  });
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes,
                           CUstream stream) {
  return call(__func__, Needs::Context, [&] {
    if (isPinned(to))
      return queueCopy(stream, addressOf(to), from, bytes);
    // A copy to pageable memory may finish before the call returns, or not.
    requirePinnedInCapture(stream);
    requireDeviceMemory(from, bytes);
    if (bytes)
      append(stream, {.name = "copy",
                      .work = [=] { read(to, toPointer(from), bytes); }});
  });
}

template <typename T>
static void queueFill(CUstream stream, CUdeviceptr to, T value, size_t count) {
  requireDeviceMemory(to, count * sizeof(T));
  require(to % sizeof(T) == 0, CUDA_ERROR_INVALID_VALUE,
          "the address is misaligned");
  if (count)
    append(stream, {.name = "fill", .work = [=] {
                      write(toPointer(to), std::vector<T>(count, value).data(),
                            count * sizeof(T));
                    }});
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count,
                         CUstream stream) {
  return call(__func__, Needs::Context,
              [&] { queueFill(stream, to, value, count); });
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count,
                          CUstream stream) {
  return call(__func__, Needs::Context,
              [&] { queueFill(stream, to, value, count); });
}
