// Misuses a trainer in every way, and prints the errors for misuse.test.

#include "Linear.h"

static void show(const char *label, ampc_error *error) {
  std::printf("%s: %s\n", label, messageOf(error).c_str());
}

static const std::string kSgd = "amp.optimizer @opt sgd {lr = 0.25}";

static void misuseState(ampc_trainer *trainer) {
  Weights other = someWeights(1);
  auto bind = [&](const char *label, ampc_tensor tensor) {
    show(label, ampc_trainer_bind(trainer, "w", &tensor));
  };
  int64_t transposed[] = {3, 4}, empty[] = {0, 3};
  void *data = other.data();
  bind("shape", {data, AMPC_F32, 2, transposed});
  bind("type", {data, AMPC_BF16, 2, kWeightShape});
  bind("unknown type", {data, ampc_type(7), 2, kWeightShape});
  bind("rank", {data, AMPC_F32, -1, kWeightShape});
  bind("no shape", {data, AMPC_F32, 2, nullptr});
  bind("empty", {data, AMPC_F32, 2, empty});
  bind("no data", {nullptr, AMPC_F32, 2, kWeightShape});
  bind("alignment", {static_cast<char *>(data) + 1, AMPC_F32, 2, kWeightShape});
  show("name", ampc_trainer_write(trainer, "v", data, sizeof(other)));
  show("short write", ampc_trainer_write(trainer, "w", data, 4));
  show("long read", ampc_trainer_read(trainer, "seen", data, 9));
}

static void misuseSteps(const TrainerHandle &trainer,
                        const ampc_program *program) {
  Batch batch(8, 0);
  int64_t xShape[] = {8, kFeatures};
  ampc_tensor inputs[] = {{batch.x.data(), AMPC_F32, 2, xShape},
                          {batch.labels.data(), AMPC_I64, 1, xShape}};
  ampc_tensor outputs[] = {{}, inputs[0]};
  auto step = [&](size_t inputCount, size_t outputCount) {
    return ampc_trainer_step(trainer.get(), program, inputs, inputCount,
                             outputs, outputCount);
  };
  show("inputs", step(1, 0));
  show("outputs", step(2, 1));
  show("output shape", step(2, 2));
  show("batch size", Batch(9, 0).queue(trainer, program));
  inputs[1].type = AMPC_I32;
  show("labels", step(2, 0));
  show("no inputs",
       ampc_trainer_step(trainer.get(), program, nullptr, 2, nullptr, 0));
  ampc_verdict status;
  show("status", ampc_trainer_verdict(trainer.get(), &status));
}

static void misuseLoading(const TrainerHandle &trainer) {
  std::string source = linearStep(8, kSgd);
  auto f16 = compile(source, "dtype=f16");
  show("two types", ampc_trainer_load(trainer.get(), f16.get()));
  float scale = 0;
  show("no trace",
       ampc_trainer_read(trainer.get(), "amp:scale", &scale, sizeof(scale)));
  show("not loaded", Batch(8, 0).queue(trainer, f16.get()));
  auto cuda = compile(source, "target=sm_80");
  show("target", ampc_trainer_load(trainer.get(), cuda.get()));

  auto twice = compile("amp.training {accumulate = 2} " + source, "");
  auto thrice = compile("amp.training {accumulate = 3} " + source, "");
  check(ampc_trainer_load(trainer.get(), twice.get()));
  show("windows", ampc_trainer_load(trainer.get(), thrice.get()));

  auto fresh = createTrainer();
  ampc_tensor early{&scale, AMPC_F32, 0, nullptr};
  check(ampc_trainer_bind(fresh.get(), "w", &early));
  show("bound early", ampc_trainer_load(fresh.get(), f16.get()));

  auto misspelt = createTrainer();
  check(ampc_trainer_load(misspelt.get(), f16.get()));
  check(ampc_trainer_bind(misspelt.get(), "W", &early));
  show("misspelt", Batch(8, 0).queue(misspelt, f16.get()));
}

int main() {
  auto program = compile(linearStep(8, kSgd), "dtype=bf16");
  for (const ampc_slot &slot : slotsOf(program))
    std::printf("slot %s: role %d, %zu bytes%s\n", slot.name, slot.role,
                bytesOf(slot), slot.written ? ", written" : "");
  auto trainer = createTrainer();
  check(ampc_trainer_load(trainer.get(), program.get()));
  writeWeights(trainer, someWeights(0));

  misuseState(trainer.get());
  misuseSteps(trainer, program.get());
  misuseLoading(trainer);

  // None of that cost anything.
  EXPECT(readWeights(trainer) == someWeights(0));
  EXPECT(Batch(8, 0).step(trainer, program.get()).applied);
}
