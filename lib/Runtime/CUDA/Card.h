// What all the executables on one card share.

#ifndef AMPC_LIB_RUNTIME_CUDA_CARD_H
#define AMPC_LIB_RUNTIME_CUDA_CARD_H

#include "Context.h"
#include "ampc/Runtime/Backend.h"

#include <map>

namespace ampc::runtime::cuda {

/// Makes one value for each key, which lasts while anything holds it.
template <typename Key, typename Value>
class WeakCache {
public:
  template <typename Create>
  std::shared_ptr<Value> findOrCreate(const Key &key, Create create) {
    if (auto found = values.find(key); found != values.end())
      if (std::shared_ptr<Value> value = found->second.lock())
        return value;
    std::shared_ptr<Value> created = create();
    std::erase_if(values,
                  [](const auto &item) { return item.second.expired(); });
    values[key] = created;
    return created;
  }

private:
  std::map<Key, std::weak_ptr<Value>> values;
};

/// The context must be current during every call but the constructor.
class Card : public Context {
public:
  Card(int index, const Ranks &ranks, Fallbacks &fallbacks);

  /// Later work waits for all that the previous stream holds.
  void switchStream(CUstream next);

  /// Memory from the driver.
  Owned<std::byte *> allocate(size_t bytes);
  /// Ordered after queued work. On return `from` is no longer in use.
  void upload(std::byte *to, const void *from, size_t bytes);
  Owned<CUevent> createEvent(CUevent_flags flags = CU_EVENT_DISABLE_TIMING);

  /// Loads a kernel, unless an executable already holds it.
  std::shared_ptr<CUmod_st> getModule(const CudaKernel &kernel);

  /// The card's one `Part`, such as a library's handle with its plans. It is
  /// made from the card when first needed.
  template <typename Part>
  Part &part() {
    // An address identifies the type. Its typeid would not do, since that
    // equates classes of the same name in different anonymous namespaces.
    static char identity;
    std::shared_ptr<void> &made = parts[&identity];
    if (!made)
      made = std::make_shared<Part>(*this);
    return *static_cast<Part *>(made.get());
  }

  /// Queues a copy of the status, which the host can read while later work
  /// runs. The stream may be the one that captures.
  void publish(const std::byte *status, CUstream on);
  StepStatus awaitStatus();

  const Ranks &ranks;
  Fallbacks &fallbacks;
  /// Whether steps are launched as graphs. A capture that breaks clears it.
  bool usesGraphs;
  /// A stream that is used only to capture graphs. The host's stream cannot
  /// capture if it is the legacy one.
  Owned<CUstream> capturing;

private:
  Owned<CUmodule> loadModule(const std::string &ptx);

  Owned<void *> pinnedStatus;
  Owned<CUevent> published, switched;
  WeakCache<std::string, CUmod_st> modules;
  std::map<const char *, std::shared_ptr<void>> parts;
};

std::unique_ptr<Executable> createExecutable(Card &card, const Program &program,
                                             const Entry &entry);
std::unique_ptr<Executable>
createDirectExecutable(Card &card, const Program &program, const Entry &entry);

} // namespace ampc::runtime::cuda

#endif // AMPC_LIB_RUNTIME_CUDA_CARD_H
