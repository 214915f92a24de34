// The trainer's part in the overflow policy: it describes a failure to the
// policy, and carries out the decision.

#include "Tensors.h"
#include "ampc/ABI/StateNames.h"
#include "ampc/Runtime/Trainer.h"

#include <limits>

namespace ampc::runtime {

ampc_symptom Trainer::awaitSymptom() {
  if (!latest && !latestRegionPublished)
    throw Error("there is no symptom, because no step or pass has run");
  if (latestRegionPublished == false)
    return AMPC_HEALTHY;
  return ampc_symptom(
      device.backend().awaitStatus()[size_t(StatusField::Symptom)]);
}

void Trainer::undoBackoff() {
  if (!latest)
    throw Error("there is no back-off to undo, because no step has run");
  auto set = [&](std::string_view name, auto value) {
    if (states.contains(name))
      write(name, &value, sizeof(value));
  };
  StepStatus status = device.backend().awaitStatus();
  // Within a window the scale has yet to change, and this keeps it from it.
  if (latest->window > 1 && getWindowPosition() > 0)
    return set(control::kWindowCondition, WindowCondition::NonFiniteForward);
  set(control::kScale, status[size_t(StatusField::Scale)]);
  set(control::kGrowthTracker, int64_t(status[size_t(StatusField::Streak)]));
}

/// `infinity` is the bit pattern of +inf. Every larger magnitude is a NaN.
template <typename Bits>
static uint8_t scanBits(Backend &backend, const std::byte *data, size_t count,
                        Bits infinity) {
  constexpr size_t kChunk = size_t(1) << 20;
  constexpr Bits kMagnitude = std::numeric_limits<Bits>::max() >> 1;
  std::vector<Bits> chunk;
  uint8_t found = 0;
  for (size_t done = 0; done < count; done += chunk.size()) {
    chunk.resize(std::min(count - done, kChunk));
    backend.download(chunk.data(), data + done * sizeof(Bits),
                     chunk.size() * sizeof(Bits));
    for (Bits bits : chunk)
      found |= ((bits & kMagnitude) > infinity ? kHasNaN : 0) |
               ((bits & kMagnitude) == infinity ? kHasInfinity : 0);
  }
  return found;
}

/// The mask of `NonFinite` for a slot's tensor in the device's memory.
static uint8_t scan(Backend &backend, const Slot &slot, const std::byte *data) {
  size_t count =
      TensorType{slot.type, slot.shape}.bytes() / byteWidth(slot.type);
  switch (slot.type) {
  case AMPC_F32:
    return scanBits<uint32_t>(backend, data, count, 0x7F800000);
  case AMPC_F16:
    return scanBits<uint16_t>(backend, data, count, 0x7C00);
  case AMPC_BF16:
    return scanBits<uint16_t>(backend, data, count, 0x7F80);
  default:
    return 0;
  }
}

FailedCall Trainer::describeFailure(const Program &program,
                                    const ampc_overflow_context &context,
                                    std::span<std::byte *const> inputs) {
  const LoadedProgram &loaded = findLoaded(program);
  FailedCall call{.repairs = loaded.program->precision.repairs};
  for (size_t i = 0; i < std::min(inputs.size(), loaded.inputCount); ++i)
    call.inInputs |= scan(device.backend(), program.slots[i], inputs[i]);
  call.diagnose = [this, &program, &context, count = loaded.inputCount] {
    std::vector<Finding> found = findCauses(program, context.batch);
    auto slots = std::span(program.slots).first(count);
    for (Finding &finding : found) {
      auto slot = std::ranges::find(slots, finding.name, &Slot::name);
      if (finding.op == "input" && slot != slots.end() && context.input_names)
        if (const char *name = context.input_names[slot - slots.begin()])
          finding.name = name;
    }
    return found;
  };
  return call;
}

void Trainer::handleFailedPass(const Program &program, OverflowPolicy &policy,
                               const ampc_overflow_context &context) {
  if (!context.batch)
    throw Error("a region's pass needs `context->batch`");
  Rerun rerun = prepareRerun(program, context.batch);
  FailedCall call = describeFailure(program, context, rerun.inputs);
  call.inGradient = context.batch->output_count > 0;
  call.scaleLevel = context.scale_level;
  if (context.output_count > 0)
    checkCount(rerun.loaded.outputCount, context.output_count, "output(s)");
  for (size_t i = 0; i < context.output_count; ++i) {
    const Slot &slot = program.slots[rerun.loaded.inputCount + i];
    call.inResults |= scan(device.backend(), slot,
                           checkedOperand(device, slot, context.outputs[i]));
  }
  policy.handle(call, context);
}

static bool isAtFloor(const Program &program, float scale) {
  constexpr double kRounding =
      1 + double(std::numeric_limits<float>::epsilon());
  return !program.minScale || scale <= *program.minScale * kRounding;
}

static void requireGather(const Program &program,
                          const ampc_overflow_context &context) {
  if (program.sumSignature && !context.gather)
    throw Error("the program was compiled for several ranks, which need "
                "`context->gather` to decide alike");
}

void Trainer::probe(const Program &program, OverflowPolicy &policy,
                    const ampc_overflow_context &context) {
  if (!context.batch)
    throw Error("a probe needs `context->batch`");
  requireGather(program, context);
  Rerun rerun = prepareRerun(program, context.batch);
  const Repairs &compiled = rerun.loaded.program->precision.repairs;
  policy.noteCompiledRepairs(compiled);
  if (!policy.mayRepair())
    return;
  // The probe may overwrite the copies of the latest inputs.
  latestInputs.clear();
  policy.handleProbe([&] { return findQuietErrors(rerun, context); },
                     *rerun.loaded.program, context);
  restoreArena();
  if (policy.reloadsPrograms() && !program.region)
    reloadWith(policy.getRepairs());
}

void Trainer::handleOverflow(const Program &program, OverflowPolicy &policy,
                             const ampc_overflow_context &context) {
  policy.noteCompiledRepairs(loadedVariant(program).precision.repairs);
  if (program.region)
    return handleFailedPass(program, policy, context);
  if (latest != findLoaded(program).program)
    throw Error("the latest step was not one of this program, or its overflow "
                "has already been handled");
  requireGather(program, context);
  ampc_verdict status = statusOf(device.backend().awaitStatus());
  OverflowPolicy::Decision decision;
  if (ampc_symptom symptom = awaitSymptom(); symptom != AMPC_HEALTHY) {
    FailedCall call = describeFailure(
        program, context,
        context.batch ? prepareRerun(program, context.batch).inputs
                      : latestInputs);
    call.inGradient = symptom == AMPC_GRADIENT_NOT_FINITE;
    call.scaleLevel = call.inGradient && isAtFloor(program, status.scale)
                          ? AMPC_SCALE_AT_FLOOR
                          : AMPC_SCALE_ABOVE_FLOOR;
    call.inResults = (std::isnan(status.loss) ? kHasNaN : 0) |
                     (std::isinf(status.loss) ? kHasInfinity : 0);
    decision = policy.handle(call, context);
  }
  policy.noteStatus(&status);
  if (decision.undoesBackoff)
    undoBackoff();
  if (policy.reloadsPrograms())
    reloadWith(policy.getRepairs());
}

} // namespace ampc::runtime
