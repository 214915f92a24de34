#include "ampc/Runtime/Device.h"
#include "Tensors.h"

#include <algorithm>
#include <charconv>
#include <dlfcn.h>
#include <filesystem>

namespace ampc::runtime {

/// The module stays loaded for good, as its threads may outlive any trainer.
static std::unique_ptr<Backend> loadBackend(const std::string &kind,
                                            int index) {
  Dl_info self{};
  if (!dladdr(reinterpret_cast<void *>(&loadBackend), &self))
    throw Error("cannot tell where libampc was loaded from");
  auto path = std::filesystem::path(self.dli_fname)
                  .replace_filename("libampc-" + kind + ".so");
  void *module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void *create = module ? dlsym(module, "ampc_create_backend") : nullptr;
  if (!create)
    throw Error("cannot load the " + kind + " back end: " + dlerror());
  return std::unique_ptr<Backend>(
      reinterpret_cast<decltype(&ampc_create_backend)>(create)(index));
}

static std::optional<int> parseCudaIndex(std::string_view name) {
  constexpr std::string_view kPrefix = "cuda:";
  if (name == "cuda")
    return 0;
  if (!name.starts_with(kPrefix))
    return std::nullopt;
  int index = 0;
  const char *end = name.data() + name.size();
  auto parsed = std::from_chars(name.data() + kPrefix.size(), end, index);
  if (parsed.ec != std::errc() || parsed.ptr != end || index < 0)
    return std::nullopt;
  return index;
}

Device::Device(std::string_view deviceName) : name(deviceName) {
  if (name == "cpu")
    implementation = loadBackend("cpu", 0);
  else if (std::optional<int> index = parseCudaIndex(name))
    implementation = loadBackend("cuda", *index);
  else
    throw Error("unknown device \"" + name +
                "\"; expected cpu, cuda or cuda:N");
  targetName = implementation->target().name();
}

void Release::operator()(std::byte *memory) const {
  if (!allocator.release)
    return backend->release(memory);
  // The host may hand the memory to any stream.
  backend->drain();
  allocator.release(allocator.context, memory);
}

Memory Device::allocate(size_t bytes) {
  Release release{implementation.get(), bytes, allocator};
  if (!allocator.allocate)
    return {implementation->allocate(bytes), release};
  Memory memory(
      static_cast<std::byte *>(allocator.allocate(allocator.context, bytes)),
      release);
  if (!memory)
    throw outOfMemory(name, bytes);
  if (reinterpret_cast<uintptr_t>(memory.get()) % 256 != 0)
    throw Error("the allocator's memory must be aligned to 256 bytes");
  if (!implementation->reaches(memory.get()))
    throw Error("the allocator's memory is not that of the device " + name);
  return memory;
}

bool Device::hasRoomFor(size_t bytes) {
  if (bytes <= implementation->freeMemory())
    return true;
  // The host's allocator may have cached enough.
  void *memory = allocator.allocate
                     ? allocator.allocate(allocator.context, bytes)
                     : nullptr;
  if (memory)
    allocator.release(allocator.context, memory);
  return memory;
}

Memory Device::allocateFilled(size_t bytes,
                              std::span<const std::byte> pattern) {
  Memory memory = allocate(bytes);
  std::vector<std::byte> repeated;
  if (pattern.size() < bytes) {
    // A multiple of every element's size, so that each piece starts alike.
    constexpr size_t kPieceBytes = size_t(1) << 20;
    repeated.resize(std::min(bytes, kPieceBytes));
    if (!pattern.empty())
      for (size_t i = 0; i < repeated.size(); ++i)
        repeated[i] = pattern[i % pattern.size()];
    pattern = repeated;
  }
  for (size_t done = 0; done < bytes; done += pattern.size())
    implementation->upload(memory.get() + done, pattern.data(),
                           std::min(pattern.size(), bytes - done));
  return memory;
}

void Device::checkTarget(const Program &program) const {
  if (program.target.isGPU() == (name == "cpu"))
    throw Error(
        "the program was compiled with target=" + program.target.name() +
        ", and cannot run on the device " + name);
}

std::string Device::findProblem(const void *data, size_t alignment) {
  if (!data)
    return " has NULL data";
  if (reinterpret_cast<uintptr_t>(data) % alignment != 0)
    return " must be aligned to " + std::to_string(alignment) +
           " bytes on the device " + name;
  if (!implementation->reaches(data))
    return " is not in the memory of the device " + name;
  return {};
}

void Device::checkAddress(const ampc_tensor &tensor, ampc_role role,
                          std::string_view tensorName) {
  // A step's outputs are only copied to, so no kernel assumes anything of them.
  size_t alignment = byteWidth(tensor.type);
  if (role != AMPC_ROLE_OUTPUT)
    alignment = std::max(alignment, implementation->operandAlignment());
  if (std::string problem = findProblem(tensor.data, alignment);
      !problem.empty())
    throw Error(describe(role, tensorName) + problem);
}

} // namespace ampc::runtime
