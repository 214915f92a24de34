// What skips an update and what does not, and the gradients of arguments.

#include "Support.h"

#include <array>
#include <cmath>

/// The loss is sum(x * w) + offset, so the offset can spoil it alone. The
/// buffer takes `next`, and the gradient of `x` is `w`.
static const std::string kSource = R"(
!v = tensor<2xf32>
amp.optimizer @opt sgd {lr = 1.0}
amp.loss_scale {init = 16.0}
amp.state parameter @w trained_by @opt : !v = dense<3.0> : !v
amp.state buffer @b : !v
func.func @train(%x: !v {amp.wants_gradient}, %offset: tensor<f32>,
                 %next: !v {amp.name = "next"},
                 %idle: !v {amp.wants_gradient, amp.weight}) -> tensor<f32> {
  %w = amp.load @w : !v
  %terms = arith.mulf %x, %w : !v
  %sum = amp.reduce sum %terms [0] : !v -> tensor<f32>
  %loss = arith.addf %sum, %offset : tensor<f32>
  amp.store @b, %next : !v
  return %loss : tensor<f32>
})";
static const char *const kWindowOfTwo = "amp.training {accumulate = 2}";

/// Times the scale, this is beyond f32.
constexpr float kHuge = 1e38F;

namespace {
using Pair = std::array<float, 2>;

struct Call {
  float x = 1, offset = 0, next = 0;
};

struct Run {
  explicit Run(const char *settings = "", const char *options = "")
      : program(compile(kSource + settings, options)) {
    check(ampc_trainer_load(trainer.get(), program.get()));
  }

  ampc_symptom step(Call call) {
    x = {call.x, 1};
    offset = call.offset;
    next = {call.next, 0};
    xGradient = idleGradient = {-1, -1};
    const int64_t two = 2;
    auto tensor = [&](Pair &pair) {
      return ampc_tensor{pair.data(), AMPC_F32, 1, &two};
    };
    ampc_tensor inputs[] = {
        tensor(x), {&offset, AMPC_F32, 0, nullptr}, tensor(next), tensor(x)};
    ampc_tensor outputs[] = {{}, tensor(xGradient), tensor(idleGradient)};
    check(
        ampc_trainer_step(trainer.get(), program.get(), inputs, 4, outputs, 3));
    check(ampc_trainer_verdict(trainer.get(), &status));
    ampc_symptom symptom = AMPC_HEALTHY;
    check(ampc_trainer_symptom(trainer.get(), &symptom));
    return symptom;
  }

  template <typename T = Pair>
  T read(const char *name) const {
    T value;
    check(ampc_trainer_read(trainer.get(), name, &value, sizeof(value)));
    return value;
  }
  void write(const char *name, Pair value) const {
    check(ampc_trainer_write(trainer.get(), name, &value, sizeof(value)));
  }
  float scale() const { return read<float>("amp:scale"); }

  const ampc_finding &diagnose() const {
    const ampc_finding *found = nullptr;
    size_t count = 0;
    check(ampc_trainer_diagnose(trainer.get(), program.get(), nullptr, &found,
                                &count));
    return *found;
  }

  ProgramHandle program;
  TrainerHandle trainer = createTrainer();
  Pair x{}, next{}, xGradient{}, idleGradient{};
  float offset = 0;
  ampc_verdict status{};
};
} // namespace

static void lossAloneSkipsNothing() {
  Run run;
  EXPECT(run.step({.offset = NAN}) == AMPC_HEALTHY && run.status.applied);
  EXPECT(std::isnan(run.status.loss) && run.read("w") == Pair{2, 2});
  EXPECT(run.step({.x = NAN}) == AMPC_FORWARD_NOT_FINITE);
  EXPECT(run.status.skipped && run.scale() == 16);

  Run window(kWindowOfTwo);
  EXPECT(window.step({.offset = NAN}) == AMPC_HEALTHY);
  EXPECT(window.step({.offset = INFINITY}) == AMPC_HEALTHY);
  EXPECT(window.status.applied && window.read("w") == Pair{2, 2});
  EXPECT(window.step({.x = NAN}) == AMPC_FORWARD_NOT_FINITE);
  EXPECT(window.step({.offset = NAN}) == AMPC_HEALTHY);
  EXPECT(window.status.skipped && window.scale() == 16);
  // The overflow is the scale's fault, whatever loss ends the window.
  EXPECT(window.step({.x = kHuge}) == AMPC_GRADIENT_NOT_FINITE);
  EXPECT(window.step({.offset = NAN}) == AMPC_HEALTHY);
  EXPECT(window.status.skipped && window.scale() == 8);
}

