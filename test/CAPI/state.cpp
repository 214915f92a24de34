// Named state: how programs share it, and when it may change.

#include "Linear.h"

#include <map>
#include <thread>

static const std::string kSgd = "amp.optimizer @opt sgd {lr = 0.25}\n";
static const std::string kAdam = "amp.optimizer @opt adamw {lr = 0.01}\n";

/// The bytes of each state, by name.
using Snapshot = std::map<std::string, std::string>;

static Snapshot save(const TrainerHandle &trainer, const ProgramHandle &program,
                     bool withCaches) {
  Snapshot snapshot;
  for (const ampc_slot &slot : slotsOf(program)) {
    if (slot.role == AMPC_ROLE_INPUT || slot.role == AMPC_ROLE_OUTPUT ||
        (slot.role == AMPC_ROLE_CACHE && !withCaches))
      continue;
    std::string &bytes = snapshot[slot.name];
    bytes.resize(bytesOf(slot));
    check(ampc_trainer_read(trainer.get(), slot.name, bytes.data(),
                            bytes.size()));
  }
  return snapshot;
}

template <typename T>
static T readScalar(const TrainerHandle &trainer, const char *name) {
  T value;
  check(ampc_trainer_read(trainer.get(), name, &value, sizeof(value)));
  return value;
}

static TrainerHandle start(const ProgramHandle &program) {
  TrainerHandle trainer = createTrainer();
  check(ampc_trainer_load(trainer.get(), program.get()));
  writeWeights(trainer, someWeights(0));
  return trainer;
}

static void skipChangesOnlyTheScalerAndCounter() {
  auto program = compile(linearStep(8, kAdam + "amp.loss_scale {init = 8.0}"),
                         "dtype=f16");
  auto trainer = start(program);
  Batch batch(8, 1);
  EXPECT(batch.step(trainer, program.get()).applied);

  auto expectUnchangedSince = [&](Snapshot before) {
    Snapshot after = save(trainer, program, true);
    for (const char *name : {"amp:scale", "amp:growth_tracker", "amp:counter"})
      EXPECT(before.erase(name) && after.erase(name));
    for (const char *name : {"w", "w:half", "w:exp_avg", "w:step", "seen"})
      EXPECT(after.contains(name));
    EXPECT(before == after);
  };

  float huge = 1 << 24;
  check(ampc_trainer_write(trainer.get(), "amp:scale", &huge, sizeof(huge)));
  Snapshot before = save(trainer, program, true);
  ampc_verdict status = batch.step(trainer, program.get());
  EXPECT(status.skipped && !status.applied && status.scale == huge);
  EXPECT(readScalar<float>(trainer, "amp:scale") == huge / 2);
  EXPECT(readScalar<int64_t>(trainer, "amp:counter") == 2);
  expectUnchangedSince(before);

  // A broken assertion is a skip too, with an error beside its status.
  float small = 8;
  check(ampc_trainer_write(trainer.get(), "amp:scale", &small, sizeof(small)));
  batch.labels[3] = kClasses;
  check(batch.queue(trainer, program.get()));
  status = {};
  std::string fault = messageOf(ampc_trainer_verdict(trainer.get(), &status));
  EXPECT(fault.find("step.mlir:9") != std::string::npos && status.skipped);
  expectUnchangedSince(before);

  batch.labels[3] = 0;
  EXPECT(batch.step(trainer, program.get()).applied);
}

static void stepsWithoutCopiesSeeEveryWrite(const std::string &options) {
  auto copying = compile(linearStep(8, kAdam), options.c_str());
  auto direct =
      compile(linearStep(8, kAdam), (options + " weight-copies=false").c_str());
  auto expected = start(copying), trainer = start(direct);
  Weights bound = someWeights(0);
  ampc_tensor tensor{bound.data(), AMPC_F32, 2, kWeightShape};
  check(ampc_trainer_bind(trainer.get(), "w", &tensor));
  Batch batch(8, 1);
  for (int i = 0; i < 8; ++i) {
    if (i == 4)
      writeWeights(expected, bound = someWeights(1));
    EXPECT(batch.step(trainer, direct.get()).loss ==
           batch.step(expected, copying.get()).loss);
    EXPECT(save(trainer, direct, true) == save(expected, copying, false));
  }
  bound = someWeights(2);
  batch.x[0] = NAN;
  EXPECT(batch.step(trainer, direct.get()).skipped && bound == someWeights(2));
}

