// Loads a program whose epilogue cuBLASLt refuses, from several threads.

#include "Simulated.h"

#include <algorithm>
#include <thread>

constexpr const char *kSource = R"(
amp.optimizer @opt sgd {lr = 0.25}
amp.state parameter @x trained_by @opt : tensor<8x8xf32> = dense<0.5> : tensor<8x8xf32>
amp.state parameter @w trained_by @opt : tensor<8x8xf32> = dense<0.25> : tensor<8x8xf32>
amp.state parameter @b trained_by @opt : tensor<8xf32> = dense<1.0> : tensor<8xf32>
func.func @train() -> tensor<f32> {
  %x = amp.load @x : tensor<8x8xf32>
  %w = amp.load @w : tensor<8x8xf32>
  %b = amp.load @b : tensor<8xf32>
  %product = amp.matmul %x, %w : tensor<8x8xf32>, tensor<8x8xf32> -> tensor<8x8xf32>
  %bias = amp.broadcast %b : tensor<8xf32> -> tensor<8x8xf32>
  %hidden = arith.addf %product, %bias : tensor<8x8xf32>
  %out = amp.matmul %hidden, %w : tensor<8x8xf32>, tensor<8x8xf32> -> tensor<8x8xf32>
  %loss = amp.reduce sum %out [0, 1] : tensor<8x8xf32> -> tensor<f32>
  return %loss : tensor<f32>
})";

/// Takes one step, and tells whether it had an epilogue.
static bool stepHasEpilogue(const TrainerHandle &trainer,
                            const ampc_program *program) {
  const ampc_timing *timings = nullptr;
  size_t count = 0;
  check(ampc_trainer_profile(trainer.get(), program, nullptr, 0, nullptr, 0,
                             &timings, &count));
  ampc_verdict status;
  check(ampc_trainer_verdict(trainer.get(), &status));
  std::array<float, 8> bias{};
  check(ampc_trainer_read(trainer.get(), "b", &bias, sizeof(bias)));
  // Each of 64 outputs is 4, and each element of the bias has a gradient of 16.
  EXPECT(status.applied && status.loss == 256 && bias[7] == -3);
  return std::any_of(timings, timings + count, [](const ampc_timing &timing) {
    return timing.name == std::string("amp.linear");
  });
}

static void aRefusalIsUnseenByTheHost() {
  // The fallback overrides what the host asked for.
  auto program = compile(kSource, "target=sm_90 epilogues=true");
  std::vector<TrainerHandle> trainers;
  for (const char *device : {"cuda:0", "cuda:1", "cuda:0", "cuda:1"})
    trainers.push_back(createTrainer(device));
  auto load = [&](size_t index) {
    check(ampc_trainer_load(trainers[index].get(), program.get()));
  };
  load(0);
  EXPECT(stepHasEpilogue(trainers[0], program.get()));

  sim::variable("refuseEpilogues") = 1;
  {
    std::jthread threads[] = {std::jthread(load, 1), std::jthread(load, 2),
                              std::jthread(load, 3)};
  }
  // Trainers keep both forms alive.
  const ampc_program *held = program.get();
  program.reset();
  for (size_t index : {1, 2, 3})
    EXPECT(!stepHasEpilogue(trainers[index], held));
}

int main() { runOnSimulator({aRefusalIsUnseenByTheHost}); }
