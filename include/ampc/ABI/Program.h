// What the compiler hands to the runtime: machine code, and lists of commands
// over named state and one arena. Nothing here depends on LLVM.

#ifndef AMPC_ABI_PROGRAM_H
#define AMPC_ABI_PROGRAM_H

#include "ampc-c/ampc.h"
#include "ampc/ABI/Repairs.h"
#include "ampc/ABI/Target.h"

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace ampc::runtime {

constexpr size_t byteWidth(ampc_type type) {
  switch (type) {
  case AMPC_I64:
    return 8;
  case AMPC_F32:
  case AMPC_I32:
    return 4;
  case AMPC_F16:
  case AMPC_BF16:
    return 2;
  case AMPC_BOOL:
    return 1;
  }
  return 0;
}

/// An input, an output or a named state.
struct Slot {
  std::string name;
  ampc_role role = AMPC_ROLE_INPUT;
  ampc_type type = AMPC_F32;
  std::vector<int64_t> shape;
  bool written = false;
  /// Empty for zeros, one element to repeat, or every element.
  std::vector<std::byte> initial;
};

/// Bytes from the start of a base. Base 0 is the arena, the slots follow in
/// order, and then the constants.
struct Address {
  uint32_t base = 0;
  int64_t offset = 0;

  bool operator==(const Address &) const = default;
};

/// A strided operand of a library call. Strides count elements and may be zero.
template <size_t Rank>
struct Strided {
  Address address;
  ampc_type type = AMPC_F32;
  std::array<int64_t, Rank> strides{};
};

/// Runs a generated kernel over `rows` by `columns` points.
struct Launch {
  uint32_t kernel = 0;
  int64_t rows = 1, columns = 1;
  /// Rows that share a column sum. One worker takes them all, in order.
  int64_t blockRows = 1;
  std::vector<Address> arguments;
  /// The sizes and constants that the kernel does not fix.
  std::vector<int64_t> scalars{};
};

/// Independent launches that run at once, on CUDA only. The `kernel` of each
/// counts among the `members` of this one.
struct LaunchBatch {
  uint32_t kernel = 0;
  std::vector<Launch> launches;
};

/// out[batch, m, n] = lhs[batch, m, k] x rhs[batch, k, n], summed in f32. Each
/// matrix is row-major or column-major, with a leading dimension no smaller
/// than its width. `out` is dense, and f32 or of the type of `lhs`. `rhs` has
/// that type, or on the CPU may be f32, and is then rounded to it.
struct Matmul {
  int64_t batch = 1, m = 1, n = 1, k = 1;
  Strided<3> lhs, rhs, out;
  /// The epilogue, for CUDA and a batch of one only. `bias` has `n` elements of
  /// the type of `out`, and is added to each row.
  std::optional<Address> bias;
  /// If set, the sum with the bias is stored here, laid out as `out`, and `out`
  /// gets its GELU in the tanh form. Then `n` is a multiple of 8.
  std::optional<Address> beforeGelu;
  /// Whether the product is added to `out`, which is then f32.
  bool accumulates = false;
};

/// out[m, n] = lhs[m, k] x rhs[n, k]^T in FP8, times the operands' scales, on
/// CUDA only. All are dense, and `n`, `k` and each address are multiples of 16.
struct ScaledMatmul {
  struct Operand {
    Address address;
    /// Otherwise it is E4M3.
    bool isE5M2 = false;
    /// Of one f32.
    std::optional<Address> scale{};
  };

  int64_t m = 1, n = 1, k = 1;
  Operand lhs, rhs;
  Address out;
  ampc_type outType = AMPC_F32;
};

/// The operands that both directions of attention take. `query`, `key` and
/// `value` are [batch, position, head, feature] with a last stride of one and
/// one type. `out` is dense, of that type or f32.
struct Attention {
  int64_t batch = 1, heads = 1, queries = 1, keys = 1;
  int64_t keyWidth = 1, valueWidth = 1;
  float scale = 1, dropout = 0;
  /// Query i sees key j only if j <= i.
  bool causal = false;
  Strided<4> query, key, value, out;
  /// [batch, head, query, key], added to the scaled scores. On the CPU it is
  /// f32, and a query whose scores are all -inf gives zeros.
  std::optional<Strided<4>> mask;
  /// The i64 key of Random.h, indexed as the mask is. Set if dropout > 0.
  std::optional<Address> randomKey;
  /// f32 [batch, head, query] of what `amp.flash_attention` says.
  Address statistics;

  // The rest is for CUDA alone, and `amp.flash_attention` explains it.

  /// How many of the query's heads share one key and one value.
  int64_t groupSize = 1;
  float softCap = 0;
  std::optional<int64_t> lookback{}, lookahead{};
  /// i32 [2, batch]. Gradients beyond a length are not written.
  std::optional<Address> lengths{};
  /// Whether a score is zero where the mask is `kFlat`.
  bool hasFlatRows = false;
  static constexpr float kFlat = 0x1p100F;
};

/// Reads the `out` and `statistics` that `forward` wrote. `outGradient` has the
/// type of `query` and a last stride of one. The others are dense, of that type
/// or f32.
struct AttentionGradient {
  Attention forward;
  Strided<4> outGradient, queryGradient, keyGradient, valueGradient;
  /// For CUDA alone: dense [batch, head, query, key], of the type of `query`.
  std::optional<Address> maskGradient{};
};

/// One spatial dimension of a convolution. With kernel element k, output o
/// reads input `o * stride + k * dilation - padding`, or zero if there is none.
struct ConvolutionAxis {
  int64_t input = 1, kernel = 1, output = 1;
  int64_t stride = 1, dilation = 1, padding = 0;

  auto operator<=>(const ConvolutionAxis &) const = default;
};

/// All that a convolution's library call depends on. Its tensors are dense: the
/// input is [batch, axes..., inputChannels], the output is [batch, axes...,
/// outputChannels] and the weight is [outputChannels, axes..., inputChannels /
/// groups]. Sizes are positive, and sums are f32.
struct ConvolutionShape {
  enum class Direction { Output, InputGradient, WeightGradient };

  /// Which tensor is computed from the other two.
  Direction direction = Direction::Output;
  /// Both operands have `type`. So has the result, or on the CPU f32.
  ampc_type type = AMPC_F32, resultType = AMPC_F32;
  int64_t batch = 1, inputChannels = 1, outputChannels = 1, groups = 1;
  /// One to three, the outermost first.
  std::vector<ConvolutionAxis> axes;

  auto operator<=>(const ConvolutionShape &) const = default;
};

/// In a gradient, the result's address takes the gradient of that tensor, and
/// `output` holds the output's. A transposed convolution is an `InputGradient`.
struct Convolution : ConvolutionShape {
  Address input, weight, output;
};

/// On the CPU only: for each of `rows` dense rows of `length` keys, the i32
/// positions of its `kept` least, in ascending order. The sort is stable.
struct Sort {
  int64_t rows = 1, length = 1, kept = 1;
  /// i32 or i64.
  ampc_type keyType = AMPC_I32;
  Address keys, order;
};

struct Copy {
  Address from, to;
  int64_t bytes = 0;
};

/// Runs its body `count` times, in order. Library calls are prepared once.
struct Loop {
  struct Member {
    /// As at the first iteration. A product has no epilogue.
    std::variant<Launch, Matmul, Copy> command;
    /// The bytes by which each address moves at each iteration: a launch's
    /// arguments; `lhs`, `rhs` and `out`; or `from` and `to`. A step is a
    /// multiple of 16, and may be zero or negative.
    std::vector<int64_t> steps;
  };

  int64_t count = 1;
  std::vector<Member> body;
  /// Whether a copy of each `rhs` whose step is zero may serve all iterations.
  bool keepsRhs = true;
};

/// Independent loops that run side by side, on the CPU only.
struct LoopPair {
  std::array<Loop, 2> loops;
};

/// The order of the f32 numbers in a published status.
enum class StatusField {
  Loss,
  Scale,
  GradNorm,
  Applied,
  Skipped,
  Fault,
  Symptom,
  /// `control::kGrowthTracker` as the step found it.
  Streak,
  Size
};

/// The values of `control::kWindowCondition`. A window that is not clean is
/// skipped, and only one that overflowed backs the loss scale off.
enum class WindowCondition : int64_t { Clean, NonFiniteForward, Overflowed };

/// Makes the status visible to the host without waiting for later commands.
struct Publish {
  Address status;
};

/// Has the host start or finish a sum over all ranks, in place, of `count` f32s
/// in the arena. The gaps between a bucket's pieces hold anything.
struct SumPhase {
  Address address;
  int64_t count = 0;
  bool finishes = false;
};

/// Has the host start or finish an `ampc_exchange`.
struct ExchangePhase {
  struct Shard {
    Address whole, part;
    int64_t count = 0;
    ampc_type type = AMPC_F32;
  };

  ampc_exchange_kind kind = AMPC_REDUCE_SCATTER;
  std::vector<Shard> shards;
  bool finishes = false;
};

using Command =
    std::variant<Launch, LaunchBatch, Matmul, ScaledMatmul, Attention,
                 AttentionGradient, Convolution, Sort, Copy, Loop, LoopPair,
                 Publish, SumPhase, ExchangePhase>;

/// What a profile says of a command. `ampc_timing` explains the fields.
struct Note {
  std::string kind, name, source;
  int64_t bytes = 0, flops = 0;
  std::string module{};
  /// Whether it repeats a command of the forward pass.
  bool isRecomputed = false;
};

struct Entry {
  /// Whether commands work on the host's tensors where they lie, which may be
  /// elsewhere in each run. If not, outputs are written only by copies, which
  /// come after all other commands.
  bool isDirect = false;
  std::vector<Command> commands;
  /// One for each command.
  std::vector<Note> notes;
};

/// The entries of a program that is not a whole step. After the bases of the
/// constants come one for each part of the saved memory, and one for each
/// input's gradient. In `backward`, the base of an output is that of its
/// gradient.
struct CompiledRegion {
  size_t savedBytes() const {
    return std::reduce(partBytes.begin(), partBytes.end());
  }

  Entry forward;
  /// The stages, one for each part. See `ampc_backward_stages`.
  std::vector<Entry> backward;
  std::vector<size_t> partBytes, stageOfGradient;
  /// A flag for each input, or for each output. See `ampc_backward_plan`.
  std::vector<int32_t> inputIsRead, inputHasGradient, outputHasGradient;
};

/// The part of a launch that one CPU worker runs.
struct Tile {
  int64_t rowBegin, rowEnd, columnBegin, columnEnd, blockRows;
  const int64_t *scalars = nullptr;
};

struct CpuKernel {
  void (*run)(void *const *arguments, const Tile *tile) = nullptr;
  /// Whether workers may share out the rows (at multiples of `blockRows`) and
  /// the columns (at multiples of 64).
  bool splitsRows = true, splitsColumns = true;
};

/// How much of a launch one thread block is meant to take.
struct CudaShares {
  /// Zero for whole rows.
  int64_t columnShare = 0;
  /// Zero for the launch's `blockRows`.
  int64_t rowShare = 1;

  /// The x and y of the grid. Kernels stride over what it does not cover.
  std::array<uint32_t, 2> grid(const Launch &launch) const {
    // So many waves on the largest cards that a part-filled last one is cheap.
    constexpr int64_t maxBlocks = 32768;
    auto blocks = [](int64_t work, int64_t share, int64_t limit) {
      int64_t needed = 1 + (work - 1) / share;
      return uint32_t(needed < limit ? needed : limit);
    };
    uint32_t x = blocks(launch.columns,
                        columnShare ? columnShare : launch.columns, maxBlocks);
    return {x, blocks(launch.rows, rowShare ? rowShare : launch.blockRows,
                      maxBlocks / x)};
  }
};

/// The words of one launch's record in the table of a batch. Its grid is laid
/// out along the batch's x from `FirstBlock`. Its scalars follow its pointers.
enum class BatchField {
  FirstBlock,
  Member,
  GridX,
  GridY,
  Rows,
  Columns,
  BlockRows,
  Pointers
};

/// It takes the launch's pointers and scalars, then `rows`, `columns` and
/// `blockRows` as i64. That of a batch takes its table, then the number of
/// records, their length in words, and the bit width of their number.
struct CudaKernel : CudaShares {
  std::string name;
  /// The x and y of a thread block. Shared memory is all static.
  std::array<uint32_t, 2> threads{1, 1};
  /// For a batch, the shares of each kernel that it holds.
  std::vector<CudaShares> members;
  /// A module of its own, which every program with the same text shares.
  std::string ptx{};
};

/// A value that a replay measures. It has two outputs, and then a sample if
/// `sampleSize` is not zero. The two are its least and greatest element, unless
/// --amp-probe-rounding, --amp-probe-gradients or --amp-probe-fp8 made it.
struct Probe {
  /// As `ampc::ProbeRole`, which the op reference explains under `amp.probe`.
  enum class Role { Given, Constant, Computed, Operand, Product, Outcome };

  Role role = Role::Computed;
  bool isGradient = false;
  /// Whether the step itself stores it in 16 bits.
  bool isNarrow = false;
  /// `name` is that of a matrix op, an input or a state, or else empty.
  std::string op, name, module, source;
  /// The nearest probes that it is computed from, all of them earlier ones.
  std::vector<uint32_t> parents;
  /// The range that the analysis predicts.
  double low = 0, high = 0;
  int64_t sampleSize = 0;
};

/// The options that decide a program's types, and so belong in a checkpoint.
struct PrecisionOptions {
  /// Such as "O2" and "f16".
  std::string optLevel, dtype;
  Repairs repairs;
  /// The option `fp8-size`, or zero without `fp8`.
  int64_t fp8Size = 0;
};

struct Program {
  Target target;
  PrecisionOptions precision;
  /// The names of the matrix ops that the compiler gave 16-bit operands.
  std::vector<std::string> narrowOps;
  /// Those of them that are FP8, or would be but for a repair.
  std::vector<std::string> fp8Ops;
  /// Those of these that stay FP8 whatever their error.
  std::vector<std::string> forcedFp8Ops;
  /// The floor of a dynamic loss scale. A fixed scale has none.
  std::optional<double> minScale;
  /// The inputs in order, then the outputs in order, then the state.
  std::vector<Slot> slots;
  std::vector<std::vector<std::byte>> constants;
  /// Offsets in the arena are multiples of 256, and so must its address be.
  int64_t arenaBytes = 0;
  /// The option `memory-budget`.
  int64_t memoryBudget = 0;

  /// Calls per update. All but the last of them run `accumulate`.
  int64_t window = 1;
  /// `refresh` rebuilds every cache slot, and takes no input.
  Entry train, accumulate, refresh;
  /// If set, those three are empty.
  std::optional<CompiledRegion> region;
  /// See `ampc_program_sum_signature`.
  uint64_t sumSignature = 0;
  /// Which part of the optimizer's state it holds, such as "rank 1 of 4". Empty
  /// for the whole.
  std::string shard;
  /// What a status's fault n > 0 means is `faults[n - 1]`.
  std::vector<std::string> faults;
  /// The slower paths that a library's limits forced on the compiler.
  std::vector<std::string> fallbacks;

  /// Of a program compiled with the option `probes`, in the outputs' order.
  std::vector<Probe> probes;
  /// The least magnitude that overflows the 16-bit type.
  double narrowLimit = 0;

  std::vector<CpuKernel> cpuKernels;
  std::vector<CudaKernel> cudaKernels;
  /// How many kernels were compiled for this program, and how many were found.
  struct {
    size_t built = 0, inMemory = 0, onDisk = 0;
  } kernelCounts;
};

} // namespace ampc::runtime

#endif // AMPC_ABI_PROGRAM_H
