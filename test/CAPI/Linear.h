// A linear classifier as a step, and the same model as plain loops.

#ifndef AMPC_TEST_CAPI_LINEAR_H
#define AMPC_TEST_CAPI_LINEAR_H

#include "Support.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

constexpr int64_t kFeatures = 4, kClasses = 3;
constexpr int64_t kWeightShape[] = {kFeatures, kClasses};
using Weights = std::array<float, kFeatures * kClasses>;

/// The loss is the summed cross-entropy of x * w, and `seen` counts the rows.
/// `settings` must declare the optimizer @opt.
inline std::string linearStep(int64_t rows, const std::string &settings) {
  std::string text = settings + R"(
amp.state parameter @w trained_by @opt : tensor<4x3xf32>
amp.state buffer @seen : tensor<i64>
func.func @train(%x: tensor<#x4xf32> {amp.name = "x"}, %labels: tensor<#xi64>)
    -> (tensor<f32>, tensor<#x3xf32> {amp.name = "logits"}) {
  %w = amp.load @w : tensor<4x3xf32>
  %logits = amp.matmul %x, %w : tensor<#x4xf32>, tensor<4x3xf32> -> tensor<#x3xf32>
  %losses = amp.cross_entropy %logits, %labels : tensor<#x3xf32>, tensor<#xi64> -> tensor<#xf32>
  %loss = amp.reduce sum %losses [0] : tensor<#xf32> -> tensor<f32>
  %seen = amp.load @seen : tensor<i64>
  %rows = arith.constant dense<#> : tensor<i64>
  %next = arith.addi %seen, %rows : tensor<i64>
  amp.store @seen, %next : tensor<i64>
  return %loss, %logits : tensor<f32>, tensor<#x3xf32>
})";
  for (size_t at = 0; (at = text.find('#')) != std::string::npos;)
    text.replace(at, 1, std::to_string(rows));
  return text;
}

inline Weights someWeights(int seed) {
  Weights weights;
  ampc_random_uniform(seed, 0, 0, weights.data(), weights.size());
  return weights;
}

inline bool isClose(std::span<const float> found,
                    std::span<const float> expected, float tolerance) {
  return std::ranges::equal(found, expected, [&](float a, float b) {
    return std::abs(a - b) <= tolerance;
  });
}

inline Weights readWeights(const TrainerHandle &trainer) {
  Weights weights;
  check(ampc_trainer_read(trainer.get(), "w", &weights, sizeof(weights)));
  return weights;
}

inline void writeWeights(const TrainerHandle &trainer, const Weights &weights) {
  check(ampc_trainer_write(trainer.get(), "w", &weights, sizeof(weights)));
}

struct Batch {
  Batch(int64_t rows, int seed)
      : rows(rows), x(rows * kFeatures), logits(rows * kClasses), labels(rows) {
    ampc_random_uniform(seed, 0, 1, x.data(), x.size());
    for (int64_t i = 0; i < rows; ++i)
      labels[i] = (i * i + seed) % kClasses;
  }

  /// Queues a step, which fills `loss` and `logits`.
  ampc_error *queue(const TrainerHandle &trainer, const ampc_program *program) {
    int64_t xShape[] = {rows, kFeatures}, logitsShape[] = {rows, kClasses};
    ampc_tensor inputs[] = {{x.data(), AMPC_F32, 2, xShape},
                            {labels.data(), AMPC_I64, 1, &rows}};
    ampc_tensor outputs[] = {{&loss, AMPC_F32, 0, nullptr},
                             {logits.data(), AMPC_F32, 2, logitsShape}};
    return ampc_trainer_step(trainer.get(), program, inputs, 2, outputs, 2);
  }

  ampc_verdict step(const TrainerHandle &trainer, const ampc_program *program) {
    check(queue(trainer, program));
    ampc_verdict status;
    check(ampc_trainer_verdict(trainer.get(), &status));
    return status;
  }

  std::vector<float> expectedLogits(const Weights &w) const {
    std::vector<float> expected(logits.size());
    for (int64_t i = 0; i < rows; ++i)
      for (int64_t f = 0; f < kFeatures; ++f)
        for (int64_t c = 0; c < kClasses; ++c)
          expected[i * kClasses + c] +=
              x[i * kFeatures + f] * w[f * kClasses + c];
    return expected;
  }

  /// Subtracts `rate` times the gradient at `w` from `next`.
  void descend(Weights w, float rate, Weights &next) const {
    std::vector<float> scores = expectedLogits(w);
    for (int64_t i = 0; i < rows; ++i) {
      double total = 0;
      for (int64_t c = 0; c < kClasses; ++c)
        total += std::exp(scores[i * kClasses + c]);
      for (int64_t c = 0; c < kClasses; ++c) {
        double error =
            std::exp(scores[i * kClasses + c]) / total - (c == labels[i]);
        for (int64_t f = 0; f < kFeatures; ++f)
          next[f * kClasses + c] -= rate * error * x[i * kFeatures + f];
      }
    }
  }

  int64_t rows;
  std::vector<float> x, logits;
  std::vector<int64_t> labels;
  float loss = 0;
};

#endif // AMPC_TEST_CAPI_LINEAR_H
