// A command, prepared for the CPU.

#ifndef AMPC_LIB_RUNTIME_CPU_OPERATION_H
#define AMPC_LIB_RUNTIME_CPU_OPERATION_H

#include "Threads.h"
#include "ampc/Runtime/Loop.h"

#include <functional>

namespace ampc::runtime::cpu {

class PrimitiveCache;

constexpr int64_t ceilDiv(int64_t size, int64_t unit) {
  return (size + unit - 1) / unit;
}

constexpr int64_t roundUp(int64_t size, int64_t unit) {
  return ceilDiv(size, unit) * unit;
}

/// The memory and threads of one run.
struct Frame {
  std::span<std::byte *const> bases;
  std::byte *workspace;
  Team &team;

  std::byte *operator[](Address address) const {
    return bases[address.base] + address.offset;
  }
};

/// Lays out scratch buffers one after another, on whole cache lines.
struct ScratchLayout {
  int64_t bytes = 0;

  /// Returns the new buffer's offset.
  int64_t add(int64_t size) {
    int64_t offset = bytes;
    bytes += roundUp(size, 64);
    return offset;
  }
};

class Operation {
public:
  virtual ~Operation() = default;
  virtual size_t workspaceBytes() const { return 0; }
  /// Whether the work is worth waking other threads for.
  virtual bool isParallel() const { return false; }
  /// Runs before a loop's first iteration. In a loop, the operation's part of
  /// the workspace lasts until after the last iteration.
  virtual void enterLoop(const Frame &frame) {}
  virtual void run(const Frame &frame) = 0;
};

std::unique_ptr<Operation> prepareLaunch(const Launch &launch,
                                         const CpuKernel &kernel);
/// With `keepsRhs`, the matmul packs its right operand once, in `enterLoop`,
/// for all iterations.
std::unique_ptr<Operation> prepareMatmul(const Matmul &matmul,
                                         PrimitiveCache &cache,
                                         bool keepsRhs = false);
std::unique_ptr<Operation> prepareRegisterMatmul(const Matmul &matmul,
                                                 int workers, bool keepsRhs);
std::unique_ptr<Operation> prepareAttention(const Attention &attention,
                                            PrimitiveCache &cache);
std::unique_ptr<Operation> prepareAttention(const AttentionGradient &gradient,
                                            PrimitiveCache &cache);
std::unique_ptr<Operation> prepareConvolution(const Convolution &convolution,
                                              PrimitiveCache &cache);
std::unique_ptr<Operation> prepareSort(const Sort &sort, int workers);
/// Prepares a member of a loop that is no matmul.
using MemberPreparer =
    std::function<std::unique_ptr<Operation>(const LoopCursor &)>;
std::unique_ptr<Operation> prepareLoop(const Loop &loop, PrimitiveCache &cache,
                                       const MemberPreparer &prepareMember);
std::unique_ptr<Operation> prepareLoopPair(const LoopPair &pair, int workers,
                                           const MemberPreparer &prepareMember);
/// Null unless the convolution is depthwise, with channels enough to fill a
/// vector.
std::unique_ptr<Operation> prepareDepthwise(const Convolution &convolution,
                                            int workers);
/// Null unless the convolution has three taps along each axis, and gains by the
/// transforms.
std::unique_ptr<Operation> prepareWinograd(const Convolution &convolution,
                                           int workers);

} // namespace ampc::runtime::cpu

#endif // AMPC_LIB_RUNTIME_CPU_OPERATION_H
