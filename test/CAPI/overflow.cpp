// A host finds an overflow's op, widens it, and trains on.

#include "Support.h"

#include <array>
#include <cmath>

static const std::string kSource = R"(
amp.optimizer @opt sgd {lr = 0.0}
amp.loss_scale {init = 16.0}
amp.state parameter @w trained_by @opt : tensor<4x4xf32> = dense<150.0> : tensor<4x4xf32>
func.func @train(%x: tensor<1x4xf32> {amp.name = "x"}) -> tensor<f32> {
  %w = amp.load @w : tensor<4x4xf32>
  %y = amp.matmul %x, %w : tensor<1x4xf32>, tensor<4x4xf32> -> tensor<1x4xf32>
  %z = math.tanh %y : tensor<1x4xf32>
  %root = math.sqrt %z : tensor<1x4xf32>
  %loss = amp.reduce sum %root [0, 1] : tensor<1x4xf32> -> tensor<f32>
  return %loss : tensor<f32>
})";

static std::string taken(char *text) {
  std::string copy = text;
  ampc_text_destroy(text);
  return copy;
}

/// A loss that is NaN in f32 too, harmlessly, does not hide a repair.
static void repairsBesideNaNLoss() {
  std::string source = kSource, end = "return %loss";
  source.replace(source.find(end), end.size(), R"(
    %nan = arith.constant dense<0x7FC00000> : tensor<f32>
    %sum = arith.addf %loss, %nan : tensor<f32>
    return %sum)");
  TrainerHandle trainer = createTrainer();
  ProgramHandle program = compile(source, "dtype=f16");
  check(ampc_trainer_load(trainer.get(), program.get()));
  std::array<float, 4> x{200, 200, 200, 200};
  const int64_t shape[] = {1, 4};
  ampc_tensor input{x.data(), AMPC_F32, 2, shape};
  check(ampc_trainer_step(trainer.get(), program.get(), &input, 1, nullptr, 0));
  const ampc_finding *found = nullptr;
  size_t count = 0;
  check(ampc_trainer_diagnose(trainer.get(), program.get(), nullptr, &found,
                              &count));
  EXPECT(found->cause == AMPC_FORWARD_OVERFLOW);
}

int main() {
  repairsBesideNaNLoss();
  TrainerHandle trainer = createTrainer();
  ProgramHandle program = compile(kSource, "dtype=f16");
  check(ampc_trainer_load(trainer.get(), program.get()));
  const ampc_finding *found = nullptr;
  size_t count = 0;
  auto diagnose = [&] {
    return ampc_trainer_diagnose(trainer.get(), program.get(), nullptr, &found,
                                 &count);
  };
  EXPECT(messageOf(diagnose()).starts_with("the latest step's batch is not"));

  std::array<float, 4> x{};
  const int64_t shape[] = {1, 4};
  ampc_tensor input{x.data(), AMPC_F32, 2, shape};
  auto stepOn = [&](float value) {
    x.fill(value);
    check(
        ampc_trainer_step(trainer.get(), program.get(), &input, 1, nullptr, 0));
    ampc_symptom symptom = AMPC_HEALTHY;
    check(ampc_trainer_symptom(trainer.get(), &symptom));
    if (symptom != AMPC_HEALTHY)
      check(diagnose());
    return symptom;
  };
  auto scale = [&] {
    float value = 0;
    check(ampc_trainer_read(trainer.get(), "amp:scale", &value, sizeof(value)));
    return value;
  };

  EXPECT(stepOn(NAN) == AMPC_FORWARD_NOT_FINITE);
  EXPECT(found->cause == AMPC_NOT_FINITE_IN_FP32 &&
         found->name == std::string("x"));

  EXPECT(stepOn(0) == AMPC_GRADIENT_NOT_FINITE && scale() == 8);
  EXPECT(found->cause == AMPC_NOT_FINITE_IN_FP32 && found->in_gradient);
  EXPECT(found->source == std::string("step.mlir:9"));
  check(ampc_trainer_excuse_scale(trainer.get()));
  EXPECT(scale() == 16);

  EXPECT(stepOn(200) == AMPC_FORWARD_NOT_FINITE && count == 1);
  EXPECT(found->cause == AMPC_FORWARD_OVERFLOW && found->magnitude == 120000);
  std::string options =
      std::string("dtype=f16 ") + found->repair + "=" + found->name;
  EXPECT(options == "dtype=f16 widen-result=#0");
  ampc_trainer_unload(trainer.get(), program.get());
  program = compile(kSource, options.c_str());
  check(ampc_trainer_load(trainer.get(), program.get()));
  EXPECT(stepOn(200) == AMPC_HEALTHY && scale() == 16);

  char *json = nullptr;
  check(ampc_explain(kSource.data(), kSource.size(), "step.mlir",
                     options.c_str(), &json));
  EXPECT(taken(json).find("repaired after its result") != std::string::npos);
  check(ampc_trainer_measure(trainer.get(), program.get(), nullptr, 0, &json));
  EXPECT(taken(json).find(R"("exponents":[[16,4]])") != std::string::npos);
}
