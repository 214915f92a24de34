// An attention command in the terms of cuDNN.

#ifndef AMPC_LIB_RUNTIME_CUDA_LIBRARY_ATTENTIONPROBLEM_H
#define AMPC_LIB_RUNTIME_CUDA_LIBRARY_ATTENTIONPROBLEM_H

#include "ampc/ABI/Program.h"

#include <compare>
#include <map>

namespace ampc::runtime::cuda {

/// All that a plan depends on, so that equal layers share one.
struct AttentionProblem {
  enum Tensor {
    Query,
    Key,
    Value,
    Out,
    Statistics,
    Bias,
    QueryLengths,
    KeyLengths,
    DropoutMask,
    OutGradient,
    QueryGradient,
    KeyGradient,
    ValueGradient,
    BiasGradient,
    TensorCount
  };

  /// In the order [batch, head, position, feature], or for scores [batch, head,
  /// query, key].
  struct Layout {
    ampc_type type;
    std::array<int64_t, 4> sizes, strides;
    /// In bytes, of the first element.
    int64_t alignment = 16;

    auto operator<=>(const Layout &) const = default;
  };

  float scale = 1, softCap = 0, dropout = 0;
  std::optional<int64_t> lookback, lookahead;
  bool hasFlatRows = false;
  std::map<Tensor, Layout> layouts;

  bool isBackward() const { return layouts.contains(OutGradient); }
  auto operator<=>(const AttentionProblem &) const = default;
};

/// cuDNN's workspace and a dropout mask each grow with the scores of a call. So
/// a command runs as equal slices: some sequences, or some heads of one.
struct AttentionCall {
  struct Slice {
    int64_t firstSequence, firstHead;
  };
  /// Where a tensor lies, and the bytes to the next sequence and to the next
  /// group of heads.
  struct Place {
    Address address;
    int64_t sequenceBytes, groupBytes;
  };

  Address addressOf(AttentionProblem::Tensor tensor, Slice slice) const;

  /// Of one slice.
  AttentionProblem problem;
  int64_t groupSize = 1;
  /// The last may overlap the one before, which it then repeats exactly.
  std::vector<Slice> slices;
  /// Of all but the dropout mask.
  std::map<AttentionProblem::Tensor, Place> places;
};

/// Each refuses what cuDNN would compute wrongly. It would not say so itself:
/// it offers a kernel for f32 results and for misaligned rows.
AttentionCall toAttentionCall(const Attention &attention);
AttentionCall toAttentionCall(const AttentionGradient &gradient);

/// Throws the `Refusal` that asks for generated attention.
[[noreturn]] void refuseAttention(const std::string &reason);

} // namespace ampc::runtime::cuda

#endif // AMPC_LIB_RUNTIME_CUDA_LIBRARY_ATTENTIONPROBLEM_H