static void bufferStaysFinite() {
  Run run;
  EXPECT(run.step({.next = NAN}) == AMPC_FORWARD_NOT_FINITE);
  EXPECT(run.status.skipped && run.scale() == 16 && run.read("b") == Pair{});
  const ampc_finding &found = run.diagnose();
  EXPECT(found.cause == AMPC_NOT_FINITE_IN_FP32 &&
         found.name == std::string("next"));
  EXPECT(run.step({.next = INFINITY}) == AMPC_FORWARD_NOT_FINITE);
  run.write("b", {INFINITY, 0});
  EXPECT(run.step({.next = INFINITY}) == AMPC_HEALTHY && run.status.applied);
  EXPECT(run.step({.next = NAN}) == AMPC_FORWARD_NOT_FINITE);
  run.write("b", {NAN, 0});
  EXPECT(run.step({.next = NAN}) == AMPC_HEALTHY && run.status.applied);

  Run window(kWindowOfTwo);
  EXPECT(window.step({.next = NAN}) == AMPC_FORWARD_NOT_FINITE);
  EXPECT(window.step({}) == AMPC_HEALTHY && window.status.skipped);
}

static void unstagedBuffersChangeAtOnce() {
  Run run(kWindowOfTwo, "stage-buffers=false");
  for (const ampc_slot &slot : slotsOf(run.program))
    EXPECT(slot.name != std::string("b:staged"));
  run.step({.next = 5});
  EXPECT(run.read("b") == Pair{5, 0});
  run.step({.x = NAN, .next = 6});
  EXPECT(run.status.skipped && run.read("b") == Pair{5, 0});
  run.step({.next = 7});
  run.step({.next = 8});
  EXPECT(run.status.applied && run.read("b") == Pair{8, 0});

  for (Call bad : {Call{.x = NAN, .next = 1}, Call{.x = kHuge, .next = 1},
                   Call{.next = INFINITY}}) {
    EXPECT(run.step(bad) != AMPC_HEALTHY && run.read("b") == Pair{8, 0});
    EXPECT(run.step({}) == AMPC_HEALTHY && run.status.skipped);
  }
  run.step({.offset = NAN, .next = 9});
  EXPECT(run.read("b") == Pair{9, 0});
}

static void argumentsGetTheirOwnGradients() {
  Run run("amp.training {accumulate = 2, max_grad_norm = 1.0e-3}");
  for (int call = 0; call < 2; ++call) {
    EXPECT(run.step({.x = 0}) == AMPC_HEALTHY);
    EXPECT(run.xGradient == Pair{3, 3} && run.idleGradient == Pair{});
  }
  EXPECT(run.status.applied && run.status.grad_norm == 1);

  // Only the argument's gradient overflows, and only in the first call.
  run.write("w", {kHuge, 0});
  EXPECT(run.step({}) == AMPC_GRADIENT_NOT_FINITE);
  EXPECT(run.diagnose().in_gradient);
  run.write("w", {3, 3});
  EXPECT(run.step({}) == AMPC_HEALTHY);
  EXPECT(run.status.skipped && run.scale() == 8);

  Run single;
  single.write("w", {kHuge, 0});
  EXPECT(single.step({}) == AMPC_GRADIENT_NOT_FINITE);
  EXPECT(single.status.skipped && single.scale() == 8);
}

int main() {
  lossAloneSkipsNothing();
  bufferStaysFinite();
  unstagedBuffersChangeAtOnce();
  argumentsGetTheirOwnGradients();
}
