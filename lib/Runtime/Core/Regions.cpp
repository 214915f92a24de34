// The trainer's part in programs that are a forward and a backward pass.

#include "Tensors.h"
#include "ampc/Runtime/Trainer.h"

#include <algorithm>

namespace ampc::runtime {

Trainer::LoadedProgram &Trainer::findRegion(const Program &program) {
  if (!program.region)
    throw Error("the program has no @forward; run it with ampc_trainer_step");
  return findLoaded(program);
}

/// Each set of unused outputs has a backward pass of its own. Zeros in place of
/// their gradients would waste work, and would turn an infinity in an unused
/// branch into NaN everywhere.
Trainer::LoadedProgram &
Trainer::findBackward(const Program &program,
                      std::span<const int32_t> outputIsUsed) {
  LoadedProgram &whole = findRegion(program);
  if (!outputIsUsed.empty())
    checkCount(whole.outputCount, outputIsUsed.size(), "output(s)");
  Variant variant = whole.variant;
  for (size_t i = 0; i < outputIsUsed.size(); ++i)
    if (!outputIsUsed[i] && whole.program->region->outputHasGradient[i])
      variant.unusedOutputs.push_back(int64_t(i));
  if (variant.unusedOutputs.empty())
    return whole;

  std::unique_ptr<LoadedProgram> &partial = whole.partialVariants[variant];
  if (!partial) {
    LoadedProgram prepared =
        prepare({whole.program, &whole.recompile(variant)});
    prepared.forward.reset();
    prepared.states = whole.states;
    makeRoomFor(prepared);
    partial = std::make_unique<LoadedProgram>(std::move(prepared));
  }
  return *partial;
}

ampc_backward_plan
Trainer::planBackward(const Program &program,
                      std::span<const int32_t> outputIsUsed) {
  const CompiledRegion &region =
      *findBackward(program, outputIsUsed).program->region;
  return {.saved_bytes = region.savedBytes(),
          .input_is_read = region.inputIsRead.data(),
          .input_has_gradient = region.inputHasGradient.data(),
          .output_has_gradient = region.outputHasGradient.data()};
}

ampc_backward_stages
Trainer::planStages(const Program &program,
                    std::span<const int32_t> outputIsUsed) {
  const CompiledRegion &region =
      *findBackward(program, outputIsUsed).program->region;
  return {.count = region.partBytes.size(),
          .part_bytes = region.partBytes.data(),
          .stage_of_gradient = region.stageOfGradient.data()};
}

std::vector<void *> Trainer::partsOf(const Program &program,
                                     std::span<const std::byte> saved) {
  const CompiledRegion &region = *findRegion(program).program->region;
  size_t offset = region.savedBytes();
  if (saved.size() < offset)
    throw Error("the program saves " + std::to_string(offset) +
                " bytes, but was given " + std::to_string(saved.size()));
  std::vector<void *> parts;
  parts.reserve(region.partBytes.size());
  for (size_t bytes : region.partBytes)
    parts.push_back(const_cast<std::byte *>(saved.data()) + (offset -= bytes));
  return parts;
}

/// Sets those from `first` on.
void Trainer::setPartBases(LoadedProgram &loaded, std::span<void *const> parts,
                           size_t first) {
  const std::vector<size_t> &sizes = loaded.program->region->partBytes;
  checkCount(sizes.size(), parts.size(), "part(s) of saved memory");
  std::span bases =
      std::span(loaded.bases).last(sizes.size() + loaded.inputCount);
  for (size_t i = first; i < sizes.size(); ++i) {
    if (sizes[i] > 0)
      device.checkOperand(parts[i], sizeof(int64_t),
                          [] { return std::string("the saved memory"); });
    bases[i] = static_cast<std::byte *>(parts[i]);
  }
}

void Trainer::forward(const Program &program,
                      std::span<const ampc_tensor> inputs,
                      std::span<const ampc_tensor> outputs,
                      std::span<void *const> parts) {
  LoadedProgram &loaded = findRegion(program);
  checkBoundNames(loaded);
  checkCount(loaded.inputCount, inputs.size(), "input(s)");
  checkCount(loaded.outputCount, outputs.size(), "output(s)");
  size_t slot = 0;
  for (std::span<const ampc_tensor> tensors : {inputs, outputs}) {
    for (const ampc_tensor &tensor : tensors) {
      loaded.bases[slot + 1] =
          checkedOperand(device, program.slots[slot], tensor);
      ++slot;
    }
  }
  setOwnBases(loaded);
  setPartBases(loaded, parts, 0);

  settleSchedules();
  const std::vector<std::string> &faults = loaded.program->faults;
  latestInputs.clear();
  latestRegionPublished = std::ranges::any_of(
      loaded.program->region->forward.commands, [](const Command &command) {
        return std::holds_alternative<Publish>(command);
      });
  // The device holds one status, so this pass overwrites the latest step's.
  if (*latestRegionPublished)
    latest.reset();
  loaded.forward->run(loaded.bases, workspace.get());
  if (faults.empty())
    return;
  StepStatus status = device.backend().awaitStatus();
  if (float fault = status[size_t(StatusField::Fault)]; fault >= 1)
    throw Error(faults.at(size_t(fault) - 1));
}

void Trainer::backward(const Program &program,
                       std::span<const ampc_tensor> inputs,
                       std::span<const ampc_tensor> inputGradients,
                       std::span<const ampc_tensor> outputGradients,
                       std::span<void *const> parts,
                       std::optional<size_t> stage) {
  const LoadedProgram &whole = findRegion(program);
  checkCount(whole.inputCount, inputs.size(), "input(s)");
  checkCount(whole.outputCount, outputGradients.size(), "output(s)");
  std::vector<int32_t> isUsed(outputGradients.size());
  std::ranges::transform(
      outputGradients, isUsed.begin(),
      [](const ampc_tensor &gradient) { return gradient.data != nullptr; });
  LoadedProgram &loaded = findBackward(program, isUsed);
  const CompiledRegion &region = *loaded.program->region;
  size_t first = stage.value_or(0),
         last = stage.value_or(region.backward.size() - 1);
  if (first > 0 &&
      nextStage != std::pair<const LoadedProgram *, size_t>(&loaded, first))
    throw Error("stage " + std::to_string(first) +
                " of a backward pass must directly follow the stage before it");

  std::span gradientBases = std::span(loaded.bases).last(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Slot &slot = program.slots[i];
    if (region.inputIsRead[i])
      loaded.bases[1 + i] = checkedOperand(device, slot, inputs[i]);
    if (region.inputHasGradient[i] && region.stageOfGradient[i] <= last)
      gradientBases[i] = checkedGradient(device, slot, inputGradients[i]);
  }
  for (size_t i = 0; i < outputGradients.size(); ++i)
    if (size_t slot = inputs.size() + i; region.outputHasGradient[i])
      loaded.bases[1 + slot] =
          checkedGradient(device, program.slots[slot], outputGradients[i]);
  setPartBases(loaded, parts, first);
  setOwnBases(loaded);
  latestInputs.clear();
  for (size_t next = first; next <= last; ++next)
    loaded.backward[next]->run(loaded.bases, workspace.get());
  if (last + 1 < region.backward.size())
    nextStage = {&loaded, last + 1};
}

} // namespace ampc::runtime
