// Compiles classifier.mlir in f16 through the C API, and trains it to tell
// three spiral arms apart. The first steps overflow and are skipped.
//
//   train-classifier examples/classifier.mlir

#include "ampc-c/ampc.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <numbers>
#include <random>
#include <sstream>
#include <vector>

constexpr int64_t kBatch = 64, kFeatures = 2, kHidden = 32, kClasses = 3;
constexpr int kSteps = 400;

static void check(ampc_error *error) {
  if (!error)
    return;
  std::fprintf(stderr, "%s\n", ampc_error_message(error));
  ampc_error_destroy(error);
  std::exit(1);
}

/// Host memory with a shape.
template <typename T, ampc_type Type>
struct Array {
  Array(std::initializer_list<int64_t> sizes) : shape(sizes) {
    size_t count = 1;
    for (int64_t size : shape)
      count *= size;
    values.resize(count);
  }
  ampc_tensor tensor() {
    return {values.data(), Type, int32_t(shape.size()), shape.data()};
  }

  std::vector<int64_t> shape;
  std::vector<T> values;
};
using Floats = Array<float, AMPC_F32>;
using Labels = Array<int64_t, AMPC_I64>;

static ampc_program *compileFile(const char *path) {
  std::ostringstream text;
  if (!(text << std::ifstream(path).rdbuf())) {
    std::fprintf(stderr, "cannot read %s\n", path);
    std::exit(1);
  }
  ampc_program *program = nullptr;
  check(ampc_compile(text.view().data(), text.view().size(), path,
                     "target=cpu opt-level=O2 dtype=f16", &program));
  return program;
}

static void drawSpirals(std::mt19937 &random, Floats &points, Labels &labels) {
  std::uniform_real_distribution<float> distance(0.1F, 1);
  for (int64_t i = 0; i < kBatch; ++i) {
    int64_t arm = i % kClasses;
    float radius = distance(random);
    float angle = 2 * std::numbers::pi_v<float> * arm / kClasses + 4 * radius;
    points.values[i * kFeatures] = radius * std::cos(angle);
    points.values[i * kFeatures + 1] = radius * std::sin(angle);
    labels.values[i] = arm;
  }
}

static int countCorrect(const Floats &logits, const Labels &labels) {
  int correct = 0;
  for (int64_t i = 0; i < kBatch; ++i) {
    const float *row = &logits.values[i * kClasses];
    correct += std::max_element(row, row + kClasses) - row == labels.values[i];
  }
  return correct;
}

static void printMessages(const ampc_overflow_report &report) {
  for (size_t i = 0; i < report.message_count; ++i)
    std::fprintf(stderr, "%s\n", report.messages[i].text);
}

int main(int argc, char **argv) {
  if (argc != 2) {
    std::fprintf(stderr, "usage: train-classifier classifier.mlir\n");
    return 2;
  }
  ampc_program *program = compileFile(argv[1]);
  ampc_trainer *trainer = nullptr;
  check(ampc_trainer_create("cpu", &trainer));

  // The weights stay in this program's memory, and are updated in place.
  std::mt19937 random(0); // NOLINT(bugprone-random-generator-seed)
  std::uniform_real_distribution<float> initial(-0.5F, 0.5F);
  Floats w1{kFeatures, kHidden}, w2{kHidden, kClasses};
  for (auto [name, weight] : {std::pair{"w1", &w1}, std::pair{"w2", &w2}}) {
    std::ranges::generate(weight->values, [&] { return initial(random); });
    ampc_tensor tensor = weight->tensor();
    check(ampc_trainer_bind(trainer, name, &tensor));
  }
  check(ampc_trainer_load(trainer, program));
  ampc_overflow_policy *policy = nullptr;
  check(ampc_overflow_policy_create(nullptr, &policy));

  Floats points{kBatch, kFeatures}, logits{kBatch, kClasses};
  Labels labels{kBatch};
  ampc_tensor inputs[] = {points.tensor(), labels.tensor()};
  // The status has the loss too, so that output is not stored.
  ampc_tensor outputs[] = {{}, logits.tensor()};

  int updates = 0;
  for (int step = 1; step <= kSteps; ++step) {
    drawSpirals(random, points, labels);
    std::vector<float> before = w2.values;
    ampc_overflow_report report;
    // Now and then, looks for the errors of f16 that give no NaN.
    if (ampc_probe_is_due(program, step - 1)) {
      ampc_batch batch{inputs, 2, nullptr, 0};
      ampc_overflow_context context{};
      context.step = step - 1;
      context.batch = &batch;
      check(ampc_trainer_probe(trainer, program, policy, &context, &report));
      printMessages(report);
    }
    check(ampc_trainer_step(trainer, program, inputs, 2, outputs, 2));
    ampc_verdict status;
    check(ampc_trainer_verdict(trainer, &status));
    // Finds the cause of a skip, and widens any op that f16 cannot hold.
    check(ampc_trainer_handle_overflow(trainer, program, policy, nullptr,
                                       &report));
    printMessages(report);

    updates += status.applied;
    if (status.skipped || updates == 1 || step % 100 == 0)
      std::printf("step %3d  loss %.4f  scale %8.0f  %s, weights %s\n", step,
                  status.loss, status.scale,
                  status.skipped ? "overflowed" : "applied",
                  w2.values == before ? "unchanged" : "changed");
  }
  std::printf("%d updates; %d of %d points of the last batch are right\n",
              updates, countCorrect(logits, labels), int(kBatch));

  ampc_overflow_policy_destroy(policy);
  ampc_trainer_destroy(trainer);
  ampc_program_destroy(program);
}
