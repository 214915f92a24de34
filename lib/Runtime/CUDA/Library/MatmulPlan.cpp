#include "MatmulPlan.h"
#include "ampc/Runtime/Backend.h"

#include <algorithm>
#include <limits>

namespace ampc::runtime::cuda {

/// Sets an attribute. cuBLASLt insists on the exact size of `Value`.
template <typename Value, typename Setter, typename Descriptor, typename Name>
static void set(const Setter &setter, const Descriptor &descriptor, Name name,
                std::type_identity_t<Value> value) {
  setter(descriptor.get(), name, &value, sizeof(value));
}

static Owned<cublasLtMatmulDesc_t> createOperation(const Gemm &gemm) {
  // COMPUTE_32F sums in f32, and never rounds f32 operands to TF32.
  cublasLtMatmulDesc_t created = nullptr;
  blas().cublasLtMatmulDescCreate(&created, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  auto operation = ownDescriptor(created, blas().cublasLtMatmulDescDestroy);
  const auto &setter = blas().cublasLtMatmulDescSetAttribute;
  set<int32_t>(setter, operation, CUBLASLT_MATMUL_DESC_TRANSA,
               gemm.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set<int32_t>(setter, operation, CUBLASLT_MATMUL_DESC_TRANSB,
               gemm.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (gemm.hasEpilogue())
    set<uint32_t>(setter, operation, CUBLASLT_MATMUL_DESC_EPILOGUE,
                  !gemm.beforeGeluAlignment ? CUBLASLT_EPILOGUE_BIAS
                  : gemm.biasAlignment      ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS
                                            : CUBLASLT_EPILOGUE_GELU_AUX);
  if (gemm.beforeGeluAlignment)
    set<int64_t>(setter, operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD,
                 gemm.d.leadingDimension);
  return operation;
}

static Owned<cublasLtMatrixLayout_t> createLayout(const ColumnMajor &matrix,
                                                  int32_t batch) {
  cublasLtMatrixLayout_t created = nullptr;
  blas().cublasLtMatrixLayoutCreate(&created, matrix.type, matrix.rows,
                                    matrix.columns, matrix.leadingDimension);
  auto layout = ownDescriptor(created, blas().cublasLtMatrixLayoutDestroy);
  if (batch > 1) {
    const auto &setter = blas().cublasLtMatrixLayoutSetAttribute;
    set<int32_t>(setter, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch);
    set<int64_t>(setter, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                 matrix.batchStride);
  }
  return layout;
}

static Owned<cublasLtMatmulPreference_t>
createPreference(const Context &context, const Gemm &gemm) {
  cublasLtMatmulPreference_t created = nullptr;
  blas().cublasLtMatmulPreferenceCreate(&created);
  auto preference =
      ownDescriptor(created, blas().cublasLtMatmulPreferenceDestroy);
  const auto &setter = blas().cublasLtMatmulPreferenceSetAttribute;
  // The sizes that NVIDIA recommends for Hopper and for earlier cards.
  uint64_t mebibytes = context.capability >= 90 ? 32 : 4;
  set<uint64_t>(setter, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                mebibytes << 20);
  // The other schemes add partial sums in the output's type.
  set<uint32_t>(setter, preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  for (auto [name, matrix] :
       {std::pair{CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, gemm.a},
        std::pair{CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, gemm.b},
        std::pair{CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, gemm.d},
        std::pair{CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, gemm.d}})
    set<uint32_t>(setter, preference, name, matrix.alignment);
  return preference;
}

static int32_t getConfiguration(const cublasLtMatmulAlgo_t &algorithm,
                                cublasLtMatmulAlgoConfigAttributes_t name) {
  int32_t value = 0;
  size_t written = 0;
  blas().cublasLtMatmulAlgoConfigGetAttribute(&algorithm, name, &value,
                                              sizeof(value), &written);
  return value;
}

/// From cuBLAS 12.6.3 to CUDA 13.4, algorithm 66 may give wrong results on
/// sm_90 if its splits do not divide the depth (NVIDIA's issue 6580689).
static bool splitsUnevenly(const cublasLtMatmulAlgo_t &algorithm,
                           int64_t depth) {
  constexpr int32_t kFaultyAlgorithm = 66;
  if (getConfiguration(algorithm, CUBLASLT_ALGO_CONFIG_ID) != kFaultyAlgorithm)
    return false;
  int32_t splits = getConfiguration(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM);
  return splits > 1 && depth % splits != 0;
}

void MatmulPlan::setEpilogueOperands(uintptr_t bias, uintptr_t beforeGelu) {
  const auto &setter = blas().cublasLtMatmulDescSetAttribute;
  if (gemm.biasAlignment)
    set<uintptr_t>(setter, operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  if (gemm.beforeGeluAlignment)
    set<uintptr_t>(setter, operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER,
                   beforeGelu);
}

void MatmulPlan::setScales(uintptr_t a, uintptr_t b) {
  const auto &setter = blas().cublasLtMatmulDescSetAttribute;
  if (gemm.aScaleAlignment)
    set<uintptr_t>(setter, operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, a);
  if (gemm.bScaleAlignment)
    set<uintptr_t>(setter, operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, b);
}

bool MatmulPlan::choose(int64_t batch) {
  if (batch > std::numeric_limits<int32_t>::max())
    return false;
  layoutA = createLayout(gemm.a, int32_t(batch));
  layoutB = createLayout(gemm.b, int32_t(batch));
  layoutD = createLayout(gemm.d, int32_t(batch));

  std::array<cublasLtMatmulHeuristicResult_t, 8> results{};
  int count = 0;
  const auto &query = blas().cublasLtMatmulAlgoGetHeuristic;
  cublasStatus_t status = query.unchecked(
      library, operation.get(), layoutA.get(), layoutB.get(), layoutD.get(),
      layoutD.get(), createPreference(context, gemm).get(), results.size(),
      results.data(), &count);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED)
    return false;
  check(status, query.name);

  auto offered = std::span(results).first(count);
  auto best = std::ranges::find_if(offered, [&](const auto &result) {
    return result.state == CUBLAS_STATUS_SUCCESS &&
           !splitsUnevenly(result.algo, depth());
  });
  if (best == offered.end())
    return false;
  choice = *best;
  batchPerCall = batch;
  return true;
}

std::string MatmulPlan::describeRefusal() const {
  std::string depth = std::to_string(this->depth());
  return "cuBLASLt has no algorithm on " + context.name + " for a " +
         std::to_string(gemm.d.columns) + "x" + depth + " by " + depth + "x" +
         std::to_string(gemm.d.rows) + " matrix product";
}

std::optional<std::string> MatmulPlan::describeFallback() const {
  if (batchPerCall < gemm.batch)
    return describeRefusal() + " in a batch. So it runs a matrix at a time";
  if (!choice)
    return describeRefusal() + " to recommend. So it runs with no workspace";
  return std::nullopt;
}

MatmulPlan::MatmulPlan(const Context &context, cublasLtHandle_t library,
                       const Gemm &gemm)
    : context(context), library(library), gemm(gemm),
      operation(createOperation(gemm)) {
  // cuBLASLt's heuristics take the alignment of the epilogue's operands from
  // their addresses, which are not known yet. So each gets its alignment as a
  // stand-in address.
  setEpilogueOperands(gemm.biasAlignment, gemm.beforeGeluAlignment);
  setScales(gemm.aScaleAlignment, gemm.bScaleAlignment);
  // A batch that is refused whole may still run a matrix at a time.
  if (choose(gemm.batch) || (gemm.batch > 1 && choose(1)))
    return;
  if (gemm.hasEpilogue())
    throw Refusal(describeRefusal() + " with an epilogue", FusedCall::Epilogue);
}

void MatmulPlan::queue(const Operands &operands, std::byte *workspace,
                       CUstream stream) {
  static constexpr float kOne = 1, kZero = 0;
  setEpilogueOperands(onDevice(operands.bias), onDevice(operands.beforeGelu));
  setScales(onDevice(operands.aScale), onDevice(operands.bScale));
  const auto &multiply = blas().cublasLtMatmul;
  for (int64_t first = 0; first < gemm.batch; first += batchPerCall) {
    auto skip = [&](const ColumnMajor &matrix) {
      return first * matrix.batchBytes();
    };
    std::byte *out = operands.d + skip(gemm.d);
    cublasStatus_t status = multiply.unchecked(
        library, operation.get(), &kOne, operands.a + skip(gemm.a),
        layoutA.get(), operands.b + skip(gemm.b), layoutB.get(),
        gemm.accumulates ? &kOne : &kZero, out, layoutD.get(), out,
        layoutD.get(), choice ? &choice->algo : nullptr,
        workspaceBytes() ? workspace : nullptr, workspaceBytes(), stream);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED)
      throw Error(describeRefusal());
    check(status, multiply.name);
  }
}

} // namespace ampc::runtime::cuda
