// One card's primary context, which PyTorch uses too, and the stream on it.

#ifndef AMPC_LIB_RUNTIME_CUDA_CONTEXT_H
#define AMPC_LIB_RUNTIME_CUDA_CONTEXT_H

#include "Libraries.h"

#include <functional>
#include <memory>
#include <string>

namespace ampc::runtime::cuda {

inline CUdeviceptr onDevice(const void *memory) {
  return reinterpret_cast<CUdeviceptr>(memory);
}

/// A handle of the driver or of cuBLASLt, which must not outlive its context.
template <typename Handle>
using Owned =
    std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;

/// For a handle that queued work does not need, and that needs no context.
template <typename Pointer, typename Handle>
Owned<Handle> ownDescriptor(Handle handle, const Function<Pointer> &destroyer) {
  return {handle, [&destroyer](Handle old) { destroyer.unchecked(old); }};
}

class Context {
public:
  /// Throws if there is no such card, or if it is too old.
  explicit Context(int index);
  Context(const Context &) = delete;
  ~Context();

  /// Makes the context current for a scope, and then restores the host's own.
  class Scope {
  public:
    explicit Scope(const Context &context);
    Scope(const Scope &) = delete;
    ~Scope();
  };

  /// Waits for queued work. A failure here or in `destroy` repeats an earlier
  /// one, or means that the driver has shut down with the process, so it is not
  /// reported.
  void drain() const noexcept;

  /// Calls a function that destroys `handle`, once queued work is over.
  template <typename Pointer, typename Handle>
  void destroy(const Function<Pointer> &function,
               Handle handle) const noexcept {
    drain();
    if (!push())
      return;
    function.unchecked(handle);
    pop();
  }

  template <typename Pointer, typename Handle>
  Owned<Handle> own(Handle handle, const Function<Pointer> &destroyer) const {
    return {handle,
            [this, &destroyer](Handle old) { destroy(destroyer, old); }};
  }

  /// Such as "cuda:0".
  std::string name;
  /// 80 for compute capability 8.0.
  int capability = 0;
  /// The host's stream, on which all work runs.
  CUstream stream = nullptr;

private:
  bool push() const noexcept;
  static void pop() noexcept;

  CUdevice device = 0;
  CUcontext primary = nullptr;
};

} // namespace ampc::runtime::cuda

#endif // AMPC_LIB_RUNTIME_CUDA_CONTEXT_H
