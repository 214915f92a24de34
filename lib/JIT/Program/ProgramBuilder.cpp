// The parts of a program that its entries share: slots, constants and faults.

#include "ProgramBuilder.h"
#include "ampc/Analysis/LaunchBatches.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/IR/Ops.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;
using ampc::runtime::Program;
using ampc::runtime::Slot;

namespace ampc {

std::optional<ampc_type> convertElementType(Type type) {
  if (type.isF32())
    return AMPC_F32;
  if (type.isF16())
    return AMPC_F16;
  if (type.isBF16())
    return AMPC_BF16;
  if (type.isInteger(64))
    return AMPC_I64;
  if (type.isInteger(32))
    return AMPC_I32;
  if (type.isInteger(1))
    return AMPC_BOOL;
  return std::nullopt;
}

/// Constants have no role, because they are not slots.
static std::optional<ampc_role> convertRole(Role role) {
  switch (role) {
  case Role::Parameter:
    return AMPC_ROLE_PARAMETER;
  case Role::Buffer:
    return AMPC_ROLE_BUFFER;
  case Role::Moment:
    return AMPC_ROLE_MOMENT;
  case Role::Hyperparameter:
    return AMPC_ROLE_HYPERPARAMETER;
  case Role::Control:
    return AMPC_ROLE_CONTROL;
  case Role::Cache:
    return AMPC_ROLE_CACHE;
  case Role::Constant:
    break;
  }
  return std::nullopt;
}

static LogicalResult addSlot(Program &program, Location loc, StringRef name,
                             ampc_role role, Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  std::optional<ampc_type> element;
  if (tensor && tensor.hasStaticShape())
    element = convertElementType(tensor.getElementType());
  if (!element)
    return emitError(loc) << "the runtime cannot hold " << name << " as "
                          << type;
  Slot &slot = program.slots.emplace_back();
  slot.name = name;
  slot.role = role;
  slot.type = *element;
  slot.shape = tensor.getShape();
  return success();
}

/// Numbers the function's inputs and outputs, which are the first slots.
static LogicalResult addSignature(func::FuncOp function, Program &program,
                                  Numbering &numbering) {
  auto add = [&](StringAttr given, const Twine &fallback, ampc_role role,
                 Type type) {
    (role == AMPC_ROLE_INPUT ? numbering.arguments : numbering.results)
        .push_back({uint32_t(program.slots.size() + 1), 0});
    return addSlot(program, function.getLoc(),
                   given ? given.str() : fallback.str(), role, type);
  };
  for (auto [i, type] : llvm::enumerate(function.getArgumentTypes()))
    if (failed(add(function.getArgAttrOfType<StringAttr>(i, names::kName),
                   "input " + Twine(i), AMPC_ROLE_INPUT, type)))
      return failure();
  for (auto [i, type] : llvm::enumerate(function.getResultTypes()))
    if (!function.getResultAttr(i, names::kSavedAt) &&
        failed(add(function.getResultAttrOfType<StringAttr>(i, names::kName),
                   "output " + Twine(i), AMPC_ROLE_OUTPUT, type)))
      return failure();
  return success();
}

/// Gives the bytes of `Slot::initial`: none, one element, or all of them.
static LogicalResult getInitialBytes(StateOp state,
                                     std::vector<std::byte> &bytes) {
  ElementsAttr initial = state.getInitialAttr();
  if (!initial)
    return success();
  auto dense = dyn_cast<DenseElementsAttr>(initial);
  if (!dense)
    return state.emitError("the initial value of @")
           << state.getSymName() << " must be written as dense<...>";
  if (!dense.getElementType().isInteger(1)) {
    const auto *raw =
        reinterpret_cast<const std::byte *>(dense.getRawData().data());
    bytes.assign(raw, raw + dense.getRawData().size());
  } else if (dense.isSplat()) {
    bytes = {std::byte(dense.getSplatValue<bool>())};
  } else {
    // MLIR packs booleans into bits.
    for (bool value : dense.getValues<bool>())
      bytes.push_back(std::byte(value));
  }
  return success();
}

static LogicalResult addConstant(StateOp state, Program &program) {
  std::vector<std::byte> pattern;
  if (failed(getInitialBytes(state, pattern)))
    return failure();
  auto type = cast<ShapedType>(state.getType());
  std::vector<std::byte> &bytes = program.constants.emplace_back(
      type.getNumElements() *
      llvm::divideCeil(type.getElementTypeBitWidth(), 8));
  if (!pattern.empty())
    for (size_t done = 0; done < bytes.size(); done += pattern.size())
      llvm::copy(pattern, bytes.data() + done);
  return success();
}

static LogicalResult addStates(ModuleOp module, Program &program,
                               Numbering &numbering) {
  SmallVector<StateOp> constants;
  for (StateOp state : module.getOps<StateOp>()) {
    std::optional<ampc_role> role = convertRole(state.getRole());
    if (!role) {
      constants.push_back(state);
      continue;
    }
    if (failed(addSlot(program, state.getLoc(), state.getSymName(), *role,
                       state.getType())) ||
        failed(getInitialBytes(state, program.slots.back().initial)))
      return failure();
    // The arena is base 0, so a slot's base is one more than its index.
    numbering.states[state.getSymName()] = program.slots.size();
  }
  for (StateOp state : constants) {
    if (failed(addConstant(state, program)))
      return failure();
    numbering.states[state.getSymName()] =
        program.slots.size() + program.constants.size();
  }
  return success();
}

static LogicalResult markWritten(func::FuncOp step, const Numbering &numbering,
                                 Program &program) {
  for (StoreOp store : step.getOps<StoreOp>()) {
    size_t index = numbering.states.lookup(store.getState()) - 1;
    if (index >= program.slots.size())
      return store.emitOpError("writes a constant");
    program.slots[index].written = true;
  }
  return success();
}

std::optional<int64_t> numberIn(DictionaryAttr attributes, StringRef name) {
  auto number = attributes ? attributes.getAs<IntegerAttr>(name) : nullptr;
  return number ? std::optional(number.getInt()) : std::nullopt;
}

/// The runtime cannot include the dialect, so it repeats this enum.
template <ProbeRole Ours, runtime::Probe::Role Theirs>
static constexpr bool kAgree = int(Ours) == int(Theirs);
static_assert(kAgree<ProbeRole::Given, runtime::Probe::Role::Given> &&
              kAgree<ProbeRole::Constant, runtime::Probe::Role::Constant> &&
              kAgree<ProbeRole::Computed, runtime::Probe::Role::Computed> &&
              kAgree<ProbeRole::Operand, runtime::Probe::Role::Operand> &&
              kAgree<ProbeRole::Product, runtime::Probe::Role::Product> &&
              kAgree<ProbeRole::Outcome, runtime::Probe::Role::Outcome>);

static runtime::Probe readProbe(DictionaryAttr entry) {
  auto text = [&](StringRef key) {
    auto found = entry.getAs<StringAttr>(key);
    return found ? found.str() : "";
  };
  ArrayRef<int64_t> parents = entry.getAs<DenseI64ArrayAttr>("parents");
  auto range = entry.getAs<DenseF64ArrayAttr>("range");
  return {.role = runtime::Probe::Role(numberIn(entry, "role").value_or(0)),
          .isGradient = entry.contains("gradient"),
          .isNarrow = entry.contains("narrow"),
          .op = text("op"),
          .name = text("subject"),
          .module = text("module"),
          .source = text("source"),
          .parents = {parents.begin(), parents.end()},
          .low = range ? range[0] : 0,
          .high = range ? range[1] : 0,
          .sampleSize = numberIn(entry, "sample").value_or(0)};
}

/// Collectives line up if they have the same sizes, and serve the same states.
static uint64_t signatureOfSums(const Program &program) {
  std::string text;
  for (const runtime::Entry *entry : {&program.accumulate, &program.train}) {
    for (const runtime::Command &command : entry->commands) {
      if (const auto *phase = std::get_if<runtime::SumPhase>(&command))
        text += std::to_string(phase->count) + (phase->finishes ? ")" : "(");
      if (const auto *phase = std::get_if<runtime::ExchangePhase>(&command))
        for (const runtime::ExchangePhase::Shard &shard : phase->shards)
          text += std::to_string(shard.count) + (phase->finishes ? "]" : "[");
    }
  }
  if (text.empty())
    return 0;
  for (const Slot &slot : program.slots)
    if (slot.written &&
        (slot.role == AMPC_ROLE_PARAMETER || slot.role == AMPC_ROLE_BUFFER))
      text += slot.name + '\0';
  return llvm::xxh3_64bits(text) | 1;
}

LogicalResult buildProgram(ModuleOp module, Program &program) {
  auto arenaBytes = module->getAttrOfType<IntegerAttr>(names::kArenaBytes);
  auto forward = module.lookupSymbol<func::FuncOp>(names::kForward);
  auto main =
      forward ? forward : module.lookupSymbol<func::FuncOp>(names::kTrain);
  if (!arenaBytes || !main)
    return module.emitError("a program needs the whole pipeline; only "
                            "ampc_lower takes the option stop-after");
  program.arenaBytes = arenaBytes.getInt();

  if (auto probes = module->getAttrOfType<ArrayAttr>(names::kProbes))
    llvm::append_range(
        program.probes,
        llvm::map_range(probes.getAsRange<DictionaryAttr>(), readProbe));
  if (auto limit = module->getAttrOfType<FloatAttr>(names::kNarrowLimit))
    program.narrowLimit = limit.getValueAsDouble();

  auto textsOf = [&](StringRef name) {
    std::vector<std::string> texts;
    if (auto listed = module->getAttrOfType<ArrayAttr>(name))
      for (StringRef text : listed.getAsValueRange<StringAttr>())
        texts.push_back(text.str());
    return texts;
  };
  program.narrowOps = textsOf(names::kNarrowOps);
  program.fp8Ops = textsOf(names::kFp8Ops);
  program.forcedFp8Ops = textsOf(names::kForcedFp8Ops);
  program.fallbacks = textsOf(names::kFallbacks);
  if (auto shard = module->getAttrOfType<StringAttr>(names::kShard))
    program.shard = shard.str();

  Numbering numbering;
  for (auto [index, entry] : llvm::enumerate(listEntries(module)))
    numbering.kernels[entry] = index;
  if (failed(addSignature(main, program, numbering)) ||
      failed(addStates(module, program, numbering)))
    return failure();
  for (PublishOp publish : main.getOps<PublishOp>())
    for (StringRef fault : publish.getFaults().getAsValueRange<StringAttr>())
      program.faults.emplace_back(fault);
  if (forward) {
    if (failed(markWritten(forward, numbering, program)))
      return failure();
    return buildRegion(forward,
                       module.lookupSymbol<func::FuncOp>(names::kBackward),
                       numbering, program);
  }

  for (LossScaleOp rule : module.getOps<LossScaleOp>())
    if (!rule.getFixed())
      program.minScale = rule.getMin().convertToDouble();
  auto buildStep = [&](func::FuncOp step, runtime::Entry &entry) {
    return success(succeeded(markWritten(step, numbering, program)) &&
                   succeeded(buildEntry(step, numbering, entry)));
  };
  if (auto accumulate = module.lookupSymbol<func::FuncOp>(names::kAccumulate)) {
    for (TrainingOp training : module.getOps<TrainingOp>())
      program.window = int64_t(training.getAccumulate());
    if (failed(buildStep(accumulate, program.accumulate)))
      return failure();
  }
  if (auto refresh = module.lookupSymbol<func::FuncOp>(names::kRefresh))
    if (failed(buildEntry(refresh, numbering, program.refresh)))
      return failure();
  if (failed(buildStep(main, program.train)))
    return failure();
  program.sumSignature = signatureOfSums(program);
  return success();
}

} // namespace ampc
