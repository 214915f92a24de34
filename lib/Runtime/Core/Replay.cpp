// The trainer's part in a diagnosis or a probe: running a batch only to
// measure.
//
// A replay reads the trainer's weights, and has its own counters, so it changes
// no state. It borrows the arena, which holds nothing between steps. If that is
// too small it has its own, and frees the trainer's meanwhile. Only a diagnosis
// with room and no budget keeps both, so that healthy steps keep their graphs.

#include "Tensors.h"
#include "ampc/ABI/StateNames.h"
#include "ampc/Runtime/Fp8Errors.h"
#include "ampc/Runtime/Trainer.h"

#include <cstring>
#include <future>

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

Measurements Trainer::runProbes(const Rerun &rerun, const Variant &probing,
                                float scale, std::span<const uint32_t> idle) {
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

  auto borrow = [&](const Memory &memory, size_t bytes) {
    return memory && bytes <= capacityOf(memory) ? memory.get()
                                                 : allocate(bytes);
  };
  std::vector<std::byte *> inputs = rerun.inputs;
  bool hasSwitches = variant.probes == Probes::Rounding ||
                     variant.probes == Probes::TotalRounding;
  if (hasSwitches) {
    std::byte *on = holding(1.0F), *off = holding(0.0F);
    inputs.resize(rerun.loaded.inputCount);
    for (uint32_t index = 0; index < program.probes.size(); ++index)
      if (Probe::Role role = program.probes[index].role;
          role == Probe::Role::Product || role == Probe::Role::Computed)
        inputs.push_back(std::ranges::binary_search(idle, index) ? off : on);
  }

  // A healthy run may have no room for two arenas. `restoreArena` follows.
  bool isProbe = hasSwitches || variant.probes == Probes::Gradients ||
                 variant.probes == Probes::Fp8;
  nextStage = {};
  if (size_t(program.arenaBytes) > capacityOf(arena) &&
      (isProbe || program.memoryBudget > 0 ||
       !device.hasRoomFor(program.arenaBytes)))
    arena.reset();
  probed.bases.front() = borrow(arena, program.arenaBytes);
  for (size_t i = 0; i < program.slots.size(); ++i) {
    const Slot &slot = program.slots[i];
    std::byte *&base = probed.bases[1 + i];
    if (slot.role == AMPC_ROLE_INPUT) {
      base = inputs.at(i);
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
  // The workspace may hold the copies of the latest step's inputs.
  size_t scratch = probed.forward->workspaceBytes();
  probed.forward->run(probed.bases, latestInputs.empty()
                                        ? borrow(workspace, scratch)
                                        : allocate(scratch));
  device.backend().download(measured.data(), outputs, measured.size());

  Measurements found{&program, {}};
  auto next = offsets.begin();
  auto take = [&](float *numbers, size_t count) {
    std::memcpy(numbers, &measured[*next++], count * sizeof(float));
  };
  for (const Probe &probe : program.probes) {
    Measurement &measurement = found.all.emplace_back();
    take(&measurement.first, 1);
    take(&measurement.second, 1);
    measurement.sample.resize(probe.sampleSize);
    if (probe.sampleSize > 0)
      take(measurement.sample.data(), measurement.sample.size());
  }
  return found;
}

Readings Trainer::replay(const Rerun &rerun, const Variant &probing,
                         float scale) {
  Measurements found = runProbes(rerun, probing, scale);
  Readings readings{found.program, {}};
  for (auto &[least, greatest, sample] : found.all)
    readings.all.push_back({&found.program->probes[readings.all.size()], least,
                            greatest, std::move(sample)});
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
  for (Finding &finding : findings) {
    // A finding has no room for an exponent, and widening mends it as well.
    if (finding.repair == Repair::Scale)
      finding.repair = Repair::Widen;
    findingViews.push_back(finding.view());
  }
  return findingViews;
}

Readings Trainer::measure(const Program &program, const ampc_batch *batch,
                          bool everyOp) {
  Rerun rerun = prepareRerun(program, batch);
  Readings readings = replay(
      rerun,
      {.probes = everyOp ? Probes::Every : Probes::Samples, .probeInF32 = true},
      1);
  RunProbes run = [&](const Variant &probing, auto idle) {
    return runProbes(rerun, probing, 1, idle);
  };
  if (!everyOp && !rerun.loaded.program->narrowOps.empty())
    readings.errors = measureOwnErrors(run);
  if (!everyOp && !rerun.loaded.program->fp8Ops.empty())
    readings.fp8Errors = measureFp8Errors(run);
  restoreArena();
  return readings;
}

std::vector<Finding>
Trainer::findQuietErrors(const Rerun &rerun,
                         const ampc_overflow_context &context) {
  const Program &program = *rerun.loaded.program;
  if (program.narrowOps.empty())
    return {};
  float scale = 1;
  if (program.minScale)
    read(control::kScale, &scale, sizeof(scale));
  RunProbes run = [&](const Variant &probing, std::span<const uint32_t> idle) {
    return runProbes(rerun, probing, scale, idle);
  };
  bool isBackward = program.region && context.batch->output_count > 0;
  bool measuresGradients =
      program.precision.dtype == "f16" && (!program.region || isBackward);
  // Much of a compilation takes one core, so the second program is compiled
  // beside the first. A failure recurs when that program is asked for.
  std::future<void> compiled;
  if (measuresGradients && !isBackward) {
    Variant second = rerun.variant;
    second.probes = Probes::Gradients;
    compiled = std::async([&rerun, second] { rerun.loaded.recompile(second); });
  }
  std::vector<Finding> found =
      isBackward ? std::vector<Finding>() : findForwardErrors(run);
  Repairs widened;
  for (const Finding &finding : found)
    widened.widen(finding.name, finding.repair);
  if (!findFp8Ops(program).empty())
    std::ranges::move(findFp8Errors(program, run, widened, !isBackward),
                      std::back_inserter(found));
  if (!measuresGradients)
    return found;

  double mostBackoff = program.minScale ? scale / *program.minScale : 1;
  if (program.region && context.scale_level != AMPC_SCALE_AT_FLOOR)
    mostBackoff = INFINITY;
  std::ranges::move(measureGradients(run, widened, mostBackoff),
                    std::back_inserter(found));
  return found;
}

} // namespace ampc::runtime
