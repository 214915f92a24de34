// A probe before a step finds and repairs an underflow, which gives no NaN.

#include "Support.h"

#include <cmath>
#include <cstring>

/// Each element of the weight's gradient is 64 times the factor.
static const std::string kSource = R"(
!m = tensor<64x64xf32>
amp.optimizer @opt sgd {lr = 1.0e15}
amp.state parameter @w trained_by @opt : !m = dense<1.0> : !m
func.func @train(%factor: tensor<f32>) -> tensor<f32> {
  %x = arith.constant dense<1.0> : !m
  %w = amp.load @w : !m
  %y = amp.matmul %x, %w : !m, !m -> !m
  %sum = amp.reduce sum %y [0, 1] : !m -> tensor<f32>
  %loss = arith.mulf %sum, %factor : tensor<f32>
  return %loss : tensor<f32>
})";

/// How far one step with a factor of 1e-16 moves the weight.
static float moveWith(ampc_repair_mode mode) {
  TrainerHandle trainer = createTrainer();
  ProgramHandle program = compile(kSource, "dtype=f16");
  check(ampc_trainer_load(trainer.get(), program.get()));
  ampc_overflow_settings settings{};
  settings.repair = mode;
  ampc_overflow_policy *policy = nullptr;
  check(ampc_overflow_policy_create(&settings, &policy));

  float factor = 1e-16F;
  ampc_tensor input{&factor, AMPC_F32, 0, nullptr};
  ampc_batch batch{&input, 1, nullptr, 0};
  ampc_overflow_context context{};
  ampc_overflow_report report;
  auto probe = [&] {
    return ampc_trainer_probe(trainer.get(), program.get(), policy, &context,
                              &report);
  };
  EXPECT(messageOf(probe()) == "a probe needs `context->batch`");
  context.batch = &batch;
  check(probe());
  EXPECT(report.repaired == (mode != AMPC_REPAIR_NEVER));
  if (report.repaired) {
    EXPECT(report.overflows->finding.cause == AMPC_UNDERFLOW);
    EXPECT(std::strstr(report.messages->text, "the matmul (step.mlir:8)"));
    EXPECT(report.repair_count == 1);
    EXPECT(report.repairs->op == std::string("#0:28"));
    EXPECT(report.repairs->kind == std::string("scale"));
    check(probe());
    EXPECT(!report.repaired && report.message_count == 0);
  }
  ampc_overflow_policy_destroy(policy);

  check(ampc_trainer_step(trainer.get(), program.get(), &input, 1, nullptr, 0));
  std::vector<float> weights(size_t(64) * 64);
  check(ampc_trainer_read(trainer.get(), "w", weights.data(),
                          weights.size() * sizeof(float)));
  return 1 - weights.front();
}

static void probesComeAtGrowingIntervals() {
  ProgramHandle program = compile(kSource, "dtype=f16");
  std::vector<int64_t> due;
  for (int64_t step = 0; step < 5000; ++step)
    if (ampc_probe_is_due(program.get(), step))
      due.push_back(step);
  EXPECT(due == std::vector<int64_t>{0, 8, 128, 1024, 2048, 4096});
  EXPECT(ampc_program_narrow_op(program.get(), 0) == std::string("#0"));
  EXPECT(!ampc_program_narrow_op(program.get(), 1));
}

int main() {
  EXPECT(std::abs(moveWith(AMPC_REPAIR_AND_RELOAD) - 6.4F) < 0.01F);
  EXPECT(moveWith(AMPC_REPAIR_BY_HOST) == 0);
  EXPECT(moveWith(AMPC_REPAIR_NEVER) == 0);
  probesComeAtGrowingIntervals();
}
