#include "ampc/Runtime/Trainer.h"
#include "Tensors.h"
#include "ampc/ABI/StateNames.h"

#include <algorithm>

namespace ampc::runtime {

static bool isState(const Slot &slot) {
  return slot.role != AMPC_ROLE_INPUT && slot.role != AMPC_ROLE_OUTPUT;
}

static TensorType typeOf(const Slot &slot) { return {slot.type, slot.shape}; }

//===----------------------------------------------------------------------===//
// State
//===----------------------------------------------------------------------===//

void Trainer::bind(std::string_view name, const ampc_tensor &tensor) {
  TensorType type = checkedTypeOf(tensor, AMPC_ROLE_BUFFER, name);
  device.checkAddress(tensor, AMPC_ROLE_BUFFER, name);
  State &state = states[std::string(name)];
  if (state.declared)
    checkType({state.type, state.shape}, type, AMPC_ROLE_BUFFER, name);
  state.shape.assign(type.shape.begin(), type.shape.end());
  state.type = type.element;
  state.data = static_cast<std::byte *>(tensor.data);
  // Memory that only moves keeps its schedule.
  if (state.owned)
    dropSchedule(state);
  state.owned.reset();
  noteHostChange(name, state);
}

Trainer::State &Trainer::findState(std::string_view name, size_t bytes) {
  auto found = states.find(name);
  if (found == states.end())
    throw Error(describe(AMPC_ROLE_BUFFER, name) +
                " is neither bound nor part of a loaded program");
  TensorType type{found->second.type, found->second.shape};
  if (type.bytes() != bytes)
    throw Error(describe(AMPC_ROLE_BUFFER, name) + " is " + type.str() +
                ", which takes " + std::to_string(type.bytes()) +
                " bytes, not " + std::to_string(bytes));
  return found->second;
}

void Trainer::write(std::string_view name, const void *data, size_t bytes) {
  State &state = findState(name, bytes);
  dropSchedule(state);
  noteHostChange(name, state);
  device.backend().upload(state.data, data, bytes);
}

void Trainer::read(std::string_view name, void *data, size_t bytes) {
  const State &state = findState(name, bytes);
  if (state.schedule)
    settleSchedules();
  device.backend().download(data, state.data, bytes);
}

void Trainer::noteHostChange(std::string_view name, const State &state) {
  if (state.isParameter || state.isCache)
    ++parameterVersion;
  if (name == control::kWindow)
    windowPosition.reset();
}

//===----------------------------------------------------------------------===//
// Loading
//===----------------------------------------------------------------------===//

Trainer::States Trainer::createMissingStates(const Program &program) {
  States created;
  for (const Slot &slot : program.slots) {
    if (!isState(slot))
      continue;
    if (auto known = states.find(slot.name); known != states.end()) {
      checkType(typeOf(slot), {known->second.type, known->second.shape},
                slot.role, slot.name);
      continue;
    }
    State &state = created[slot.name];
    state.type = slot.type;
    state.shape = slot.shape;
    state.owned = device.allocateFilled(typeOf(slot).bytes(), slot.initial);
    state.data = state.owned.get();
  }
  return created;
}

Trainer::LoadedProgram
Trainer::prepare(std::shared_ptr<const Program> program) {
  LoadedProgram loaded;
  Backend &backend = device.backend();
  // Preparing calls of such a size would take minutes.
  if (size_t(program->arenaBytes) > backend.totalMemory())
    throw Error("out of memory: the program needs " +
                std::to_string(program->arenaBytes) +
                " bytes, and the device has " +
                std::to_string(backend.totalMemory()));
  if (program->region) {
    loaded.forward = backend.prepare(*program, program->region->forward);
    for (const Entry &stage : program->region->backward)
      loaded.backward.push_back(backend.prepare(*program, stage));
  } else {
    loaded.train = backend.prepare(*program, program->train);
    loaded.accumulate = backend.prepare(*program, program->accumulate);
    loaded.refresh = backend.prepare(*program, program->refresh);
  }

  for (const Slot &slot : program->slots) {
    loaded.inputCount += slot.role == AMPC_ROLE_INPUT;
    loaded.outputCount += slot.role == AMPC_ROLE_OUTPUT;
  }
  loaded.states.reserve(program->slots.size());
  loaded.bases.resize(1 + program->slots.size());
  for (const std::vector<std::byte> &constant : program->constants) {
    loaded.constants.push_back(
        device.allocateFilled(constant.size(), constant));
    loaded.bases.push_back(loaded.constants.back().get());
  }
  if (program->region)
    loaded.bases.resize(loaded.bases.size() +
                        program->region->partBytes.size() + loaded.inputCount);
  loaded.program = std::move(program);
  return loaded;
}

/// Gives the variant a budget, if it would not fit without one.
void Trainer::fitFreeMemory(const Recompile &recompile, Variant &variant) {
  const Program &program = recompile(variant);
  size_t needed =
      program.arenaBytes + (program.region ? program.region->savedBytes() : 0);
  size_t held = capacityOf(arena), newStates = 0;
  for (const Slot &slot : program.slots)
    if (isState(slot) && !states.contains(slot.name))
      newStates += typeOf(slot).bytes();
  if (needed <= held || device.hasRoomFor(needed - held + newStates))
    return;

  size_t room = device.backend().freeMemory() + held;
  room -= std::min(room, newStates);
  std::string lack =
      "the program needs " + std::to_string(needed) +
      " bytes for activations and gradients, and the device has " +
      std::to_string(room) + " free";
  // The rest is for the libraries' workspace, and for the host's own tensors.
  variant.memoryBudget = std::max<int64_t>(int64_t(room - room / 10), 1);
  try {
    recompile(variant);
  } catch (const Error &error) {
    throw Error("out of memory: " + lack + ". Recomputing does not do:\n" +
                error.what());
  }
  if (variant.probes == Probes::None)
    device.backend().fallbacks.add(lack + ". So it takes a memory budget of " +
                                   std::to_string(variant.memoryBudget) +
                                   " bytes, and recomputes");
}

Trainer::LoadedProgram
Trainer::prepareAccepted(const std::shared_ptr<const Program> &program,
                         const Recompile &recompile, Variant variant) {
  fitFreeMemory(recompile, variant);
  while (true) {
    try {
      LoadedProgram loaded = prepare({program, &recompile(variant)});
      loaded.recompile = recompile;
      loaded.variant = variant;
      for (const std::string &reason : loaded.program->fallbacks)
        device.backend().fallbacks.add(reason);
      return loaded;
    } catch (const Refusal &refusal) {
      if (!variant.avoidedCalls.insert(refusal.call).second)
        throw;
      device.backend().fallbacks.add(
          std::string(refusal.what()) + ". So the program is compiled with " +
          optionAvoiding(refusal.call) + ", which is slower");
    }
  }
}

void Trainer::grow(Memory &memory, size_t bytes) {
  if (bytes > capacityOf(memory))
    memory = device.allocate(bytes);
}

void Trainer::restoreArena(size_t bytes) {
  if (arena && bytes <= capacityOf(arena))
    return;
  // There may be no room for two.
  arena.reset();
  for (const auto &[given, loaded] : programs) {
    bytes = std::max<size_t>(bytes, loaded.program->arenaBytes);
    for (const auto &[variant, partial] : loaded.partialVariants)
      bytes =
          std::max<size_t>(bytes, partial ? partial->program->arenaBytes : 0);
  }
  grow(arena, bytes);
}

void Trainer::makeRoomFor(const LoadedProgram &loaded) {
  size_t workspaceBytes = 0;
  for (const auto *entry :
       {&loaded.train, &loaded.accumulate, &loaded.refresh, &loaded.forward})
    if (*entry)
      workspaceBytes = std::max(workspaceBytes, (*entry)->workspaceBytes());
  for (const std::unique_ptr<Executable> &stage : loaded.backward)
    workspaceBytes = std::max(workspaceBytes, stage->workspaceBytes());
  if (workspaceBytes > capacityOf(workspace))
    latestInputs.clear();
  nextStage = {};
  restoreArena(loaded.program->arenaBytes);
  latestInputs.reserve(loaded.inputCount);
  grow(workspace, workspaceBytes);
}

/// Programs that accumulate add to the same gradients, and divide by one count.
static void checkWindowsAgree(const Program &loaded, const Program &added) {
  if (loaded.window > 1 && added.window > 1 && loaded.window != added.window)
    throw Error("the program has accumulate = " + std::to_string(added.window) +
                ", but a loaded one has " + std::to_string(loaded.window));
}

void Trainer::load(const std::shared_ptr<const Program> &given,
                   const Recompile &recompile) {
  if (programs.contains(given.get()))
    return;
  device.checkTarget(*given);
  for (const auto &[other, unused] : programs)
    checkWindowsAgree(*other, *given);
  install(*given,
          prepareAccepted(given, recompile,
                          {.repairs = given->region ? Repairs() : repairs}));
}

/// A region keeps its types, since backward passes may still be waiting for
/// what its forward passes saved.
void Trainer::reloadWith(const Repairs &added) {
  repairs.add(added);
  for (auto &[given, loaded] : programs) {
    if (given->region || loaded.variant.repairs == repairs)
      continue;
    Variant variant = loaded.variant;
    variant.repairs = repairs;
    latestInputs.clear();
    install(*given, prepareAccepted(loaded.program, loaded.recompile, variant));
    dropUnusedCaches();
  }
}

void Trainer::install(const Program &key, LoadedProgram prepared) {
  // All that can fail comes first, so that a failure leaves no trace.
  const Program &program = *prepared.program;
  States created = createMissingStates(program);
  makeRoomFor(prepared);
  LoadedProgram &loaded =
      programs.insert_or_assign(&key, std::move(prepared)).first->second;

  states.merge(created);
  for (const Slot &slot : program.slots) {
    if (!isState(slot))
      continue;
    State &state = states.at(slot.name);
    state.declared = true;
    state.isParameter |= slot.role == AMPC_ROLE_PARAMETER;
    state.isCache |= slot.role == AMPC_ROLE_CACHE;
    loaded.states.push_back(&state);
  }
}

void Trainer::unload(const Program &program) noexcept {
  programs.erase(&program);
  dropUnusedCaches();
}

/// A cache can always be made again. All other state is progress, and stays.
void Trainer::dropUnusedCaches() noexcept {
  std::erase_if(states, [&](const auto &named) {
    const State &state = named.second;
    auto usesState = [&](const auto &loaded) {
      return std::ranges::count(loaded.second.states, &state) > 0;
    };
    return state.isCache && state.owned &&
           std::ranges::none_of(programs, usesState);
  });
}

//===----------------------------------------------------------------------===//
// Stepping
//===----------------------------------------------------------------------===//

Trainer::LoadedProgram &Trainer::findLoaded(const Program &program) {
  auto found = programs.find(&program);
  if (found == programs.end())
    throw Error("the program is not loaded; call ampc_trainer_load first");
  return found->second;
}

void Trainer::stage(std::span<const ampc_tensor> tensors,
                    std::span<ampc_tensor> staged) {
  latestInputs.clear();
  staging.resize(std::max(staging.size(), tensors.size()));
  for (size_t i = 0; i < tensors.size(); ++i) {
    std::string name = std::to_string(i);
    size_t bytes = checkedTypeOf(tensors[i], AMPC_ROLE_INPUT, name).bytes();
    if (!tensors[i].data)
      throw Error(describe(AMPC_ROLE_INPUT, name) + " has no data");
    grow(staging[i], bytes);
    device.backend().upload(staging[i].get(), tensors[i].data, bytes);
    staged[i] = tensors[i];
    staged[i].data = staging[i].get();
  }
}

void Trainer::setOwnBases(LoadedProgram &loaded) {
  nextStage = {};
  restoreArena();
  loaded.bases.front() = arena.get();
  size_t next = loaded.inputCount + loaded.outputCount;
  for (const State *state : loaded.states)
    loaded.bases[++next] = state->data;
}

void Trainer::setBases(LoadedProgram &loaded,
                       std::span<const ampc_tensor> inputs,
                       std::span<const ampc_tensor> outputs) {
  checkCount(loaded.inputCount, inputs.size(), "input(s)");
  if (!outputs.empty())
    checkCount(loaded.outputCount, outputs.size(), "output(s)");

  size_t next = 0;
  auto checked = [&](const ampc_tensor &tensor) {
    const Slot &slot = loaded.program->slots[next];
    checkType(typeOf(slot), checkedTypeOf(tensor, slot.role, slot.name),
              slot.role, slot.name);
    device.checkAddress(tensor, slot.role, slot.name);
    return static_cast<std::byte *>(tensor.data);
  };
  auto append = [&](std::byte *base) { loaded.bases[++next] = base; };

  for (const ampc_tensor &input : inputs)
    append(checked(input));
  for (size_t i = 0; i < loaded.outputCount; ++i)
    append(outputs.empty() || !outputs[i].data ? nullptr : checked(outputs[i]));
  setOwnBases(loaded);
}

/// A misspelt name would leave the intended state at its initial value.
void Trainer::checkBoundNames(const LoadedProgram &loaded) const {
  auto slots = std::span(loaded.program->slots).last(loaded.states.size());
  bool hostBoundAll = true;
  for (size_t i = 0; i < slots.size(); ++i)
    if (slots[i].role == AMPC_ROLE_PARAMETER ||
        slots[i].role == AMPC_ROLE_BUFFER || slots[i].role == AMPC_ROLE_MOMENT)
      hostBoundAll &= !loaded.states[i]->owned;
  if (hostBoundAll)
    return;
  for (const auto &[name, state] : states)
    if (!state.declared)
      throw Error(describe(AMPC_ROLE_BUFFER, name) +
                  " is bound, but no loaded program has that name");
}

void Trainer::refreshStaleCaches(LoadedProgram &loaded) {
  auto isStale = [&](const State *state) {
    return state->isCache && state->version != parameterVersion;
  };
  if (std::ranges::none_of(loaded.states, isStale))
    return;
  loaded.refresh->run(loaded.bases, workspace.get());
  for (State *state : loaded.states)
    state->version = parameterVersion;
}

/// An update rewrites the program's own caches. Those of other programs go
/// stale.
void Trainer::noteUpdate(const LoadedProgram &loaded) {
  auto slots = std::span(loaded.program->slots).last(loaded.states.size());
  for (size_t i = 0; i < slots.size(); ++i)
    parameterVersion += slots[i].written && loaded.states[i]->isParameter;
  for (State *state : loaded.states) {
    state->version = parameterVersion;
    if (state->schedule)
      unsettled.push_back(state);
  }
}

int64_t Trainer::getWindowPosition() {
  if (!windowPosition) {
    int64_t position = 0;
    read(control::kWindow, &position, sizeof(position));
    windowPosition = position;
  }
  return *windowPosition;
}

template <typename Run>
void Trainer::advance(const Program &program,
                      std::span<const ampc_tensor> inputs,
                      std::span<const ampc_tensor> outputs, Run run) {
  LoadedProgram &loaded = findLoaded(program);
  if (program.region)
    throw Error("the program has no @train; run it with ampc_trainer_forward");
  const Ranks &ranks = device.backend().ranks;
  if (program.sumSignature && !ranks.sums.start_sum)
    throw Error("the program was compiled for several ranks; call "
                "ampc_trainer_set_ranks first");
  if (!program.shard.empty() && !ranks.exchanges.start)
    throw Error("the program was compiled with shard=true; call "
                "ampc_trainer_set_exchanges first");
  checkBoundNames(loaded);
  setBases(loaded, inputs, outputs);
  refreshStaleCaches(loaded);

  bool accumulates = program.window > 1;
  int64_t position = accumulates ? getWindowPosition() : 0;
  bool updates = position >= program.window - 1;
  settleSchedules();
  if (updates)
    requireScheduledValues(loaded);
  Executable &executable = updates ? *loaded.train : *loaded.accumulate;
  try {
    run(updates ? loaded.program->train : loaded.program->accumulate,
        executable, loaded.bases);
  } catch (...) {
    // The step may have stopped anywhere, so the host's mirrors are in doubt.
    ++parameterVersion;
    windowPosition.reset();
    latest.reset();
    throw;
  }

  if (accumulates)
    windowPosition = updates ? 0 : position + 1;
  if (updates)
    noteUpdate(loaded);
  latest = loaded.program;
  latestRegionPublished.reset();
  latestInputs.clear();
  for (size_t i = 0; i < inputs.size(); ++i) {
    std::byte *copy = executable.copyOfInput(i);
    latestInputs.push_back(copy ? copy : loaded.bases[1 + i]);
  }
}

void Trainer::step(const Program &program, std::span<const ampc_tensor> inputs,
                   std::span<const ampc_tensor> outputs) {
  advance(program, inputs, outputs,
          [&](const Entry &, Executable &executable, const auto &bases) {
            executable.run(bases, workspace.get());
          });
}

std::span<const ampc_timing>
Trainer::profile(const Program &program, std::span<const ampc_tensor> inputs,
                 std::span<const ampc_tensor> outputs) {
  advance(program, inputs, outputs,
          [&](const Entry &entry, Executable &executable, const auto &bases) {
            std::vector<double> seconds =
                executable.profile(bases, workspace.get());
            timings.clear();
            for (const Note &note : entry.notes)
              timings.push_back({note.kind.c_str(), note.name.c_str(),
                                 note.source.c_str(), note.bytes, note.flops,
                                 seconds.at(timings.size())});
          });
  return timings;
}

ampc_verdict Trainer::statusOf(const StepStatus &published) {
  auto get = [&](StatusField field) { return published[size_t(field)]; };
  return {.loss = get(StatusField::Loss),
          .scale = get(StatusField::Scale),
          .grad_norm = get(StatusField::GradNorm),
          .applied = get(StatusField::Applied) != 0,
          .skipped = get(StatusField::Skipped) != 0};
}

void Trainer::awaitStatus(ampc_verdict &status) {
  if (!latest)
    throw Error("there is no status, because no step has run");
  StepStatus published = device.backend().awaitStatus();
  status = statusOf(published);
  if (float fault = published[size_t(StatusField::Fault)]; fault >= 1)
    throw Error(latest->faults.at(size_t(fault) - 1));
}

} // namespace ampc::runtime
