#include "ampc/JIT/Pipeline.h"

#include "Budget.h"
#include "Explain/Explanation.h"
#include "ampc/Codegen/Codegen.h"
#include "ampc/Transforms/Passes.h"
#include "mlir/Pass/PassOptions.h"
#include "mlir/Pass/PassRegistry.h"

using namespace mlir;
using namespace ampc;

namespace {
/// Choices are strings, as LLVM would report a bad enum on the host's stderr.
struct Options : PassPipelineOptions<Options> {
  Target target() const { return Target::parse(targetName).value_or(Target()); }
  ListOption<std::string> &subjectsOf(Repair kind) {
    std::array lists{std::ref(rowScales), std::ref(noFp8),
                     std::ref(widenResult), std::ref(widen), std::ref(scale)};
    return lists.at(llvm::find(kRepairs, kind) - kRepairs.begin());
  }
  int64_t leastFp8Size() const { return fp8 ? fp8Size.getValue() : 0; }

  Option<std::string> targetName{*this, "target",
                                 llvm::cl::desc("cpu, sm_80, sm_89 or sm_90"),
                                 llvm::cl::init("cpu")};
  Option<std::string> level{*this, "opt-level",
                            llvm::cl::desc("O0, O1, O2 or O3"),
                            llvm::cl::init("O2")};
  Option<std::string> dtype{*this, "dtype", llvm::cl::desc("f16 or bf16"),
                            llvm::cl::init("bf16")};
  Option<std::string> sizes{
      *this, "sizes",
      llvm::cl::desc("The value of each size, as in batch=16,length=9")};
  Option<std::string> stopAfter{*this, "stop-after",
                                llvm::cl::desc("The last pass to run")};
  Option<std::string> attention{*this, "attention",
                                llvm::cl::desc("library or generated"),
                                llvm::cl::init("library")};
  Option<bool> epilogues{
      *this, "epilogues",
      llvm::cl::desc("Let cuBLASLt add biases and apply GELU"),
      llvm::cl::init(true)};
  Option<bool> checks{*this, "checks",
                      llvm::cl::desc("Notice f16 overflows that an op hides"),
                      llvm::cl::init(true)};
  Option<bool> fusion{*this, "fusion",
                      llvm::cl::desc("Let ops share kernels and launches"),
                      llvm::cl::init(true)};
  Option<bool> weightCopies{
      *this, "weight-copies",
      llvm::cl::desc("Keep 16-bit copies of weights from step to step"),
      llvm::cl::init(true)};
  Option<bool> stageBuffers{
      *this, "stage-buffers",
      llvm::cl::desc("Hold back a window's stores to buffers until its update"),
      llvm::cl::init(true)};
  Option<int64_t> memoryBudget{
      *this, "memory-budget",
      llvm::cl::desc("The bytes for activations and gradients, or 0 for any")};
  Option<double> savedShare{
      *this, "saved-share",
      llvm::cl::desc("The part of the usual bytes that @forward may save"),
      llvm::cl::init(1)};
  Option<int64_t> chunkRows{
      *this, "chunk-rows",
      llvm::cl::desc(
          "The fewest rows in a chunk of logits, or 0 for a default")};
  Option<int32_t> ranks{*this, "ranks",
                        llvm::cl::desc("The processes that train together"),
                        llvm::cl::init(1)};
  Option<int32_t> rank{*this, "rank",
                       llvm::cl::desc("This process's number, from zero")};
  Option<bool> shard{
      *this, "shard",
      llvm::cl::desc("Split the optimizer's state and the gradients by rank")};
  ListOption<std::string> unsharded{
      *this, "unsharded",
      llvm::cl::desc("The optimizers whose state stays whole all the same")};
  Option<int64_t> bucketBytes{
      *this, "bucket-bytes",
      llvm::cl::desc("The size at which a bucket of gradients is summed"),
      llvm::cl::init(ExpandOptimizerOptions().bucketBytes)};
  Option<bool> exposeGradients{
      *this, "expose-gradients",
      llvm::cl::desc("Return the gradients instead of applying them")};
  Option<bool> keepGradients{
      *this, "keep-gradients",
      llvm::cl::desc("Return the gradients as well as applying them")};
  ListOption<int64_t> unusedOutputs{
      *this, "unused-outputs",
      llvm::cl::desc("The outputs of @forward that get no gradient")};
  ListOption<std::string> widen{
      *this, "widen", llvm::cl::desc("The matrix ops that are all f32")};
  ListOption<std::string> widenResult{
      *this, "widen-result",
      llvm::cl::desc("The matrix ops whose result is f32")};
  ListOption<std::string> scale{
      *this, "scale",
      llvm::cl::desc("The matrix ops whose gradients have their own scale")};
  Option<bool> fp8{*this, "fp8",
                   llvm::cl::desc("Give large products 8-bit operands")};
  Option<int64_t> fp8Size{
      *this, "fp8-size",
      llvm::cl::desc("The least harmonic mean of such a product's sizes"),
      llvm::cl::init(ChooseFp8Options().size)};
  ListOption<std::string> rowScales{
      *this, "row-scales",
      llvm::cl::desc(
          "The FP8 products whose every operand has a scale for each row")};
  ListOption<std::string> noFp8{
      *this, "no-fp8", llvm::cl::desc("The products that stay 16-bit")};
  Option<std::string> probes{
      *this, "probes",
      llvm::cl::desc("For a replay: none, matrix, samples, every, rounding, "
                     "total-rounding, gradients or fp8"),
      llvm::cl::init("none")};
  Option<bool> probeInF32{*this, "probe-in-f32",
                          llvm::cl::desc("For a replay: narrow nothing")};
};

/// In the order of `Probes`.
constexpr std::array<StringRef, 8> kProbeNames{
    "none",     "matrix",         "samples",   "every",
    "rounding", "total-rounding", "gradients", "fp8"};

using Passes = SmallVector<std::unique_ptr<Pass>>;
} // namespace

