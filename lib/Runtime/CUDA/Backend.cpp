// The CUDA back end, over the driver API.

#include "Card.h"
#include "Library/Gemm.h"

#include <cstring>

namespace ampc::runtime::cuda {
namespace {

class CudaBackend : public Backend {
public:
  explicit CudaBackend(int index) : card(index, ranks, fallbacks) {}

  std::byte *allocate(size_t bytes) override {
    Context::Scope scope(card);
    return card.allocate(bytes).release();
  }

  size_t freeMemory() override {
    Context::Scope scope(card);
    size_t free = 0, total = 0;
    driver().cuMemGetInfo(&free, &total);
    return free;
  }

  void release(std::byte *memory) noexcept override {
    card.destroy(driver().cuMemFree, onDevice(memory));
  }

  Target target() const override { return Target::forCard(card.capability); }

  void drain() noexcept override { card.drain(); }

  bool reaches(const void *memory) override {
    Context::Scope scope(card);
    CUdeviceptr mapped = 0;
    CUresult status = driver().cuPointerGetAttribute.unchecked(
        &mapped, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, onDevice(memory));
    if (status == CUDA_ERROR_INVALID_VALUE)
      return false;
    check(status, driver().cuPointerGetAttribute.name);
    return true;
  }

  size_t operandAlignment() const override { return kOperandAlignment; }

  void upload(std::byte *to, const void *from, size_t bytes) override {
    Context::Scope scope(card);
    card.upload(to, from, bytes);
  }

  void download(void *to, const std::byte *from, size_t bytes) override {
    Context::Scope scope(card);
    driver().cuMemcpyDtoHAsync(to, onDevice(from), bytes, card.stream);
    driver().cuStreamSynchronize(card.stream);
  }

  void setStream(void *stream) override {
    Context::Scope scope(card);
    card.switchStream(static_cast<CUstream>(stream));
  }

  std::unique_ptr<Executable> prepare(const Program &program,
                                      const Entry &entry) override {
    // The driver compiles PTX for the card that it names, or any later one.
    if (program.target.computeCapability > card.capability)
      throw Error("the program was compiled with target=" +
                  program.target.name() + ", but " + card.name + " is an sm_" +
                  std::to_string(card.capability) +
                  " card; use target=" + target().name());
    Context::Scope scope(card);
    return entry.isDirect ? createDirectExecutable(card, program, entry)
                          : createExecutable(card, program, entry);
  }

  StepStatus awaitStatus() override {
    Context::Scope scope(card);
    return card.awaitStatus();
  }

private:
  Card card;
};

} // namespace
} // namespace ampc::runtime::cuda

ampc::runtime::Backend *ampc_create_backend(int device) {
  return new ampc::runtime::cuda::CudaBackend(device);
}
