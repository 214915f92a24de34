// A forward and a backward pass that run apart, at two symbolic sizes, and in
// stages.

#include "Support.h"

#include <algorithm>
#include <array>

static const std::string kSource = R"(
!t = tensor<$(n)xf32>
func.func @forward(%x: !t {amp.wants_gradient}, %factor: !t) -> !t {
  %square = arith.mulf %x, %x : !t
  %y = arith.mulf %square, %factor : !t
  return %y : !t
})";

/// Returns how many kernels had to be built.
static size_t runBothPasses(const TrainerHandle &trainer, int64_t length) {
  ProgramHandle program =
      compile(kSource, ("sizes=n=" + std::to_string(length)).c_str());
  check(ampc_trainer_load(trainer.get(), program.get()));
  ampc_backward_plan plan;
  check(ampc_trainer_plan_backward(trainer.get(), program.get(), nullptr, 0,
                                   &plan));
  EXPECT(plan.input_has_gradient[0] && !plan.input_has_gradient[1]);

  std::vector<float> x(length), factor(length, 3), y(length);
  std::vector<float> ofX(length), ofY(length, 0.5);
  std::iota(x.begin(), x.end(), 1);
  auto tensor = [&](std::vector<float> &numbers) {
    return ampc_tensor{numbers.data(), AMPC_F32, 1, &length};
  };
  std::array inputs{tensor(x), tensor(factor)};
  std::array gradients{tensor(ofX), ampc_tensor{}};
  ampc_tensor output = tensor(y), outputGradient = tensor(ofY);
  std::vector<std::byte> saved(plan.saved_bytes);
  check(ampc_trainer_forward(trainer.get(), program.get(), inputs.data(), 2,
                             &output, 1, saved.data(), saved.size()));
  check(ampc_trainer_backward(trainer.get(), program.get(), inputs.data(),
                              gradients.data(), 2, &outputGradient, 1,
                              saved.data(), saved.size()));
  for (int64_t i = 0; i < length; ++i)
    EXPECT(y[i] == 3 * x[i] * x[i] && ofX[i] == 3 * x[i]);

  EXPECT(messageOf(ampc_trainer_step(trainer.get(), program.get(),
                                     inputs.data(), 2, &output, 1))
             .ends_with("run it with ampc_trainer_forward"));
  ampc_trainer_unload(trainer.get(), program.get());
  return ampc_program_kernel_counts(program.get()).built;
}

static const std::string kTwoProducts = R"(
!t = tensor<512x512xf32>
func.func @forward(%x: !t, %w: !t {amp.wants_gradient},
                   %v: !t {amp.wants_gradient}) -> !t {
  %a = amp.matmul %x, %x : !t, !t -> !t
  %b = amp.matmul %a, %w : !t, !t -> !t
  %c = amp.matmul %b, %v : !t, !t -> !t
  return %c : !t
})";

static void runInStages(const TrainerHandle &trainer) {
  ProgramHandle program = compile(kTwoProducts, "opt-level=O0");
  check(ampc_trainer_load(trainer.get(), program.get()));
  ampc_backward_stages stages;
  check(ampc_trainer_plan_stages(trainer.get(), program.get(), nullptr, 0,
                                 &stages));
  EXPECT(stages.count == 2 && stages.stage_of_gradient[1] == 1 &&
         stages.stage_of_gradient[2] == 0);

  constexpr int64_t kSide = 512;
  std::array shape{kSide, kSide};
  std::vector<float> x(kSide * kSide, 1.0F / kSide), y = x, ofW = x, ofV = x;
  auto tensor = [&](std::vector<float> &numbers) {
    return ampc_tensor{numbers.data(), AMPC_F32, 2, shape.data()};
  };
  std::array inputs{tensor(x), tensor(x), tensor(x)};
  std::array gradients{ampc_tensor{}, ampc_tensor{}, tensor(ofV)};
  ampc_tensor output = tensor(y);
  std::vector<std::byte> first(stages.part_bytes[0]),
      second(stages.part_bytes[1]);
  std::array<void *, 2> parts{first.data(), second.data()};
  check(ampc_trainer_forward_in_parts(trainer.get(), program.get(),
                                      inputs.data(), 3, &output, 1,
                                      parts.data(), 2));
  std::ranges::fill(y, 3);
  auto run = [&](size_t stage) {
    return ampc_trainer_backward_stage(trainer.get(), program.get(),
                                       inputs.data(), gradients.data(), 3,
                                       &output, 1, parts.data(), 2, stage);
  };
  EXPECT(messageOf(run(1)).ends_with("directly follow the stage before it"));
  check(run(0));
  parts[0] = nullptr;
  gradients[1] = tensor(ofW);
  check(run(1));
  EXPECT(ofW == y && ofV == y);
  EXPECT(messageOf(run(2)).starts_with("stage 2"));
}

int main() {
  TrainerHandle trainer = createTrainer();
  runBothPasses(trainer, 37);
  EXPECT(runBothPasses(trainer, 101) == 0);
  runInStages(trainer);
}