/// From chosen widths to a whole step, or to both passes of a region.
static void addTraining(Passes &passes, const Options &options, OptLevel level,
                        NarrowType dtype) {
  passes.push_back(createCheckIndices());
  if (!options.target().isGPU() && dtype == NarrowType::BF16)
    passes.push_back(createZeroIgnoredRows());
  passes.push_back(createAssignPrecision({level, dtype, options.target()}));
  if (options.checks)
    passes.push_back(createCheckOverflow());
  passes.push_back(createDifferentiate({llvm::to_vector(options.scale)}));
  passes.push_back(createCenterLogits({options.target()}));
  passes.push_back(createQuantizeProducts());
  passes.push_back(createInsertLossScaling());
  // Ranks sum whole gradients.
  if (options.ranks == 1)
    passes.push_back(createCompactGradients());
  passes.push_back(options.exposeGradients
                       ? createExposeGradients()
                       : createExpandOptimizer(
                             {level, dtype, options.ranks, options.rank,
                              options.shard, llvm::to_vector(options.unsharded),
                              options.bucketBytes, options.weightCopies,
                              options.stageBuffers, options.keepGradients}));
  passes.push_back(createReportFaults());
}

/// From chosen widths to a function that only measures.
static void addProbing(Passes &passes, const Options &options, OptLevel level,
                       NarrowType dtype) {
  Target target = options.target();
  SmallVector<int64_t> unused = llvm::to_vector(options.unusedOutputs);
  if (bool inherits = options.probes == "total-rounding";
      inherits || options.probes == "rounding") {
    passes.push_back(createProbeRounding({dtype, target, inherits}));
    passes.push_back(createAssignPrecision({level, dtype, target}));
    passes.push_back(createCenterLogits({target}));
    return;
  }
  if (options.probes == "fp8") {
    passes.push_back(createAssignPrecision({level, NarrowType::BF16, target}));
    passes.push_back(createProbeFp8({unused}));
    passes.push_back(createCenterLogits({target}));
    return;
  }
  if (options.probes == "gradients") {
    passes.push_back(createAssignPrecision({level, NarrowType::BF16, target}));
    passes.push_back(createProbeGradients({target, unused}));
  } else {
    passes.push_back(
        createInsertProbes({options.probes == "every", dtype, target, unused}));
    if (!options.probeInF32)
      passes.push_back(createAssignPrecision({level, dtype, target}));
  }
  passes.push_back(createDifferentiate({llvm::to_vector(options.scale)}));
  passes.push_back(createCenterLogits({target}));
  passes.push_back(createCollectProbes(
      {options.probes == "samples", options.probes == "gradients"}));
}

