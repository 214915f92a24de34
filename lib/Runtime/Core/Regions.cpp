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
  return {.saved_bytes = region.savedBytes,
          .input_is_read = region.inputIsRead.data(),
          .input_has_gradient = region.inputHasGradient.data(),
          .output_has_gradient = region.outputHasGradient.data()};
}

void Trainer::setSavedBase(LoadedProgram &loaded,
                           std::span<const std::byte> saved) {
  size_t needed = loaded.program->region->savedBytes;
  if (saved.size() < needed)
    throw Error("the program saves " + std::to_string(needed) +
                " bytes, but was given " + std::to_string(saved.size()));
  if (needed > 0)
    device.checkOperand(saved.data(), sizeof(int64_t),
                        [] { return std::string("the saved memory"); });
  loaded.bases[loaded.bases.size() - 1 - loaded.inputCount] =
      const_cast<std::byte *>(saved.data());
}

void Trainer::forward(const Program &program,
                      std::span<const ampc_tensor> inputs,
                      std::span<const ampc_tensor> outputs,
                      std::span<const std::byte> saved) {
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
  setSavedBase(loaded, saved);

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
                       std::span<const std::byte> saved) {
  const LoadedProgram &whole = findRegion(program);
  checkCount(whole.inputCount, inputs.size(), "input(s)");
  checkCount(whole.outputCount, outputGradients.size(), "output(s)");
  std::vector<int32_t> isUsed(outputGradients.size());
  std::ranges::transform(
      outputGradients, isUsed.begin(),
      [](const ampc_tensor &gradient) { return gradient.data != nullptr; });
  LoadedProgram &loaded = findBackward(program, isUsed);
  const CompiledRegion &region = *loaded.program->region;

  std::span gradientBases = std::span(loaded.bases).last(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Slot &slot = program.slots[i];
    if (region.inputIsRead[i])
      loaded.bases[1 + i] = checkedOperand(device, slot, inputs[i]);
    if (region.inputHasGradient[i])
      gradientBases[i] = checkedGradient(device, slot, inputGradients[i]);
  }
  for (size_t i = 0; i < outputGradients.size(); ++i)
    if (size_t slot = inputs.size() + i; region.outputHasGradient[i])
      loaded.bases[1 + slot] =
          checkedGradient(device, program.slots[slot], outputGradients[i]);
  setOwnBases(loaded);
  setSavedBase(loaded, saved);
  latestInputs.clear();
  loaded.backward->run(loaded.bases, workspace.get());
}

} // namespace ampc::runtime