static void programsOfTwoShapesTrainOneModel() {
  auto small = compile(linearStep(5, kSgd), "opt-level=O0");
  auto large = compile(linearStep(301, kSgd), "opt-level=O0");
  EXPECT(ampc_program_arena_bytes(small.get()) <
         ampc_program_arena_bytes(large.get()));

  auto trainer = createTrainer();
  Weights bound = someWeights(0), expected = bound;
  ampc_tensor tensor{bound.data(), AMPC_F32, 2, kWeightShape};
  check(ampc_trainer_bind(trainer.get(), "w", &tensor));
  for (int i = 0; i < 4; ++i) {
    // The second load grows the arena, and must keep the state.
    const ampc_program *program = (i % 2 ? large : small).get();
    check(ampc_trainer_load(trainer.get(), program));
    float rate = 0.01F * (i + 1);
    check(ampc_trainer_write(trainer.get(), "opt:lr", &rate, sizeof(rate)));
    Batch batch(i % 2 ? 301 : 5, i);
    EXPECT(batch.step(trainer, program).loss == batch.loss);
    batch.descend(expected, rate, expected);
    EXPECT(isClose(bound, expected, 1e-4F));
  }
  ampc_trainer_unload(trainer.get(), small.get());
  ampc_trainer_unload(trainer.get(), large.get());
  EXPECT(readScalar<int64_t>(trainer, "seen") == 2 * (5 + 301));
}

static void staleCachesAreRebuilt() {
  auto narrow = compile(linearStep(8, kSgd), "dtype=bf16");
  auto wide = compile(linearStep(8, kSgd), "opt-level=O0");
  auto trainer = start(narrow);
  Batch batch(8, 1);
  constexpr float kRounding = 0.03F;
  auto seesWeights = [&](Weights weights) {
    batch.step(trainer, narrow.get());
    return isClose(batch.logits, batch.expectedLogits(weights), kRounding);
  };

  EXPECT(seesWeights(someWeights(0)));
  EXPECT(seesWeights(readWeights(trainer)));
  writeWeights(trainer, someWeights(1));
  EXPECT(seesWeights(someWeights(1)));

  Weights bound = someWeights(2);
  ampc_tensor tensor{bound.data(), AMPC_F32, 2, kWeightShape};
  check(ampc_trainer_bind(trainer.get(), "w", &tensor));
  EXPECT(seesWeights(bound));
  bound = someWeights(3);
  ampc_trainer_refresh(trainer.get());
  EXPECT(seesWeights(bound));
  // Without being told, the trainer spends nothing on refreshing.
  bound = someWeights(4);
  EXPECT(!seesWeights(bound));

  // A program with no cache moves the weights.
  check(ampc_trainer_load(trainer.get(), wide.get()));
  std::vector<float> stale = batch.expectedLogits(bound);
  batch.step(trainer, wide.get());
  EXPECT(!isClose(stale, batch.expectedLogits(bound), 2 * kRounding));
  EXPECT(seesWeights(bound));

  // The cache goes with its last program, so its type may then change.
  ampc_trainer_unload(trainer.get(), narrow.get());
  narrow = compile(linearStep(8, kSgd), "dtype=f16");
  check(ampc_trainer_load(trainer.get(), narrow.get()));
  EXPECT(seesWeights(bound));
}

static void everyThirdCallUpdates() {
  std::string settings = kSgd + "amp.training {accumulate = 3}";
  std::array programs = {compile(linearStep(4, settings), "opt-level=O0"),
                         compile(linearStep(7, settings), "opt-level=O0")};
  auto trainer = start(programs[0]);
  check(ampc_trainer_load(trainer.get(), programs[1].get()));
  Weights current = someWeights(0), next = current;
  for (int i = 1; i <= 6; ++i) {
    Batch batch(i % 2 ? 7 : 4, i);
    ampc_verdict status = batch.step(trainer, programs[i % 2].get());
    EXPECT(status.applied == (i % 3 == 0) && !status.skipped);
    EXPECT(readScalar<int64_t>(trainer, "amp:window") == i % 3);
    batch.descend(current, 0.25F / 3, next);
    if (status.applied)
      current = next;
    EXPECT(isClose(readWeights(trainer), current, 1e-5F));
  }
}