namespace {
/// The passes from a legalized module to its memory plan. A budget tries them
/// on copies.
struct Planning {
  void addTo(Passes &passes, ArrayRef<int64_t> unusedOutputs) const {
    passes.push_back(createSplitBackward(
        {llvm::to_vector(unusedOutputs), savedShare, target}));
    passes.push_back(createFuse({!fusion, target}));
    passes.push_back(createRecompute({target}));
    passes.push_back(createShortenLives());
    if (fusion)
      passes.push_back(target.isGPU() ? createBatchLaunches()
                                      : createPairLoops());
    passes.push_back(createPlanMemory());
  }

  /// What a region saves must not depend on its unused outputs.
  void operator()(OpPassManager &trial) const {
    Passes passes;
    addTo(passes, {});
    for (std::unique_ptr<Pass> &pass : passes)
      trial.addPass(std::move(pass));
  }

  Target target;
  bool fusion;
  double savedShare;
};
} // namespace

static Passes graphPasses(const Options &options) {
  auto level = OptLevel(options.level.back() - '0');
  NarrowType dtype =
      options.dtype == "f16" ? NarrowType::F16 : NarrowType::BF16;
  Passes passes;
  passes.push_back(createSpecialize({options.sizes}));
  passes.push_back(createVerifyInput());
  passes.push_back(createInlineCalls());
  bool isAlone =
      options.ranks == 1 || options.probes != "none" || options.exposeGradients;
  passes.push_back(createAssignRank({options.rank, isAlone}));
  passes.push_back(createExpandGradients());
  passes.push_back(createSimplify());
  passes.push_back(createPropagateLayout());
  passes.push_back(createChoosePrecision(
      {level, dtype, options.target(), llvm::to_vector(options.widen),
       llvm::to_vector(options.widenResult)}));
  passes.push_back(createChooseFp8({options.target(), options.leastFp8Size(),
                                    llvm::to_vector(options.rowScales),
                                    llvm::to_vector(options.noFp8)}));
  (options.probes == "none" ? addTraining : addProbing)(passes, options, level,
                                                        dtype);
  passes.push_back(createChunkRows({options.chunkRows, options.target()}));
  passes.push_back(createLowerAttention(
      {options.attention == "generated", options.target()}));
  if (!options.target().isGPU()) {
    passes.push_back(createEmulateFp8());
    passes.push_back(createLowerSort());
  }
  passes.push_back(createDecompose());
  passes.push_back(createSimplify());
  if (options.target().isGPU()) {
    passes.push_back(createAssignLayout());
    if (options.epilogues && options.fusion)
      passes.push_back(createFuseEpilogues());
    passes.push_back(createSimplify());
  }
  Planning planning{options.target(), options.fusion, options.savedShare};
  if (options.memoryBudget > 0)
    passes.push_back(createFitBudget(options.memoryBudget, planning));
  planning.addTo(passes, llvm::to_vector(options.unusedOutputs));
  passes.push_back(createGeneralizeKernels({options.target()}));
  return passes;
}

static void applyVariant(const Variant &variant, Options &options) {
  if (variant.probes != Probes::None) {
    options.probes = kProbeNames[size_t(variant.probes)].str();
    options.probeInF32 = variant.probeInF32;
  }
  for (const auto &[subject, kind] : variant.repairs.entries())
    options.subjectsOf(kind).push_back(subject);
  for (int64_t output : variant.unusedOutputs)
    options.unusedOutputs.push_back(output);
  if (variant.memoryBudget > 0)
    options.memoryBudget = variant.memoryBudget;
  if (variant.avoidedCalls.contains(FusedCall::Epilogue))
    options.epilogues = false;
  if (variant.avoidedCalls.contains(FusedCall::Attention))
    options.attention = "generated";
}

