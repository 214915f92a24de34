// The trainer's part in a diagnosis: running a batch again, with probes.
//
// A replay reads the trainer's weights, and has its own arena and counters. So
// it changes no state, and healthy steps keep their memory and their graphs.

#include "Tensors.h"
#include "ampc/ABI/StateNames.h"
#include "ampc/Runtime/Trainer.h"

#include <cstring>

namespace ampc::runtime {

/// The alignment that kernels assume of any operand.
static constexpr size_t kAlignment = 16;

Trainer::Rerun Trainer::prepareRerun(const Program &program,
                                     const ampc_batch *batch) {
  const LoadedProgram &loaded = findLoaded(program);
  Rerun rerun{.loaded = loaded, .inputs = {}, .variant = loaded.variant};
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
      rerun.variant.unusedOutputs.push_back(int64_t(i));
  }
  return rerun;
}

Readings Trainer::replay(const Rerun &rerun, const Variant &probing,
                         float scale) {
  Variant variant = rerun.variant;
  variant.probes = probing.probes;
  variant.probeInF32 = probing.probeInF32;
  variant.repairs.add(probing.repairs);
  LoadedProgram probed =
      prepareAccepted(rerun.loaded.program, rerun.loaded.recompile, variant);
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
    } else if (slot.name == control::kScale) {
      base = holding(scale);
    } else if (slot.name == control::kCounter) {
      // The step has counted itself, and the replay needs its random numbers.
      int64_t counter = 0;
      read(control::kCounter, &counter, sizeof(counter));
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

std::vector<Finding> Trainer::findCauses(const Program &program,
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
  return runtime::diagnose(
      failure, std::bind_front(&Trainer::replay, this, std::cref(rerun)));
}

std::span<const ampc_finding> Trainer::diagnose(const Program &program,
                                                const ampc_batch *batch) {
  findings = findCauses(program, batch);
  findingViews.clear();
  for (const Finding &finding : findings)
    findingViews.push_back(finding.view());
  return findingViews;
}

Readings Trainer::measure(const Program &program, const ampc_batch *batch,
                          bool everyOp) {
  return replay(
      prepareRerun(program, batch),
      {.probes = everyOp ? Probes::Every : Probes::Samples, .probeInF32 = true},
      1);
}

} // namespace ampc::runtime
