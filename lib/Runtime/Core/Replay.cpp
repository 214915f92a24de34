// The trainer's part in a diagnosis: running a batch again, with probes.
//
// A replay reads the trainer's weights, and has its own arena and counters. So
// it changes no state, and healthy steps keep their memory and their graphs.

#include "Tensors.h"
#include "ampc/Runtime/Trainer.h"

#include <cstring>

namespace ampc::runtime {

/// What kernels ask of any operand.
static constexpr size_t kAlignment = 16;

ampc_symptom Trainer::awaitSymptom() {
  if (!latest && !latestRegionPublished)
    throw Error("there is no symptom, because no step or pass has run");
  if (latestRegionPublished == false)
    return AMPC_HEALTHY;
  return ampc_symptom(
      device.backend().awaitStatus()[size_t(StatusField::Symptom)]);
}

void Trainer::excuseScale() {
  if (!latest)
    throw Error("there is nothing to excuse, because no step has run");
  auto set = [&](std::string_view name, auto value) {
    if (states.contains(name))
      write(name, &value, sizeof(value));
  };
  StepStatus status = device.backend().awaitStatus();
  if (latest->window > 1 && getWindowPosition() > 0)
    return set(kWindowCondition, WindowCondition::NonFiniteForward);
  set(kScale, status[size_t(StatusField::Scale)]);
  set(kGrowthTracker, int64_t(status[size_t(StatusField::Streak)]));
}

Trainer::Rerun Trainer::prepareRerun(const Program &program,
                                     const ampc_batch *batch) {
  Rerun rerun{.loaded = findLoaded(program), .inputs = {}, .options = {}};
  if (!batch) {
    if (latest != rerun.loaded.program ||
        latestInputs.size() != rerun.loaded.inputCount)
      throw Error("the latest step's batch is not at hand, so `batch` must "
                  "give it");
    rerun.inputs = latestInputs;
    return rerun;
  }
  checkCount(rerun.loaded.inputCount, batch->input_count, "input(s)");
  for (size_t i = 0; i < batch->input_count; ++i)
    rerun.inputs.push_back(
        checkedOperand(device, program.slots[i], batch->inputs[i]));
  if (!program.region)
    return rerun;
  if (batch->output_count > 0)
    checkCount(rerun.loaded.outputCount, batch->output_count, "output(s)");
  for (size_t i = 0; i < rerun.loaded.outputCount; ++i) {
    if (batch->output_count > 0 && batch->output_gradients[i].data &&
        program.region->outputHasGradient[i])
      rerun.inputs.push_back(
          checkedGradient(device, program.slots[batch->input_count + i],
                          batch->output_gradients[i]));
    else
      rerun.options += " unused-outputs=" + std::to_string(i);
  }
  return rerun;
}

Readings Trainer::replay(const Rerun &rerun, const std::string &options,
                         float scale) {
  auto recompile = [&](const std::string &more) -> const Program & {
    return rerun.loaded.recompile(rerun.options + options + more);
  };
  LoadedProgram probed =
      prepareAccepted({rerun.loaded.program, &recompile("")}, recompile);
  const Program &program = *probed.program;

  std::vector<Memory> own;
  auto allocate = [&](size_t bytes) {
    return own.emplace_back(device.allocate(std::max(bytes, kAlignment))).get();
  };
  auto holding = [&](auto value) {
    std::byte *memory = allocate(sizeof(value));
    device.backend().upload(memory, &value, sizeof(value));
    return memory;
  };
  std::vector<size_t> offsets{0};
  for (const Slot &slot : program.slots)
    if (slot.role == AMPC_ROLE_OUTPUT)
      offsets.push_back(
          offsets.back() +
          (TensorType{slot.type, slot.shape}.bytes() + kAlignment - 1) /
              kAlignment * kAlignment);
  std::vector<std::byte> measured(offsets.back());
  if (measured.empty())
    return {&program, {}};
  std::byte *outputs =
      own.emplace_back(device.allocateFilled(measured.size(), {})).get();

  probed.bases.front() = allocate(program.arenaBytes);
  for (size_t i = 0; i < program.slots.size(); ++i) {
    const Slot &slot = program.slots[i];
    std::byte *&base = probed.bases[1 + i];
    if (slot.role == AMPC_ROLE_INPUT) {
      base = rerun.inputs.at(i);
    } else if (slot.role == AMPC_ROLE_OUTPUT) {
      base = outputs + offsets[i - probed.inputCount];
    } else if (slot.name == kScale) {
      base = holding(scale);
    } else if (slot.name == kCounter) {
      int64_t counter = 0;
      read(kCounter, &counter, sizeof(counter));
      base = holding(counter - 1);
    } else {
      base =
          findState(slot.name, TensorType{slot.type, slot.shape}.bytes()).data;
    }
  }
  probed.forward->run(probed.bases, allocate(probed.forward->workspaceBytes()));
  device.backend().download(measured.data(), outputs, measured.size());

  Readings readings{&program, {}};
  auto next = offsets.begin();
  auto take = [&](float *numbers, size_t count) {
    std::memcpy(numbers, &measured[*next++], count * sizeof(float));
  };
  for (const Probe &probe : program.probes) {
    Reading &reading = readings.all.emplace_back(Reading{&probe});
    take(&reading.least, 1);
    take(&reading.greatest, 1);
    reading.sample.resize(probe.sampleSize);
    if (probe.sampleSize > 0)
      take(reading.sample.data(), reading.sample.size());
  }
  return readings;
}

std::span<const ampc_finding> Trainer::diagnose(const Program &program,
                                                const ampc_batch *batch) {
  Rerun rerun = prepareRerun(program, batch);
  Failure failure{.isRegion = program.region.has_value()};
  if (failure.isRegion) {
    failure.isInGradient = batch->output_count > 0;
  } else if (latest == rerun.loaded.program) {
    failure.isInGradient = awaitSymptom() == AMPC_GRADIENT_NOT_FINITE;
    failure.scale = device.backend().awaitStatus()[size_t(StatusField::Scale)];
  } else {
    throw Error("the latest step was not one of this program");
  }
  findings = runtime::diagnose(
      failure, std::bind_front(&Trainer::replay, this, std::cref(rerun)));
  diagnosed = rerun.loaded.program;
  return findings;
}

Readings Trainer::measure(const Program &program, const ampc_batch *batch,
                          bool everyOp) {
  return replay(prepareRerun(program, batch),
                everyOp ? " probes=every probe-in-f32=true"
                        : " probes=samples probe-in-f32=true",
                1);
}

} // namespace ampc::runtime