static PipelineChoices choicesOf(Options &options) {
  PipelineChoices choices{
      options.target(),
      {options.level, options.dtype, {}, options.leastFp8Size()},
      options.memoryBudget};
  for (Repair kind : kRepairs)
    for (const std::string &subject : options.subjectsOf(kind))
      choices.precision.repairs.add({subject, kind});
  return choices;
}

FailureOr<PipelineChoices>
ampc::buildPipeline(OpPassManager &passes, StringRef text,
                    function_ref<LogicalResult(const Twine &)> onError,
                    Through through, const Variant &variant) {
  Options options;
  std::string problem;
  llvm::raw_string_ostream problems(problem);
  if (failed(options.parseFromString(text, problems)))
    return onError("cannot read the options \"" + text +
                   "\": expected NAME=VALUE, with the names target, opt-level, "
                   "dtype, sizes, attention, epilogues, checks, fusion, widen, "
                   "widen-result, scale, fp8, fp8-size, row-scales, no-fp8, "
                   "weight-copies, stage-buffers, "
                   "memory-budget, saved-share, chunk-rows, ranks, rank, "
                   "shard, unsharded, bucket-bytes, stop-after, "
                   "unused-outputs, keep-gradients "
                   "and expose-gradients");
  auto check = [&](const Options::Option<std::string> &option,
                   ArrayRef<StringRef> choices) {
    if (llvm::is_contained(choices, option.getValue()))
      return success();
    return onError("expected " + option.ArgStr + " to be one of " +
                   llvm::join(choices, ", ") + ", found \"" +
                   option.getValue() + "\"");
  };
  if (failed(check(options.targetName, {"cpu", "sm_80", "sm_89", "sm_90"})) ||
      failed(check(options.level, {"O0", "O1", "O2", "O3"})) ||
      failed(check(options.dtype, {"f16", "bf16"})) ||
      failed(check(options.attention, {"library", "generated"})) ||
      failed(check(options.probes, kProbeNames)))
    return failure();
  if (options.rank < 0 || options.rank >= options.ranks)
    return onError("expected rank to be from 0 to below ranks, found rank=" +
                   Twine(options.rank) + " ranks=" + Twine(options.ranks));
  for (const Options::Option<int64_t> *count :
       {&options.bucketBytes, &options.fp8Size})
    if (*count < 1)
      return onError("expected " + count->ArgStr + " to be positive, found " +
                     Twine(*count));
  for (const Options::Option<int64_t> *count :
       {&options.memoryBudget, &options.chunkRows})
    if (*count < 0)
      return onError("expected " + count->ArgStr +
                     " not to be negative, found " + Twine(*count));
  if (!(options.savedShare >= 0 && options.savedShare <= 1))
    return onError("expected saved-share to be from 0 to 1");
  applyVariant(variant, options);

  SetVector<StringRef> names;
  for (std::unique_ptr<Pass> &pass : graphPasses(options)) {
    names.insert(pass->getArgument());
    passes.addPass(std::move(pass));
    if (names.back() == options.stopAfter)
      return choicesOf(options);
  }
  if (!options.stopAfter.empty())
    return onError("no pass is named \"" + options.stopAfter +
                   "\"; expected one of " + llvm::join(names, ", "));
  if (through == Through::Kernels)
    addKernelLowering(passes, options.target());
  return choicesOf(options);
}

void ampc::registerDialects(DialectRegistry &registry) {
  registerAmpDialect(registry);
  registerCodegenDialects(registry);
}

void ampc::registerPasses() {
  registerTransformPasses();
  registerCodegenPasses();
  registerExplainPass();
  registerPassPipeline(
      "amp-pipeline", "Compiles a training step to planned, lowered kernels",
      [](OpPassManager &passes, StringRef options,
         function_ref<LogicalResult(const Twine &)> onError) {
        return LogicalResult(buildPipeline(passes, options, onError));
      },
      [](function_ref<void(const mlir::detail::PassOptions &)> describe) {
        describe(Options());
      });
}
