#include "Gemm.h"
#include "ampc/Runtime/Backend.h"

#include <numeric>

namespace ampc::runtime::cuda {

static cudaDataType convertType(ampc_type type) {
  return type == AMPC_F16    ? CUDA_R_16F
         : type == AMPC_BF16 ? CUDA_R_16BF
                             : CUDA_R_32F;
}

/// Products in FP8 have no batch.
int64_t ColumnMajor::batchBytes() const {
  return batchStride * (type == CUDA_R_32F ? 4 : 2);
}

/// The distance between `lines` runs of `length` adjacent elements, if the
/// strides describe such runs. The stride of a dimension of one means nothing.
static std::optional<int64_t> findLeadingDimension(int64_t lines,
                                                   int64_t lineStride,
                                                   int64_t length,
                                                   int64_t elementStride) {
  int64_t leading = lines == 1 ? length : lineStride;
  if (leading < length || (length > 1 && elementStride != 1))
    return std::nullopt;
  return leading;
}

static uint32_t alignmentOf(std::optional<Address> address) {
  if (!address)
    return 0;
  return std::gcd(address->base == 0 ? kArenaAlignment : kOperandAlignment,
                  address->offset);
}

/// Describes the transposes of a batch of `height` by `width` matrices.
static ColumnMajor transposeOf(const Strided<3> &operand, int64_t batch,
                               int64_t height, int64_t width) {
  auto [batchStride, rowStride, columnStride] = operand.strides;
  ColumnMajor stored;
  stored.type = convertType(operand.type);
  stored.batchStride = batch == 1 ? 0 : batchStride;

  auto rowMajor = findLeadingDimension(height, rowStride, width, columnStride);
  auto columnMajor =
      findLeadingDimension(width, columnStride, height, rowStride);
  if (!rowMajor && !columnMajor)
    throw Error("a matmul operand is neither row-major nor column-major");
  stored.transposed = !rowMajor;
  stored.rows = rowMajor ? width : height;
  stored.columns = rowMajor ? height : width;
  stored.leadingDimension = rowMajor ? *rowMajor : *columnMajor;

  stored.alignment =
      std::gcd(alignmentOf(operand.address), stored.batchBytes());
  return stored;
}

Gemm toGemm(const Matmul &matmul) {
  return {.batch = matmul.batch,
          .a = transposeOf(matmul.rhs, matmul.batch, matmul.k, matmul.n),
          .b = transposeOf(matmul.lhs, matmul.batch, matmul.m, matmul.k),
          .d = transposeOf(matmul.out, matmul.batch, matmul.m, matmul.n),
          .biasAlignment = alignmentOf(matmul.bias),
          .beforeGeluAlignment = alignmentOf(matmul.beforeGelu),
          .accumulates = matmul.accumulates};
}

Gemm toGemm(const ScaledMatmul &matmul) {
  auto describe = [&](const ScaledMatmul::Operand &operand, int64_t lines,
                      bool transposed) {
    return ColumnMajor{.type = operand.isE5M2 ? CUDA_R_8F_E5M2 : CUDA_R_8F_E4M3,
                       .rows = matmul.k,
                       .columns = lines,
                       .leadingDimension = matmul.k,
                       .transposed = transposed,
                       .alignment = alignmentOf(operand.address)};
  };
  Strided<3> out{matmul.out, matmul.outType, {0, matmul.n, 1}};
  return {.a = describe(matmul.rhs, matmul.n, /*transposed=*/true),
          .b = describe(matmul.lhs, matmul.m, /*transposed=*/false),
          .d = transposeOf(out, 1, matmul.m, matmul.n),
          .aScaleAlignment = alignmentOf(matmul.rhs.scale),
          .bScaleAlignment = alignmentOf(matmul.lhs.scale)};
}

} // namespace ampc::runtime::cuda
