// One call after each step gives a host diagnosis, repair and the stall
// warning.

#include "Support.h"

#include <array>
#include <barrier>
#include <cmath>
#include <cstring>
#include <thread>

/// An input of 200 overflows the matmul, and one of 0 gives sqrt an infinite
/// gradient in any type.
static const std::string kSource = R"(
!x = tensor<$(n)x4xf32>
amp.optimizer @opt sgd {lr = 0.0}
amp.loss_scale {init = 16.0}
amp.state parameter @w trained_by @opt : tensor<4x4xf32> = dense<150.0> : tensor<4x4xf32>
func.func @train(%x: !x {amp.name = "x"}) -> tensor<f32> {
  %w = amp.load @w : tensor<4x4xf32>
  %y = amp.matmul %x, %w : !x, tensor<4x4xf32> -> !x
  %z = math.tanh %y : !x
  %root = math.sqrt %z : !x
  %loss = amp.reduce sum %root [0, 1] : !x -> tensor<f32>
  return %loss : tensor<f32>
})";

namespace {
struct Host {
  explicit Host(ampc_repair_mode mode = AMPC_REPAIR_AND_RELOAD,
                const std::string &options = "")
      : program(load("sizes=n=1 " + options)) {
    ampc_overflow_settings settings{};
    settings.repair = mode;
    ampc_overflow_policy *created = nullptr;
    check(ampc_overflow_policy_create(&settings, &created));
    policy.reset(created);
  }

  ProgramHandle load(const std::string &options) const {
    ProgramHandle loaded = compile(kSource, ("dtype=f16 " + options).c_str());
    check(ampc_trainer_load(trainer.get(), loaded.get()));
    return loaded;
  }

  ampc_verdict run(const ProgramHandle &which, float value) {
    x.fill(value);
    ampc_tensor input{x.data(), AMPC_F32, 2, slotsOf(which)[0].shape};
    check(ampc_trainer_step(trainer.get(), which.get(), &input, 1, nullptr, 0));
    ampc_verdict status;
    check(ampc_trainer_verdict(trainer.get(), &status));
    return status;
  }

  ampc_error *handle(const ampc_overflow_context *context = nullptr) {
    return ampc_trainer_handle_overflow(trainer.get(), program.get(),
                                        policy.get(), context, &report);
  }

  ampc_verdict step(float value,
                    const ampc_overflow_context *context = nullptr) {
    ampc_verdict status = run(program, value);
    check(handle(context));
    return status;
  }

  bool says(ampc_message_kind kind, const char *words) const {
    return report.message_count == 1 && report.messages->kind == kind &&
           std::strstr(report.messages->text, words);
  }

  TrainerHandle trainer = createTrainer();
  ProgramHandle program;
  std::unique_ptr<ampc_overflow_policy, void (*)(ampc_overflow_policy *)>
      policy{nullptr, ampc_overflow_policy_destroy};
  std::array<float, 12> x{};
  ampc_overflow_report report{};
};

/// Two ranks as threads.
struct Meeting {
  /// Gives each rank's bytes, in order.
  std::array<std::string, 2> exchange(int rank, const void *own, size_t bytes) {
    offered[rank].assign(static_cast<const char *>(own), bytes);
    barrier.arrive_and_wait();
    std::array<std::string, 2> all = offered;
    barrier.arrive_and_wait();
    return all;
  }

  std::barrier<> barrier{2};
  std::array<std::string, 2> offered;
};

struct Rank : Host {
  Rank(Meeting &meeting, int number)
      : Host(AMPC_REPAIR_AND_RELOAD, "ranks=2 rank=" + std::to_string(number)),
        meeting(meeting), number(number) {
    ampc_ranks ranks{this, [](void *, ampc_sum *sum) { sum->succeeded = 1; },
                     finishSum};
    check(ampc_trainer_set_ranks(trainer.get(), &ranks));
  }

  static void finishSum(void *context, ampc_sum *sum) {
    auto &self = *static_cast<Rank *>(context);
    size_t bytes = sum->count * sizeof(float);
    std::vector<float> other(sum->count);
    auto all = self.meeting.exchange(self.number, sum->data, bytes);
    std::memcpy(other.data(), all[1 - self.number].data(), bytes);
    for (size_t i = 0; i < sum->count; ++i)
      sum->data[i] += other[i];
    sum->succeeded = 1;
  }

  static int32_t allGather(void *context, const void *own, size_t bytes,
                           void *all) {
    auto &self = *static_cast<Rank *>(context);
    auto [first, second] = self.meeting.exchange(self.number, own, bytes);
    (first + second).copy(static_cast<char *>(all), 2 * bytes);
    return 1;
  }

  Meeting &meeting;
  int number;
};
} // namespace

