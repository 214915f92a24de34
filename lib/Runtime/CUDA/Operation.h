// A command, prepared for a card.

#ifndef AMPC_LIB_RUNTIME_CUDA_OPERATION_H
#define AMPC_LIB_RUNTIME_CUDA_OPERATION_H

#include "Card.h"

namespace ampc::runtime::cuda {

inline size_t roundUp(size_t size, size_t unit) {
  return (size + unit - 1) / unit * unit;
}

/// The memory of a run, and the stream that takes or captures its work.
struct Frame {
  std::span<std::byte *const> bases;
  /// Aligned to 256 bytes, and shared by all operations.
  std::byte *workspace;
  /// Where the device holds this operation's table, aligned to 16 bytes.
  std::byte *table;
  CUstream stream;

  std::byte *operator[](Address address) const {
    return bases[address.base] + address.offset;
  }
};

/// The card's context is current during every call.
class Operation {
public:
  virtual ~Operation() = default;
  virtual size_t workspaceBytes() const { return 0; }

  /// A table is a list of words, such as pointers, that kernels read from
  /// device memory. It is made again whenever an address changes.
  virtual size_t tableWords() const { return 0; }
  virtual std::vector<uint64_t> table(const Frame &frame) const { return {}; }

  /// The work may go to a graph that is being captured, so this must not wait
  /// for the card, allocate on it, or let go of what `Context::own` returned.
  virtual void queue(const Frame &frame) = 0;
};

/// The program and the command outlive the result.
std::unique_ptr<Operation> prepare(Card &, const Program &, const Launch &);
std::unique_ptr<Operation> prepare(Card &, const Program &,
                                   const LaunchBatch &);
std::unique_ptr<Operation> prepare(Card &, const Program &, const Matmul &);
std::unique_ptr<Operation> prepare(Card &, const Program &,
                                   const ScaledMatmul &);
std::unique_ptr<Operation> prepare(Card &, const Program &, const Attention &);
std::unique_ptr<Operation> prepare(Card &, const Program &,
                                   const AttentionGradient &);
std::unique_ptr<Operation> prepare(Card &, const Program &, const Copy &);
std::unique_ptr<Operation> prepare(Card &, const Program &, const Publish &);
std::unique_ptr<Operation> prepare(Card &, const Program &, const SumPhase &);
std::unique_ptr<Operation> prepare(Card &, const Program &,
                                   const ExchangePhase &);
std::unique_ptr<Operation> prepare(Card &, const Program &,
                                   const Convolution &);
std::unique_ptr<Operation> prepare(Card &, const Program &, const Loop &);
inline std::unique_ptr<Operation> prepare(Card &, const Program &,
                                          const LoopPair &) {
  throw Error("only the CPU runs loops side by side");
}
inline std::unique_ptr<Operation> prepare(Card &, const Program &,
                                          const Sort &) {
  throw Error("only the CPU sorts by a library call");
}

} // namespace ampc::runtime::cuda

#endif // AMPC_LIB_RUNTIME_CUDA_OPERATION_H
