// Hyperparameters that follow a schedule.
//
// Only an applied update advances a schedule, and only the device knows whether
// one was. So an update leaves its schedules unsettled, and whoever next needs
// them waits for its status. With no schedule, nothing waits.

#include "ampc/Runtime/Trainer.h"

namespace ampc::runtime {

void Trainer::setSchedule(std::string_view hyperparameter, Schedule schedule) {
  State &state = findState(hyperparameter, sizeof(float));
  dropSchedule(state);
  state.schedule = std::move(schedule);
  writeScheduledValue(state);
}

const Schedule *Trainer::findSchedule(std::string_view hyperparameter) {
  auto found = states.find(hyperparameter);
  if (found == states.end() || !found->second.schedule)
    return nullptr;
  settleSchedules();
  return &*found->second.schedule;
}

std::optional<int64_t> Trainer::scheduledUpdates(const Program &program) {
  const LoadedProgram &loaded = findLoaded(program);
  settleSchedules();
  std::optional<int64_t> least;
  for (const State *state : loaded.states)
    if (state->schedule)
      least =
          std::min<int64_t>(least.value_or(INT64_MAX), state->schedule->size());
  return least;
}

void Trainer::writeScheduledValue(const State &state) {
  if (!state.schedule->empty())
    device.backend().upload(state.data, &state.schedule->front(),
                            sizeof(float));
}

void Trainer::requireScheduledValues(const LoadedProgram &loaded) const {
  auto slots = std::span(loaded.program->slots).last(loaded.states.size());
  for (size_t i = 0; i < slots.size(); ++i)
    if (const auto &left = loaded.states[i]->schedule; left && left->empty())
      throw Error("the schedule of \"" + slots[i].name +
                  "\" has no value left for this update. Export a longer one "
                  "with step.export(..., updates=N), or set a value with "
                  "ampc_trainer_write");
}

void Trainer::dropSchedule(State &state) noexcept {
  state.schedule.reset();
  std::erase(unsettled, &state);
}

void Trainer::settleSchedules() {
  if (unsettled.empty())
    return;
  if (statusOf(device.backend().awaitStatus()).applied) {
    for (State *state : unsettled) {
      state->schedule->pop_front();
      writeScheduledValue(*state);
    }
  }
  unsettled.clear();
}

} // namespace ampc::runtime