static void aCheckpointResumesInsideAWindow() {
  auto program = compile(linearStep(8, kAdam + "amp.training {accumulate = 3}"),
                         "dtype=bf16");
  auto original = start(program), resumed = start(program);
  for (int i = 0; i < 5; ++i)
    Batch(8, i).step(original, program.get());
  Batch(8, 9).step(resumed, program.get());
  for (const auto &[name, bytes] : save(original, program, false))
    check(ampc_trainer_write(resumed.get(), name.c_str(), bytes.data(),
                             bytes.size()));
  for (int i = 5; i < 9; ++i) {
    for (const TrainerHandle *trainer : {&original, &resumed})
      EXPECT(Batch(8, i).step(*trainer, program.get()).applied == (i % 3 == 2));
    EXPECT(save(original, program, true) == save(resumed, program, true));
  }
}

static void aLoadedProgramOutlivesItsHandle() {
  auto program = compile(linearStep(8, kSgd), "opt-level=O0");
  auto trainer = start(program);
  const ampc_program *loaded = program.get();
  program.reset();
  Batch batch(8, 1);
  Weights expected = someWeights(0);
  batch.descend(expected, 0.25F, expected);
  check(batch.queue(trainer, loaded));
  ampc_trainer_unload(trainer.get(), loaded);
  ampc_verdict status;
  check(ampc_trainer_verdict(trainer.get(), &status));
  EXPECT(status.applied && isClose(readWeights(trainer), expected, 1e-5F));
}

static void statesStartAsDeclared() {
  auto program = compile(linearStep(2, kSgd + R"(
amp.state buffer @flags : tensor<3xi1> = dense<[true, false, true]> : tensor<3xi1>
amp.state buffer @all : tensor<9xi1> = dense<true> : tensor<9xi1>
amp.state buffer @listed : tensor<2xi32> = dense<[1, 258]> : tensor<2xi32>
amp.state buffer @long : tensor<300001xf32> = dense<1.5> : tensor<300001xf32>)"),
                         "");
  auto trainer = start(program);
  Snapshot state = save(trainer, program, false);
  EXPECT(state["flags"] == std::string("\1\0\1", 3));
  EXPECT(state["all"] == std::string(9, '\1'));
  EXPECT(state["listed"] == std::string("\1\0\0\0\2\1\0\0", 8));
  EXPECT(state["seen"] == std::string(8, '\0'));
  std::vector<float> values(300001);
  check(ampc_trainer_read(trainer.get(), "long", values.data(),
                          values.size() * sizeof(float)));
  EXPECT(values == std::vector<float>(values.size(), 1.5F));
}

static void threadsCompileAndTrainAtOnce() {
  auto shared = compile(linearStep(8, kSgd), "opt-level=O0");
  std::array<std::jthread, 4> threads;
  for (int i = 0; i < 4; ++i)
    threads[i] = std::jthread([&shared, i] {
      auto own = compile(linearStep(3 + i, kSgd), "opt-level=O0");
      auto trainer = start(own);
      check(ampc_trainer_load(trainer.get(), shared.get()));
      Weights expected = someWeights(0);
      for (int step = 0; step < 6; ++step) {
        Batch batch(step % 2 ? 8 : 3 + i, step);
        batch.step(trainer, (step % 2 ? shared : own).get());
        batch.descend(expected, 0.25F, expected);
      }
      EXPECT(isClose(readWeights(trainer), expected, 1e-4F));
    });
}

int main() {
  threadsCompileAndTrainAtOnce();
  skipChangesOnlyTheScalerAndCounter();
  for (const char *options :
       {"opt-level=O2", "opt-level=O3", "opt-level=O3 dtype=f16"})
    stepsWithoutCopiesSeeEveryWrite(options);
  programsOfTwoShapesTrainOneModel();
  staleCachesAreRebuilt();
  everyThirdCallUpdates();
  aCheckpointResumesInsideAWindow();
  aLoadedProgramOutlivesItsHandle();
  statesStartAsDeclared();
}