static void aRepairServesEveryShapeAndIsSaved(const char *path) {
  Host host;
  ProgramHandle earlier = host.load("sizes=n=2");
  EXPECT(host.step(1).applied && host.report.overflow_count == 0);
  EXPECT(host.step(200).skipped && host.report.repaired);
  EXPECT(host.says(AMPC_MESSAGE_REPAIR,
                   "step 1: forward overflow: the matmul (step.mlir:8) reaches "
                   "1.2e+05. Remedy: widened its result to f32"));
  EXPECT(host.step(200).applied && host.report.message_count == 0);
  EXPECT(host.run(earlier, 200).applied);
  EXPECT(host.run(host.load("sizes=n=3"), 200).applied);

  check(ampc_trainer_save(host.trainer.get(), host.program.get(), path, nullptr,
                          0));
  char *options = nullptr;
  check(ampc_checkpoint_options(path, &options));
  EXPECT(options == std::string("opt-level=O2 dtype=f16 widen-result=#0"));
  ampc_text_destroy(options);
}

static void aHostMayCompileItsOwnRepairs() {
  Host host(AMPC_REPAIR_BY_HOST);
  host.step(200);
  EXPECT(host.report.repaired && host.report.repair_count == 1);
  auto [op, kind] = *host.report.repairs;
  EXPECT(host.run(host.program, 200).skipped);
  host.program = host.load(std::string("sizes=n=1 ") + kind + "=" + op);
  EXPECT(host.step(200).applied);

  for (ampc_repair_mode mode : {AMPC_REPAIR_BY_HOST, AMPC_REPAIR_AND_RELOAD}) {
    Host resumed(mode, "widen=earlier#0");
    EXPECT(resumed.step(1).applied && !resumed.report.repaired);
    resumed.step(200);
    EXPECT(resumed.report.repaired && resumed.report.repair_count == 2);
    EXPECT(resumed.report.repairs[1].op == std::string("earlier#0"));
  }

  Host unrepaired(AMPC_REPAIR_NEVER);
  EXPECT(unrepaired.step(200).skipped && !unrepaired.report.repaired);
  EXPECT(unrepaired.says(AMPC_MESSAGE_NEW_PLACE, "forward overflow"));
  EXPECT(unrepaired.step(200).skipped && unrepaired.report.message_count == 0);
}

static void badBatchesCostFewReplaysAndNoScale() {
  Host host;
  int replays = 0;
  for (int step = 0; step < 60; ++step) {
    EXPECT(host.step(0).scale == 16 && host.report.undo_backoff);
    replays += host.report.overflows->replayed;
    if (step == 0)
      EXPECT(host.says(AMPC_MESSAGE_NEW_PLACE, "the gradient of the sqrt"));
    else if (step == 49)
      EXPECT(host.says(AMPC_MESSAGE_STALL, "the last 50 updates were all"));
    else
      EXPECT(host.report.message_count == 0);
  }
  EXPECT(replays == 9);

  const char *name = "the pixels";
  ampc_overflow_context context{};
  context.step = 60;
  context.input_names = &name;
  host.step(NAN, &context);
  EXPECT(host.says(AMPC_MESSAGE_NEW_PLACE, "fp32 too: the pixels"));
  EXPECT(host.step(200).skipped && host.report.repaired);
}

static void aReplayThatFailsIsUndecided() {
  Host host;
  host.run(host.program, 200);
  // Staging may overwrite the batch, so the trainer forgets it.
  check(ampc_trainer_stage(host.trainer.get(), nullptr, 0, nullptr));
  check(host.handle());
  EXPECT(host.report.overflows->finding.cause == AMPC_UNDECIDED);
  EXPECT(host.says(AMPC_MESSAGE_NEW_PLACE, "the replay failed: "));
}

static void ranksDecideAlike() {
  Meeting meeting;
  auto train = [&](int number) {
    Rank rank(meeting, number);
    ampc_gather gather{&rank, 2, Rank::allGather};
    ampc_overflow_context context{};
    context.gather = &gather;
    EXPECT(rank.run(rank.program, number == 1 ? 200 : 1).skipped);
    EXPECT(messageOf(rank.handle()).ends_with("to decide alike"));
    check(rank.handle(&context));
    EXPECT(rank.says(AMPC_MESSAGE_REPAIR, "step 0, rank 1: forward overflow"));
    EXPECT(rank.step(200, &context).applied);
    rank.step(number == 0 ? 0 : 1, &context);
    EXPECT(rank.step(1, &context).scale == 16);
  };
  std::jthread second(train, 1);
  train(0);
}

static void misuseIsRefused() {
  Host host;
  EXPECT(messageOf(host.handle()).starts_with("the latest step was not"));
  EXPECT(messageOf(ampc_trainer_handle_overflow(
             host.trainer.get(), host.program.get(), nullptr, nullptr,
             &host.report)) == "the argument `policy` is NULL");
  ampc_repair repair{"#0 opt-level=O0", "widen"};
  ampc_overflow_settings settings{AMPC_REPAIR_BY_HOST, 0, &repair, 1};
  ampc_overflow_policy *policy = nullptr;
  EXPECT(messageOf(ampc_overflow_policy_create(&settings, &policy))
             .starts_with("a repair needs"));
}

int main(int argc, char **argv) {
  EXPECT(argc == 2);
  aRepairServesEveryShapeAndIsSaved(argv[1]);
  aHostMayCompileItsOwnRepairs();
  badBatchesCostFewReplaysAndNoScale();
  aReplayThatFailsIsUndecided();
  ranksDecideAlike();
  misuseIsRefused();
}
