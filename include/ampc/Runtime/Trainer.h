// Runs programs over named state and one arena, on one device.

#ifndef AMPC_RUNTIME_TRAINER_H
#define AMPC_RUNTIME_TRAINER_H

#include "ampc/Runtime/Device.h"
#include "ampc/Runtime/OverflowPolicy.h"
#include "ampc/Runtime/QuietErrors.h"

#include <deque>
#include <functional>
#include <map>
#include <string_view>

namespace ampc::runtime {

/// A hyperparameter's value for each coming update, the next one first.
using Schedule = std::deque<float>;

/// An input's value from a state file. `tensor` points into the other members.
struct StoredInput {
  std::vector<int64_t> shape;
  std::vector<std::byte> bytes;
  ampc_tensor tensor{};
};

/// The object behind `ampc_trainer`; ampc.h says what each method does. A
/// method that refuses its arguments throws `Error` and changes nothing.
class Trainer {
public:
  /// Gives a variant of a program, which lives as long as that program. The
  /// default variant is the program itself.
  using Recompile = std::function<const Program &(const Variant &)>;

  explicit Trainer(std::string_view device) : device(device) {}

  void setStream(void *stream) { device.backend().setStream(stream); }
  void setAllocator(const ampc_allocator &given) { device.setAllocator(given); }
  const Fallbacks &fallbacks() { return device.backend().fallbacks; }
  const std::string &getTargetName() const { return device.getTargetName(); }
  void setRanks(const ampc_ranks &given) {
    device.backend().ranks.sums = given;
  }
  void setExchanges(const ampc_exchanges &given) {
    device.backend().ranks.exchanges = given;
  }
  void bind(std::string_view name, const ampc_tensor &tensor);
  void load(const std::shared_ptr<const Program> &program,
            const Recompile &recompile);
  void unload(const Program &program) noexcept;
  void requireLoaded(const Program &program) { findLoaded(program); }
  /// The variant that runs in place of the host's program.
  const Program &loadedVariant(const Program &program) {
    return *findLoaded(program).program;
  }
  size_t memoryBudgetOf(const Program &program) const noexcept {
    auto found = programs.find(&program);
    return found == programs.end() ? 0 : found->second.program->memoryBudget;
  }
  void stage(std::span<const ampc_tensor> tensors,
             std::span<ampc_tensor> staged);
  void write(std::string_view name, const void *data, size_t bytes);
  void read(std::string_view name, void *data, size_t bytes);
  void refresh() noexcept { ++parameterVersion; }
  void step(const Program &program, std::span<const ampc_tensor> inputs,
            std::span<const ampc_tensor> outputs);
  std::span<const ampc_timing> profile(const Program &program,
                                       std::span<const ampc_tensor> inputs,
                                       std::span<const ampc_tensor> outputs);
  /// Fills in `status`, and then throws if the step broke an assertion.
  void awaitStatus(ampc_verdict &status);

  void setSchedule(std::string_view hyperparameter, Schedule schedule);
  /// Null if the hyperparameter follows none.
  const Schedule *findSchedule(std::string_view hyperparameter);
  std::optional<int64_t> scheduledUpdates(const Program &program);

  /// Checkpoints carry these along. Steps take only what the host passes.
  std::map<std::string, std::unique_ptr<StoredInput>> storedInputs;

  /// `outputIsUsed` is empty if all are.
  ampc_backward_plan planBackward(const Program &program,
                                  std::span<const int32_t> outputIsUsed);
  ampc_backward_stages planStages(const Program &program,
                                  std::span<const int32_t> outputIsUsed);
  /// The parts of one block of saved memory.
  std::vector<void *> partsOf(const Program &program,
                              std::span<const std::byte> saved);
  void forward(const Program &program, std::span<const ampc_tensor> inputs,
               std::span<const ampc_tensor> outputs,
               std::span<void *const> parts);
  /// Runs one stage, or else all.
  void backward(const Program &program, std::span<const ampc_tensor> inputs,
                std::span<const ampc_tensor> inputGradients,
                std::span<const ampc_tensor> outputGradients,
                std::span<void *const> parts, std::optional<size_t> stage);

  ampc_symptom awaitSymptom();
  void undoBackoff();
  void handleOverflow(const Program &program, OverflowPolicy &policy,
                      const ampc_overflow_context &context);
  void probe(const Program &program, OverflowPolicy &policy,
             const ampc_overflow_context &context);
  std::span<const ampc_finding> diagnose(const Program &program,
                                         const ampc_batch *batch);
  Readings measure(const Program &program, const ampc_batch *batch,
                   bool everyOp);

private:
  struct State {
    ampc_type type = AMPC_F32;
    std::vector<int64_t> shape;
    std::byte *data = nullptr;
    /// Empty if `data` is the host's.
    Memory owned;
    /// Whether a program has fixed the type and shape.
    bool declared = false;
    bool isParameter = false, isCache = false;
    /// For a cache, the `parameterVersion` that it was derived from.
    uint64_t version = 0;
    std::optional<Schedule> schedule;
  };
  using States = std::map<std::string, State, std::less<>>;

