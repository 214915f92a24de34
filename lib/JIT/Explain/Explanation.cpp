#include "Explanation.h"

#include "Program/ProgramBuilder.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/IR/Origin.h"
#include "ampc/JIT/Pipeline.h"
#include "ampc/Transforms/Memory/Liveness.h"
#include "ampc/Transforms/Precision/Widths.h"
#include "mlir/Pass/PassRegistry.h"

using namespace mlir;

namespace ampc {

static OwningOpRef<ModuleOp>
runOnCopy(ModuleOp module, const Twine &options,
          runtime::PrecisionOptions *precision = nullptr) {
  OwningOpRef<ModuleOp> copy = module.clone();
  auto passes = PassManager::on<ModuleOp>(module.getContext());
  auto report = [&](const Twine &message) {
    return LogicalResult(
        emitError(UnknownLoc::get(module.getContext()), message));
  };
  FailureOr<PipelineChoices> choices =
      buildPipeline(passes, options.str(), report, Through::Graph);
  if (failed(choices) || failed(passes.run(*copy)))
    return nullptr;
  if (precision)
    *precision = choices->precision;
  return copy;
}

static int64_t multiplyAddsOf(MatrixOp op) {
  auto width = [](Value tensor) { return shapeOf(tensor).back(); };
  if (auto convolution = dyn_cast<ConvolutionOp>(*op)) {
    auto [input, weight, output] = convolution.getTensors();
    return sizeOf(output) / width(output) * sizeOf(weight);
  }
  if (auto attention = dyn_cast<AttentionOp>(*op))
    return (sizeOf(attention.getQuery()) + sizeOf(attention)) *
           shapeOf(attention.getKey())[1] / (attention.getCausal() ? 2 : 1);
  Value first = op->getOperand(0);
  if (isa<MatmulOp>(op))
    return sizeOf(op->getResult(0)) * width(first);
  int64_t weights = 0;
  for (OpOperand &weight : matrixOperandsOf(op).drop_front())
    weights += sizeOf(weight.get());
  return sizeOf(first) / width(first) * weights;
}

static Explanation::MatrixOp describeMatrixOp(MatrixOp op,
                                              const Repairs &repairs) {
  auto text = [&](StringRef name) {
    return op->getAttrOfType<StringAttr>(name).str();
  };
  auto typeName = [](Value tensor) {
    Type type = elementOf(tensor);
    return type.isF32() ? "f32" : type.isF16() ? "f16" : "bf16";
  };
  std::string reason = text(names::kReason);
  if (int exponent = repairs.exponentOf(text(names::kOpName));
      exponent > 0 && elementOf(op->getOperand(0)).isF16())
    reason += "; repaired with a scale of 2^" + std::to_string(exponent) +
              " on its gradients";
  std::string fp8 = op->hasAttr(names::kFp8) ? text(names::kFp8) : "";
  return {.name = text(names::kOpName),
          .op = plainNameOf(op).str(),
          .module = moduleOf(op->getLoc()).str(),
          .source = sourceOf(op->getLoc()),
          .operandType = fp8.empty() || fp8 == names::kFp8Off
                             ? typeName(op->getOperand(0))
                             : "fp8",
          .resultType = typeName(op->getResult(0)),
          .reason = reason,
          .fp8 = fp8,
          .flops = 2 * multiplyAddsOf(op)};
}

static std::vector<Explanation::Live> describePeak(func::FuncOp step) {
  auto statuses = step.getOps<PublishOp>();
  std::vector<Explanation::Live> tensors;
  for (Value value :
       findLiveAtPeak(step.front(), SymbolTable(step->getParentOp()))) {
    Operation *last = readsOf(value).back()->getOwner();
    tensors.push_back(
        {.module = moduleOf(value.getLoc()).str(),
         .source = sourceOf(value.getLoc()),
         .bytes = bytesOf(value),
         .isGradient = isBase(*readsOf(value).back()) ||
                       (!statuses.empty() && last->getParentOp() == step &&
                        (*statuses.begin())->isBeforeInBlock(last))});
  }
  return tensors;
}

static FailureOr<runtime::Program>
plan(ModuleOp module, const Twine &options,
     std::vector<Explanation::Live> *peak = nullptr) {
  OwningOpRef<ModuleOp> planned = runOnCopy(module, options);
  runtime::Program program;
  if (!planned || failed(buildProgram(*planned, program)))
    return failure();
  if (auto step = planned->lookupSymbol<func::FuncOp>(names::kTrain);
      step && peak)
    *peak = describePeak(step);
  return program;
}

static int64_t bytesOfRole(const runtime::Program &program, ampc_role role) {
  int64_t bytes = 0;
  for (const runtime::Slot &slot : program.slots)
    if (slot.role == role)
      bytes +=
          llvm::product_of(slot.shape) * int64_t(runtime::byteWidth(slot.type));
  return bytes;
}

static std::vector<Explanation::Bytes>
compareMemory(const runtime::Program &mixed, const runtime::Program &wide) {
  if (mixed.region && wide.region)
    return {{"saved for the backward pass", int64_t(mixed.region->savedBytes()),
             int64_t(wide.region->savedBytes())},
            {"scratch", mixed.arenaBytes, wide.arenaBytes}};
  std::vector<Explanation::Bytes> parts{
      {"activations and gradients", mixed.arenaBytes, wide.arenaBytes}};
  for (auto [part, role] : {std::pair("weights", AMPC_ROLE_PARAMETER),
                            {"16-bit weights", AMPC_ROLE_CACHE},
                            {"optimizer state", AMPC_ROLE_MOMENT},
                            {"buffers", AMPC_ROLE_BUFFER},
                            {"scaler and accumulation", AMPC_ROLE_CONTROL}})
    parts.push_back({part, bytesOfRole(mixed, role), bytesOfRole(wide, role)});
  return parts;
}

FailureOr<Explanation> explainModule(ModuleOp module, StringRef options) {
  Explanation explanation;
  FailureOr<runtime::Program> mixed = plan(module, options, &explanation.peak);
  if (failed(mixed))
    return failure();
  // The step in fp32 is one that does nothing to save memory.
  FailureOr<runtime::Program> wide =
      plan(module,
           options + " opt-level=O0 memory-budget=0 saved-share=1 chunk-rows=" +
               Twine(INT64_MAX));
  runtime::PrecisionOptions precision;
  OwningOpRef<ModuleOp> typed = runOnCopy(
      module, options + " stop-after=amp-assign-precision", &precision);
  if (failed(wide) || !typed)
    return failure();

  explanation.optLevel = precision.optLevel;
  typed->walk([&](MatrixOp op) {
    explanation.matrixOps.push_back(describeMatrixOp(op, precision.repairs));
  });
  explanation.commands = mixed->train.notes;
  if (const std::optional<runtime::CompiledRegion> &region = mixed->region) {
    explanation.commands = region->forward.notes;
    for (const runtime::Entry &stage : region->backward)
      llvm::append_range(explanation.commands, stage.notes);
  }
  explanation.memory = compareMemory(*mixed, *wide);
  return explanation;
}

namespace {
class ExplainPass : public PassWrapper<ExplainPass, OperationPass<ModuleOp>> {
public:
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(ExplainPass)

