// The names that passes and hosts agree on. docs/ir.md lists them for users.

#ifndef AMPC_DIALECT_IR_NAMES_H
#define AMPC_DIALECT_IR_NAMES_H

#include "ampc/ABI/StateNames.h"
#include "llvm/ADT/StringRef.h"

namespace ampc::names {

/// Module attribute: the version of the input format. Absent means 1.
inline constexpr llvm::StringLiteral kVersion = "amp.version";
inline constexpr int64_t kCurrentVersion = 2;
/// Module attributes, from --amp-specialize: the sizes that no value of the
/// symbolic ones changes, and the values that its formulas took.
inline constexpr llvm::StringLiteral kFixedSizes = "amp.fixed_sizes";
inline constexpr llvm::StringLiteral kVaryingNumbers = "amp.varying_numbers";
/// Module attribute, from --amp-plan-memory: the size of the arena.
inline constexpr llvm::StringLiteral kArenaBytes = "amp.arena_bytes";
/// Op attribute, from --amp-plan-memory: for each result, an offset in the
/// arena or the state that it overwrites.
inline constexpr llvm::StringLiteral kBufferAssignment =
    "amp.buffer_assignment";
/// Attribute of a launch, from --amp-batch-launches, or of a loop, from
/// --amp-pair-loops: how many such ops, starting with this one, run at once.
inline constexpr llvm::StringLiteral kBatchSize = "amp.batch";
/// Op attribute, from --amp-fuse: for each result, the number of the recomputed
/// section that it comes from, or one of the two that follow.
inline constexpr llvm::StringLiteral kSections = "amp.sections";
inline constexpr int64_t kKeptSection = -1, kBackwardSection = -2;
/// Attribute of a loop, from --amp-chunk-rows: each iteration is a large chunk
/// of rows, so no copy of an operand is worth keeping between them.
inline constexpr llvm::StringLiteral kChunks = "amp.chunks";
/// Module attribute, from --amp-fit-budget: the passes that choose what to
/// recompute aim to have no more bytes than this alive.
inline constexpr llvm::StringLiteral kLiveLimit = "amp.live_limit";
/// Attribute of a command: it repeats one of the forward pass.
inline constexpr llvm::StringLiteral kRecomputed = "amp.recomputed";
/// Attribute of a gather or a scatter: a gradient rule made it, and may rely on
/// its indices being clamped.
inline constexpr llvm::StringLiteral kClamps = "amp.clamps";
/// Attribute of a matrix op: it works on gradients that have no loss scale.
inline constexpr llvm::StringLiteral kUnscaled = "amp.unscaled";
/// Attributes of a matrix op, from --amp-choose-precision: the name that
/// repairs know it by, its `Width`, and why it has that.
inline constexpr llvm::StringLiteral kOpName = "amp.op";
inline constexpr llvm::StringLiteral kWidth = "amp.width";
inline constexpr llvm::StringLiteral kReason = "amp.reason";
/// Attribute of a product in the input: whether it must be FP8, or must not.
inline constexpr llvm::StringLiteral kUseFp8 = "amp.use_fp8";
/// Attribute of a product, from --amp-choose-fp8: how many scales the
/// transposed copies of its operands have, or that a repair has turned FP8 off.
inline constexpr llvm::StringLiteral kFp8 = "amp.fp8", kFp8Tensor = "tensor",
                                     kFp8Rows = "rows", kFp8Off = "off";
/// Attributes of such a product's gradient, which has `kFp8` too:
/// that product's name, and the number of the operand that is a gradient.
inline constexpr llvm::StringLiteral kFp8Of = "amp.fp8_of";
inline constexpr llvm::StringLiteral kFp8Gradient = "amp.fp8_gradient";
/// Module attributes, from --amp-choose-fp8: `runtime::Program::fp8Ops` and
/// `forcedFp8Ops`.
inline constexpr llvm::StringLiteral kFp8Ops = "amp.fp8_ops",
                                     kForcedFp8Ops = "amp.forced_fp8_ops";
/// Module attribute, from --amp-assign-precision:
/// `runtime::Program::narrowOps`.
inline constexpr llvm::StringLiteral kNarrowOps = "amp.narrow_ops";
/// Module attribute, from --amp-choose-precision: a power of two that
/// multiplies the loss scale, to make up for a tiny constant factor of the
/// loss.
inline constexpr llvm::StringLiteral kSeedBoost = "amp.seed_boost";
/// Attribute of a gather, from --amp-compact-gradients: it picks each element
/// that is not zero exactly once.
inline constexpr llvm::StringLiteral kSparseGradient = "amp.sparse_gradient";
/// Attribute of an elementwise op: fusion stores its result, and does not
/// compute it again in each reader.
inline constexpr llvm::StringLiteral kStored = "amp.stored";
/// Module attribute, from --amp-expand-optimizer: `runtime::Program::shard`.
inline constexpr llvm::StringLiteral kShard = "amp.shard";
/// Module attribute, from `addFallback`: `runtime::Program::fallbacks`.
inline constexpr llvm::StringLiteral kFallbacks = "amp.fallbacks";
/// Module attributes, from the probing passes: `runtime::Program::narrowLimit`,
/// and a dictionary for each `runtime::Probe`.
inline constexpr llvm::StringLiteral kNarrowLimit = "amp.narrow_limit";
inline constexpr llvm::StringLiteral kProbes = "amp.probes";
/// Attribute of a function's argument or result: its name for the host.
inline constexpr llvm::StringLiteral kName = "amp.name";
/// Attributes of a function's arguments, which docs/ir.md explains.
inline constexpr llvm::StringLiteral kWantsGradient = "amp.wants_gradient";
inline constexpr llvm::StringLiteral kWeight = "amp.weight";
inline constexpr llvm::StringLiteral kOverwritten = "amp.overwritten";
inline constexpr llvm::StringLiteral kRange = "amp.range";
/// Attribute of an argument, from --amp-differentiate: the number of the output
/// whose gradient it is. On a result, that of the input. On an argument of an
/// update rule, the parameter.
inline constexpr llvm::StringLiteral kGradientOf = "amp.gradient_of";
/// Attributes from --amp-split-backward: a tensor's offset in the saved memory,
/// and the number of an input that the backward pass reads again.
inline constexpr llvm::StringLiteral kSavedAt = "amp.saved_at";
inline constexpr llvm::StringLiteral kInput = "amp.input";
/// The key of a place that is one of the function's own results.
inline constexpr llvm::StringLiteral kResultPlace = "result";

/// Entry points.
inline constexpr llvm::StringLiteral kForward = "forward";
inline constexpr llvm::StringLiteral kBackward = "amp:backward";
inline constexpr llvm::StringLiteral kTrain = "train";
inline constexpr llvm::StringLiteral kAccumulate = "amp:accumulate";
inline constexpr llvm::StringLiteral kRefresh = "amp:refresh";

/// What follows a parameter's name in that of its 16-bit copy.
inline constexpr llvm::StringLiteral kNarrowCopySuffix = ":half";

} // namespace ampc::names

#endif // AMPC_DIALECT_IR_NAMES_H
