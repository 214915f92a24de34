// A checkpoint resumes exactly, and a bad one changes nothing.

#include "Support.h"

#include <array>
#include <filesystem>

static const std::string kSource = R"(
!t = tensor<$(n)xf32>
amp.optimizer @opt adam {lr = 0.1}
amp.training {accumulate = 2}
amp.state parameter @w trained_by @opt : !t = dense<1.0> : !t
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  %w = amp.load @w : !t
  %kept = amp.dropout %w rate 0.5 stream 0 : !t
  %sum = amp.reduce sum %kept [0] : !t -> tensor<f32>
  %loss = arith.mulf %sum, %x : tensor<f32>
  return %loss : tensor<f32>
})";

namespace {
struct Run {
  explicit Run(const std::string &options)
      : program(compile(kSource, options.c_str())) {
    check(ampc_trainer_load(trainer.get(), program.get()));
  }

  std::array<float, 8> train(int steps) {
    float x = 3;
    ampc_tensor host{&x, AMPC_F32, 0, nullptr}, staged;
    check(ampc_trainer_stage(trainer.get(), &host, 1, &staged));
    for (int step = 0; step < steps; ++step)
      check(ampc_trainer_step(trainer.get(), program.get(), &staged, 1, nullptr,
                              0));
    std::array<float, 8> weights{};
    check(ampc_trainer_read(trainer.get(), "w", &weights, sizeof(weights)));
    return weights;
  }

  std::string restore(const char *path) {
    return messageOf(ampc_trainer_restore(trainer.get(), program.get(), path));
  }

  ProgramHandle program;
  TrainerHandle trainer = createTrainer();
};
} // namespace

int main(int argc, char **argv) {
  EXPECT(argc == 2);
  const char *path = argv[1];
  Run first("dtype=f16 sizes=n=8 widen=a#0");
  first.train(3);
  int64_t epoch = 4;
  ampc_named_tensor extra{"epoch", {&epoch, AMPC_I64, 0, nullptr}};
  check(ampc_trainer_save(first.trainer.get(), first.program.get(), path,
                          &extra, 1));
  extra.name = "w";
  EXPECT(messageOf(ampc_trainer_save(first.trainer.get(), first.program.get(),
                                     path, &extra, 1)) ==
         "two tensors are named \"w\"");

  char *options = nullptr;
  check(ampc_checkpoint_options(path, &options));
  EXPECT(options == std::string("opt-level=O2 dtype=f16 widen=a#0"));
  Run second(options + std::string(" sizes=n=8"));
  ampc_text_destroy(options);
  EXPECT(second.restore(path) == "no error");
  EXPECT(second.train(5) == first.train(5));

  EXPECT(
      Run("sizes=n=9").restore(path).ends_with("is F32 [8], and not F32 [9]"));
  for (size_t size = std::filesystem::file_size(path); size-- > 0;) {
    std::filesystem::resize_file(path, size);
    EXPECT(second.restore(path).starts_with("cannot read"));
  }
  EXPECT(second.train(2) == first.train(2));
}
