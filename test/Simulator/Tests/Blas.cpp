// cuBLASLt against products worked out by hand, and each of its limits.

#include "Blas/Descriptors.h"
#include "Check.h"

#include <cmath>
#include <utility>

using namespace sim::blas;

static void *floats(const std::vector<float> &values) {
  return peek<void>(upload(values));
}

namespace {

/// By default [1 3; 2 4] times [5; 6], with a gap after each column of A.
struct Call {
  int run();
  float result(int index) const { return static_cast<float *>(dataD)[index]; }

  Operation operation;
  Preference preference{.reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE};
  Layout a{CUDA_R_32F, 2, 2, 3}, b{CUDA_R_32F, 2, 1, 2}, d = b;
  void *dataA = floats({1, 2, NAN, 3, 4}), *dataB = floats({5, 6, 7, 8});
  void *dataD = peek<void>(allocate(16));
  void *workspace = nullptr;
  size_t workspaceBytes = 0;
};

} // namespace

int Call::run() {
  cublasLtHandle_t library = nullptr;
  check(!cublasLtCreate(&library));
  auto *description = reinterpret_cast<cublasLtMatmulDesc_t>(&operation);
  auto handle = [](Layout &layout) {
    return reinterpret_cast<cublasLtMatrixLayout_t>(&layout);
  };
  cublasLtMatmulHeuristicResult_t choice;
  int count = 0;
  float one = 1, zero = 0;
  if (int status = cublasLtMatmulAlgoGetHeuristic(
          library, description, handle(a), handle(b), handle(d), handle(d),
          reinterpret_cast<cublasLtMatmulPreference_t>(&preference), 1, &choice,
          &count))
    return status;
  if (int status = cublasLtMatmul(
          library, description, &one, dataA, handle(a), dataB, handle(b), &zero,
          dataD, handle(d), dataD, handle(d), count ? &choice.algo : nullptr,
          workspace, workspaceBytes, nullptr))
    return status;
  return cuCtxSynchronize();
}

static void testProducts() {
  Call plain;
  check(!plain.run() && plain.result(0) == 23 && plain.result(1) == 34);

  Call transposed{.operation = {CUBLAS_OP_T, CUBLAS_OP_T},
                  .b = {CUDA_R_32F, 1, 2, 2},
                  .d = {CUDA_R_32F, 2, 1, 2}};
  check(!transposed.run());
  check(transposed.result(0) == 19 && transposed.result(1) == 43);

  Call batched{.a = {CUDA_R_32F, 2, 2, 3, 2, 0},
               .b = {CUDA_R_32F, 2, 1, 2, 2, 2}};
  check(!batched.run() && batched.result(2) == 31 && batched.result(3) == 46);

  auto *before = peek<float>(allocate(8));
  Call fused{.operation = {.epilogue = CUBLASLT_EPILOGUE_GELU_AUX_BIAS,
                           .bias = floats({-22, -35}),
                           .auxiliary = before,
                           .auxiliaryLeading = 8}};
  check(!fused.run() && before[0] == 1 && before[1] == -1);
  // The erf form would give 0.841345.
  check(std::abs(fused.result(0) - 0.841192) < 1e-6);
  check(std::abs(fused.result(1) + 0.158808) < 1e-6);
}

static void testLimits() {
  checkFails(Call{.a = {CUDA_R_32F, 2, 2, 1}}.run(), "leading dimension");
  checkFails(Call{.a = {CUDA_R_32F, 2, 2, 4}}.run(), "within one allocation");
  checkFails(Call{.a = {CUDA_R_16F, 2, 2, 2}}.run(), "these types");
  checkFails(Call{.a = {CUDA_R_32F, 2, 2, 3, 2}}.run(), "batch counts");
  checkFails(Call{.operation = {.transposeB = CUBLAS_OP_T}}.run(), "shapes");
  checkFails(Call{.operation = {.epilogue = 9999}}.run(), "epilogue");
  checkFails(Call{.operation = {.epilogue = CUBLASLT_EPILOGUE_BIAS}}.run(),
             "within one allocation");
  checkFails(Call{.operation = {.epilogue = CUBLASLT_EPILOGUE_GELU_AUX,
                                .auxiliaryLeading = 7}}
                 .run(),
             "multiple of 8");
  checkFails(Call{.dataB = peek<void>(allocate(8))}.run(), "unwritten");

  Call shifted;
  shifted.dataB = static_cast<float *>(shifted.dataB) + 1;
  checkFails(shifted.run(), "less aligned");
  shifted.preference.alignments[1] = 4;
  check(!shifted.run() && shifted.result(0) == 27);

  Call inPlace;
  inPlace.dataD = inPlace.dataB;
  checkFails(inPlace.run(), "overlaps");

  Call roomy{.preference = {.workspace = 1 << 20}};
  checkFails(roomy.run(), "workspace is too small");
  roomy.workspaceBytes = 1024;
  roomy.workspace = peek<void>(allocate(2048) + 16);
  checkFails(roomy.run(), "aligned to 256");
}

/// Each byte is 1.5 in E4M3 and 1 in E5M2.
static Call fp8Call() {
  auto filled = [](size_t bytes) {
    return peek<void>(upload(std::vector<uint8_t>(bytes, 0x3c)));
  };
  return {.operation = {.transposeA = CUBLAS_OP_T, .scaleA = floats({0.5, 0})},
          .a = {CUDA_R_8F_E4M3, 16, 4, 16},
          .b = {CUDA_R_8F_E5M2, 16, 1, 16},
          .d = {CUDA_R_32F, 4, 1, 4},
          .dataA = filled(128),
          .dataB = filled(32)};
}

static void testFp8() {
  auto failsWith = [](auto change, const char *message) {
    Call call = fp8Call();
    change(call);
    checkFails(call.run(), message);
  };
  int64_t capability = std::exchange(sim::variable("capability"), 86);
  failsWith([](Call &) {}, "sm_89");
  sim::variable("capability") = 89;
  Call plain = fp8Call();
  check(!plain.run() && plain.result(3) == 12);

  failsWith([](Call &call) { call.a.type = CUDA_R_8F_E5M2; }, "these types");
  failsWith([](Call &call) { call.a.rows = call.b.rows = 8; },
            "multiples of 16");
  failsWith([](Call &call) { call.a.leading = 24; }, "multiples of 16");
  failsWith([](Call &call) { call.d.type = CUDA_R_16BF; }, "multiples of 16");
  failsWith(
      [](Call &call) {
        call.operation.transposeB = CUBLAS_OP_T;
        call.b = {CUDA_R_8F_E5M2, 1, 16, 1};
      },
      "must be transposed");
  failsWith(
      [](Call &call) {
        call.operation.scaleA =
            static_cast<const float *>(call.operation.scaleA) + 1;
      },
      "a scale must be aligned");
  failsWith(
      [](Call &call) {
        call.dataB = static_cast<char *>(call.dataB) + 8;
        call.preference.alignments[1] = 8;
      },
      "every operand must be aligned");
  checkFails(Call{.operation = {.scaleA = floats({1})}}.run(), "only FP8");
  sim::variable("capability") = capability;
}

void testBlas() {
  testFp8();
  testProducts();
  testLimits();
}
