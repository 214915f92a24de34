// A restored trainer follows the file's schedule, and keeps it and the stored
// inputs in its own checkpoints.

#include "Support.h"

#include <cmath>

/// Each update subtracts the rate times `x` from the weight.
static const std::string kSource = R"(
amp.optimizer @opt sgd {lr = 0.0}
amp.training {accumulate = $(n)}
amp.state parameter @w trained_by @opt : tensor<f32>
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  %w = amp.load @w : tensor<f32>
  %loss = arith.mulf %w, %x : tensor<f32>
  return %loss : tensor<f32>
})";

namespace {
struct Host {
  explicit Host(const char *path = nullptr, const char *options = "sizes=n=1")
      : program(compile(kSource, options)) {
    check(ampc_trainer_load(trainer.get(), program.get()));
    if (path)
      check(restore(path));
  }

  /// It asks for no status.
  ampc_error *step(float x = 1) {
    ampc_tensor input{&x, AMPC_F32, 0, nullptr};
    return ampc_trainer_step(trainer.get(), program.get(), &input, 1, nullptr,
                             0);
  }

  float read(const char *name) {
    float value = 0;
    check(ampc_trainer_read(trainer.get(), name, &value, sizeof(value)));
    return value;
  }

  int64_t updatesLeft() {
    int64_t left = 0;
    check(ampc_trainer_scheduled_updates(trainer.get(), program.get(), &left));
    return left;
  }

  void save(const char *path, std::vector<ampc_named_tensor> extras = {}) {
    check(ampc_trainer_save(trainer.get(), program.get(), path, extras.data(),
                            extras.size()));
  }

  ampc_error *restore(const char *path) {
    return ampc_trainer_restore(trainer.get(), program.get(), path);
  }

  ProgramHandle program;
  TrainerHandle trainer = createTrainer();
};
} // namespace

static void writeExport(const char *path, std::vector<float> rates) {
  float outside = 7;
  auto length = int64_t(rates.size());
  Host().save(path, {{"opt:lr:schedule", {rates.data(), AMPC_F32, 1, &length}},
                     {"input 0", {&outside, AMPC_F32, 0, nullptr}}});
}

static void onlyAnAppliedUpdateAdvancesIt(const char *path) {
  writeExport(path, {1, 2, 4});
  Host first(path);
  for (float x : {1.0f, NAN, 1.0f})
    check(first.step(x));
  first.save(path);
  EXPECT(first.read("w") == -3 && first.read("opt:lr") == 4);

  Host second(path);
  EXPECT(second.updatesLeft() == 1);
  const ampc_tensor *stored =
      ampc_trainer_stored_input(second.trainer.get(), "input 0");
  EXPECT(stored && !ampc_trainer_stored_input(second.trainer.get(), "w"));
  check(ampc_trainer_step(second.trainer.get(), second.program.get(), stored, 1,
                          nullptr, 0));
  EXPECT(messageOf(second.step())
             .starts_with("the schedule of \"opt:lr\" has no value left"));
  EXPECT(second.read("w") == -31 && second.updatesLeft() == 0);
  second.save(path);
  EXPECT(Host(path).updatesLeft() == 0);
}

static void aWindowTakesOneValue(const char *path) {
  writeExport(path, {1, 2});
  Host host(path, "sizes=n=2");
  for (int batch = 0; batch < 5; ++batch)
    check(host.step());
  EXPECT(messageOf(host.step()).starts_with("the schedule of"));
  float rate = 8;
  check(ampc_trainer_write(host.trainer.get(), "opt:lr", &rate, sizeof(rate)));
  check(host.step());
  EXPECT(host.read("w") == -11);
}

static void theHostsOwnValueEndsIt(const char *path) {
  writeExport(path, {1, 2});
  Host writing(path), binding(path);
  float rate = 8;
  ampc_tensor bound{&rate, AMPC_F32, 0, nullptr};
  check(writing.step());
  check(binding.step());
  check(ampc_trainer_write(writing.trainer.get(), "opt:lr", &rate, 4));
  check(ampc_trainer_bind(binding.trainer.get(), "opt:lr", &bound));
  for (Host *host : {&writing, &binding}) {
    check(host->step());
    check(host->step());
    EXPECT(host->read("w") == -17 && host->updatesLeft() == -1);
  }
}

static void aRestoreReplacesItOrChangesNothing(const char *path) {
  writeExport(path, {1, 2});
  Host host(path);
  check(host.step());
  check(host.restore(path));
  EXPECT(host.updatesLeft() == 2);
  check(host.step());
  writeExport(path, {1, NAN, 3});
  EXPECT(messageOf(host.restore(path)).ends_with("is not all finite"));
  EXPECT(host.read("w") == -1 && host.read("opt:lr") == 2);
  Host().save(path);
  check(host.restore(path));
  EXPECT(host.updatesLeft() == -1);
  EXPECT(!ampc_trainer_stored_input(host.trainer.get(), "input 0"));
}

int main(int argc, char **argv) {
  EXPECT(argc == 2);
  onlyAnAppliedUpdateAdvancesIt(argv[1]);
  aWindowTakesOneValue(argv[1]);
  theHostsOwnValueEndsIt(argv[1]);
  aRestoreReplacesItOrChangesNothing(argv[1]);
}
