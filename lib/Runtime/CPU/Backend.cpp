// The CPU back end. Commands run at once, so there is no queue to wait for.

#include "Library/PrimitiveCache.h"
#include "MemoryLimit.h"
#include "Operation.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <sys/mman.h>

namespace ampc::runtime::cpu {
namespace {

constexpr size_t kAlignment = 256, kHugePageBytes = 2 << 20;

class CopyOperation final : public Operation {
public:
  explicit CopyOperation(const Copy &copy) : copy(copy) {}

  void run(const Frame &frame) override {
    if (frame.bases[copy.to.base])
      std::memmove(frame[copy.to], frame[copy.from], copy.bytes);
  }

private:
  const Copy &copy;
};

class PublishOperation final : public Operation {
public:
  PublishOperation(Address from, StepStatus &to) : from(from), to(to) {}

  void run(const Frame &frame) override {
    std::memcpy(to.data(), frame[from], sizeof(StepStatus));
  }

private:
  Address from;
  StepStatus &to;
};

template <typename Phase>
class CollectiveOperation final : public Operation {
public:
  CollectiveOperation(const Phase &phase, const Ranks &ranks)
      : phase(phase), ranks(ranks) {}

  void run(const Frame &frame) override { ranks.run(phase, frame.bases); }

private:
  const Phase &phase;
  const Ranks &ranks;
};

struct Preparer {
  using Result = std::unique_ptr<Operation>;

  Result operator()(const Launch &launch) const {
    return prepareLaunch(launch, program.cpuKernels.at(launch.kernel));
  }
  Result operator()(const LaunchBatch &) const {
    throw Error("only CUDA runs launches in a batch");
  }
  Result operator()(const Matmul &matmul) const {
    return prepareMatmul(matmul, cache);
  }
  Result operator()(const ScaledMatmul &) const {
    throw Error("only CUDA multiplies in FP8");
  }
  Result operator()(const Attention &attention) const {
    return prepareAttention(attention, cache);
  }
  Result operator()(const AttentionGradient &gradient) const {
    return prepareAttention(gradient, cache);
  }
  Result operator()(const Convolution &convolution) const {
    return prepareConvolution(convolution, cache);
  }
  Result operator()(const Sort &sort) const {
    return prepareSort(sort, cache.workers());
  }
  Result operator()(const Copy &copy) const {
    return std::make_unique<CopyOperation>(copy);
  }
  Result operator()(const Publish &publish) const {
    return std::make_unique<PublishOperation>(publish.status, status);
  }
  Result operator()(const ExchangePhase &phase) const {
    return std::make_unique<CollectiveOperation<ExchangePhase>>(phase, ranks);
  }
  Result operator()(const SumPhase &phase) const {
    return std::make_unique<CollectiveOperation<SumPhase>>(phase, ranks);
  }
  Result operator()(const Loop &loop) const {
    return prepareLoop(loop, cache, *this);
  }
  Result operator()(const LoopPair &pair) const {
    return prepareLoopPair(pair, cache.workers(), *this);
  }
  Result operator()(const LoopCursor &cursor) const {
    return std::visit(*this, cursor.command);
  }

  const Program &program;
  PrimitiveCache &cache;
  StepStatus &status;
  const Ranks &ranks;
};

class CpuExecutable final : public Executable {
public:
  CpuExecutable(const Program &program, const Entry &entry, StepStatus &status,
                const Ranks &ranks) {
    for (const Command &command : entry.commands)
      operations.push_back(
          std::visit(Preparer{program, cache, status, ranks}, command));
  }

  size_t workspaceBytes() const override {
    size_t bytes = 0;
    for (const auto &operation : operations)
      bytes = std::max(bytes, operation->workspaceBytes());
    return bytes;
  }

  void run(std::span<std::byte *const> bases, std::byte *workspace) override {
    bool parallel = std::ranges::any_of(operations, &Operation::isParallel);
    Team::assemble(parallel, [&](Team &team) {
      for (const auto &operation : operations)
        operation->run({bases, workspace, team});
    });
  }

  std::vector<double> profile(std::span<std::byte *const> bases,
                              std::byte *workspace) override {
    using Clock = std::chrono::steady_clock;
    std::vector<double> seconds;
    seconds.reserve(operations.size());
    Team::assemble(/*withHelpers=*/true, [&](Team &team) {
      for (const auto &operation : operations) {
        Clock::time_point start = Clock::now();
        operation->run({bases, workspace, team});
        seconds.push_back(
            std::chrono::duration<double>(Clock::now() - start).count());
      }
    });
    return seconds;
  }

private:
  PrimitiveCache cache{availableWorkers()};
  std::vector<std::unique_ptr<Operation>> operations;
};

class CpuBackend final : public Backend {
public:
  std::byte *allocate(size_t bytes) override {
    // Huge pages spare strided copies a TLB miss on every row.
    bool huge = bytes >= kHugePageBytes;
    void *memory = nullptr;
    if (posix_memalign(&memory, huge ? kHugePageBytes : kAlignment,
                       std::max<size_t>(bytes, 1)))
      throw Error("out of memory: the CPU cannot allocate " +
                  std::to_string(bytes) + " bytes");
    if (huge)
      madvise(memory, bytes, MADV_HUGEPAGE);
    return static_cast<std::byte *>(memory);
  }

  size_t totalMemory() const override { return usableMemory(); }
  size_t freeMemory() override { return availableMemory(); }

  void release(std::byte *memory) noexcept override { std::free(memory); }

  void upload(std::byte *to, const void *from, size_t bytes) override {
    std::memmove(to, from, bytes);
  }

  void download(void *to, const std::byte *from, size_t bytes) override {
    std::memmove(to, from, bytes);
  }

  void setStream(void *) override {}

  std::unique_ptr<Executable> prepare(const Program &program,
                                      const Entry &entry) override {
    return std::make_unique<CpuExecutable>(program, entry, status, ranks);
  }

  StepStatus awaitStatus() override { return status; }

private:
  StepStatus status{};
};

} // namespace
} // namespace ampc::runtime::cpu

ampc::runtime::Backend *ampc_create_backend(int device) {
  return new ampc::runtime::cpu::CpuBackend;
}
