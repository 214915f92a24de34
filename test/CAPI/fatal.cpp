// Errors on which LLVM would end the process come back as values, and later
// compiles work.

#include "Support.h"

#include <atomic>

using namespace std::string_literals;

/// The allocation that fails, counted from the next. Zero for none.
static std::atomic<int64_t> failIn = 0;

void *operator new(size_t bytes) {
  void *memory = --failIn == 0 ? nullptr : std::malloc(bytes);
  if (!memory)
    throw std::bad_alloc();
  return memory;
}
void operator delete(void *memory) noexcept { std::free(memory); }
void operator delete(void *memory, size_t) noexcept { std::free(memory); }

static std::string errorOf(const std::string &source, const char *options) {
  ampc_program *program = nullptr;
  ampc_error *error =
      ampc_compile(source.data(), source.size(), "x", options, &program);
  failIn = 0;
  EXPECT(!error != !program);
  ampc_program_destroy(program);
  return messageOf(error);
}

/// Bytecode with five sections, of which the first claims `count` strings.
static std::string bytecodeWithStrings(uint64_t count) {
  std::string number(reinterpret_cast<const char *>(&count), sizeof(count));
  return "ML\xEFR\1\0"s + "\0\x13\0"s + number + "\1\1\2\1\3\1\4\1";
}

/// Each has a kernel of its own, whose gradient is `factor`.
static std::string stepWith(int factor) {
  return R"(
amp.optimizer @opt sgd {lr = 1.0}
amp.state parameter @w trained_by @opt : tensor<f32>
func.func @train() -> tensor<f32> {
  %w = amp.load @w : tensor<f32>
  %factor = arith.constant dense<)" +
         std::to_string(factor) + R"(.0> : tensor<f32>
  %loss = arith.mulf %w, %factor : tensor<f32>
  return %loss : tensor<f32>
})";
}

static void expectToTrain(int factor) {
  ProgramHandle program = compile(stepWith(factor), "opt-level=O0");
  TrainerHandle trainer = createTrainer();
  check(ampc_trainer_load(trainer.get(), program.get()));
  check(
      ampc_trainer_step(trainer.get(), program.get(), nullptr, 0, nullptr, 0));
  float weight = 0;
  check(ampc_trainer_read(trainer.get(), "w", &weight, sizeof(weight)));
  EXPECT(weight == -float(factor));
}

/// Some of these come while the lock of the kernels and the linker is held.
static void failAllocationsThroughoutACompile() {
  constexpr int kPlaces = 40;
  int factor = 2;
  expectToTrain(factor++);
  std::string source = stepWith(factor++);
  failIn = 0;
  EXPECT(compile(source, "opt-level=O0"));
  int64_t allocations = -failIn;
  int failures = 0;
  for (int place = 1; place <= kPlaces; ++place, ++factor) {
    source = stepWith(factor);
    failIn = allocations * place / kPlaces - 20;
    std::string message = errorOf(source, "opt-level=O0");
    EXPECT(message == "out of memory" || message == "no error");
    failures += message == "out of memory";
    expectToTrain(factor);
  }
  EXPECT(failures > kPlaces / 2);
}

int main() {
  EXPECT(errorOf(bytecodeWithStrings(uint64_t(1) << 40), "")
             .starts_with("error: LLVM cannot go on: SmallVector unable"));
  failAllocationsThroughoutACompile();
}
