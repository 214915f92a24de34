// Like the real setters, these check only a value's size. Its meaning is
// checked where it is used.

#include "Descriptors.h"

#include <cstring>

using namespace sim;
using namespace sim::blas;

namespace {

struct Refusal {
  const char *problem;
  cublasStatus_t status;
};

} // namespace

void blas::require(bool condition, const char *problem, cublasStatus_t status) {
  if (!condition)
    throw Refusal{problem, status};
}

cublasStatus_t blas::call(const char *name, const std::function<void()> &body) {
  if (int status = countCall(name, CUBLAS_STATUS_INTERNAL_ERROR))
    return cublasStatus_t(status);
  try {
    body();
  } catch (const Refusal &refusal) {
    explain(std::string(name) + ": " + refusal.problem);
    return refusal.status;
  }
  return CUBLAS_STATUS_SUCCESS;
}

template <typename Object, typename Handle>
static cublasStatus_t destroy(Handle handle) {
  dispose<Object>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

namespace {

/// The arguments of a setter.
struct Attribute {
  int name;
  const void *value;
  size_t bytes;

  template <typename Field>
  bool assign(int fieldName, Field &field) const {
    if (name != fieldName)
      return false;
    require(bytes == sizeof(Field), "the value has the wrong size");
    std::memcpy(static_cast<void *>(&field), value, bytes);
    return true;
  }
};

} // namespace

static void requireKnown(bool known) {
  require(known, "the attribute is not simulated", CUBLAS_STATUS_NOT_SUPPORTED);
}

const char *cublasLtGetStatusString(cublasStatus_t) {
  return lastMessage().empty() ? "simulated failure" : lastMessage().c_str();
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
  return call(__func__, [&] {
    require(currentDevice() >= 0, "no context is current",
            CUBLAS_STATUS_NOT_INITIALIZED);
    create(handle, Library{currentDevice()});
  });
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  return destroy<Library>(handle);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout,
                                          cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
  return call(__func__, [&] {
    create(layout, Layout{type, int64_t(rows), int64_t(columns), leading});
  });
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy<Layout>(layout);
}

cublasStatus_t
cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                 cublasLtMatrixLayoutAttribute_t name,
                                 const void *value, size_t bytes) {
  auto &layout = as<Layout>(handle);
  Attribute given{name, value, bytes};
  return call(__func__, [&] {
    requireKnown(
        given.assign(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, layout.batch) ||
        given.assign(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                     layout.batchStride));
  });
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *operation,
                                        cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  return call(__func__, [&] {
    require(compute == CUBLAS_COMPUTE_32F && scale == CUDA_R_32F,
            "only f32 sums are simulated", CUBLAS_STATUS_NOT_SUPPORTED);
    create(operation, Operation{});
  });
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return destroy<Operation>(operation);
}

cublasStatus_t
cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                               cublasLtMatmulDescAttributes_t name,
                               const void *value, size_t bytes) {
  auto &operation = as<Operation>(handle);
  Attribute given{name, value, bytes};
  return call(__func__, [&] {
    requireKnown(
        given.assign(CUBLASLT_MATMUL_DESC_TRANSA, operation.transposeA) ||
        given.assign(CUBLASLT_MATMUL_DESC_TRANSB, operation.transposeB) ||
        given.assign(CUBLASLT_MATMUL_DESC_EPILOGUE, operation.epilogue) ||
        given.assign(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, operation.scaleA) ||
        given.assign(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, operation.scaleB) ||
        given.assign(CUBLASLT_MATMUL_DESC_BIAS_POINTER, operation.bias) ||
        given.assign(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER,
                     operation.auxiliary) ||
        given.assign(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD,
                     operation.auxiliaryLeading));
  });
}

cublasStatus_t
cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *preference) {
  return call(__func__, [&] { create(preference, Preference{}); });
}

cublasStatus_t
cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy<Preference>(preference);
}

cublasStatus_t
cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                     cublasLtMatmulPreferenceAttributes_t name,
                                     const void *value, size_t bytes) {
  auto &preference = as<Preference>(handle);
  Attribute given{name, value, bytes};
  return call(__func__, [&] {
    bool known = given.assign(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                              preference.workspace) ||
                 given.assign(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                              preference.reductions);
    for (int i = 0; i < 4; ++i)
      known |= given.assign(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i,
                            preference.alignments[i]);
    requireKnown(known);
  });
}