  struct LoadedProgram {
    /// The host's program, as repaired and as the libraries accept it.
    std::shared_ptr<const Program> program;
    Variant variant;
    std::unique_ptr<Executable> train, accumulate, refresh, forward;
    std::vector<std::unique_ptr<Executable>> backward;
    std::vector<Memory> constants;
    /// The state of each slot that follows the inputs and outputs.
    std::vector<State *> states;
    size_t inputCount = 0, outputCount = 0;
    /// Indexed by `Address::base`.
    std::vector<std::byte *> bases;
    Recompile recompile;
    /// The variants whose backward pass leaves out outputs.
    std::map<Variant, std::unique_ptr<LoadedProgram>> partialVariants;
  };

  /// A batch that can be replayed. The inputs of a region's backward pass end
  /// in the outputs' gradients, and `variant` names the outputs that have none.
  struct Rerun {
    const LoadedProgram &loaded;
    std::vector<std::byte *> inputs;
    Variant variant;
  };

  Rerun prepareRerun(const Program &program, const ampc_batch *batch);
  Measurements runProbes(const Rerun &rerun, const Variant &probing,
                         float scale, std::span<const uint32_t> idle = {});
  std::vector<Finding> findQuietErrors(const Rerun &rerun,
                                       const ampc_overflow_context &context);
  Readings replay(const Rerun &rerun, const Variant &probing, float scale);
  std::vector<Finding> findCauses(const Program &program,
                                  const ampc_batch *batch);
  FailedCall describeFailure(const Program &program,
                             const ampc_overflow_context &context,
                             std::span<std::byte *const> inputs);
  void handleFailedPass(const Program &program, OverflowPolicy &policy,
                        const ampc_overflow_context &context);
  void reloadWith(const Repairs &added);
  void install(const Program &key, LoadedProgram prepared);
  void dropUnusedCaches() noexcept;
  static ampc_verdict statusOf(const StepStatus &published);
  States createMissingStates(const Program &program);
  LoadedProgram prepare(std::shared_ptr<const Program> program);
  LoadedProgram prepareAccepted(const std::shared_ptr<const Program> &program,
                                const Recompile &recompile, Variant variant);
  void fitFreeMemory(const Recompile &recompile, Variant &variant);
  void grow(Memory &memory, size_t bytes);
  /// Allocates the arena again, if a probe has had to take its place, or it has
  /// under `bytes`. Steps call this too, in case that probe ended in an error.
  void restoreArena(size_t bytes = 0);
  void makeRoomFor(const LoadedProgram &loaded);
  LoadedProgram &findLoaded(const Program &program);
  LoadedProgram &findRegion(const Program &program);
  LoadedProgram &findBackward(const Program &program,
                              std::span<const int32_t> outputIsUsed);
  void checkBoundNames(const LoadedProgram &loaded) const;
  void setOwnBases(LoadedProgram &loaded);
  void setPartBases(LoadedProgram &loaded, std::span<void *const> parts,
                    size_t first);
  State &findState(std::string_view name, size_t bytes);
  void noteHostChange(std::string_view name, const State &state);
  void setBases(LoadedProgram &loaded, std::span<const ampc_tensor> inputs,
                std::span<const ampc_tensor> outputs);
  void refreshStaleCaches(LoadedProgram &loaded);
  void noteUpdate(const LoadedProgram &loaded);
  int64_t getWindowPosition();
  void writeScheduledValue(const State &state);
  void requireScheduledValues(const LoadedProgram &loaded) const;
  void dropSchedule(State &state) noexcept;
  /// Must come before anything that publishes a status.
  void settleSchedules();
  /// Takes a step, calling `run` on the entry that is due.
  template <typename Run>
  void advance(const Program &program, std::span<const ampc_tensor> inputs,
               std::span<const ampc_tensor> outputs, Run run);

  Device device;
  Memory arena, workspace;
  std::vector<Memory> staging;
  States states;
  std::map<const Program *, LoadedProgram> programs;
  /// Every step that is loaded, now or later, gets these.
  Repairs repairs;
  /// The program whose status is the latest.
  std::shared_ptr<const Program> latest;
  /// Where that step's inputs are, or empty if they have been overwritten.
  std::vector<std::byte *> latestInputs;
  /// The backward pass that the arena holds, and its next stage.
  std::pair<const LoadedProgram *, size_t> nextStage{};
  /// Whether the latest forward pass of a region published a status.
  std::optional<bool> latestRegionPublished;
  /// Rises whenever a parameter may have changed.
  uint64_t parameterVersion = 1;
  /// Mirrors `control::kWindow`, so that choosing an entry waits for no device.
  std::optional<int64_t> windowPosition;
  /// The states whose schedules advance if the latest update was applied.
  std::vector<State *> unsettled;
  std::vector<ampc_timing> timings;
  std::vector<Finding> findings;
  std::vector<ampc_finding> findingViews;
};

} // namespace ampc::runtime

#endif // AMPC_RUNTIME_TRAINER_H