  explicit ExplainPass(StringRef options) : options(options) {}

  void getDependentDialects(DialectRegistry &registry) const override {
    registry.insert<AmpDialect>();
  }

  void runOnOperation() override {
    FailureOr<Explanation> explanation = explainModule(getOperation(), options);
    if (failed(explanation))
      return signalPassFailure();
    for (const Explanation::MatrixOp &op : explanation->matrixOps)
      remarkAt(op.source) << op.op << ' ' << op.name << " takes "
                          << op.operandType << " and gives " << op.resultType
                          << ": " << op.reason;
    for (const runtime::Note &command : explanation->commands)
      remarkAt(command.source)
          << command.kind << ' ' << command.name << " moves " << command.bytes
          << " bytes" << (command.module.empty() ? "" : " in ")
          << command.module;
    for (auto [part, mixed, fp32] : explanation->memory)
      emitRemark(getOperation().getLoc())
          << part << ": " << mixed << " bytes, against " << fp32 << " in fp32";
    markAllAnalysesPreserved();
  }

private:
  InFlightDiagnostic remarkAt(StringRef source) {
    auto [file, digits] = source.rsplit(':');
    unsigned line = 0;
    return emitRemark(digits.getAsInteger(10, line)
                          ? getOperation().getLoc()
                          : FileLineColLoc::get(&getContext(), file, line, 1));
  }

  std::string options;
};
} // namespace

void registerExplainPass() {
  registerPassPipeline(
      "amp-explain",
      "Remarks on the types, commands and memory that --amp-pipeline would "
      "give with these options",
      [](OpPassManager &passes, StringRef options,
         function_ref<LogicalResult(const Twine &)>) {
        passes.addPass(std::make_unique<ExplainPass>(options));
        return success();
      },
      [](function_ref<void(const mlir::detail::PassOptions &)>) {});
}

} // namespace ampc
