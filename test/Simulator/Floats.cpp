// Conversions are those of NVIDIA's headers, which share no code with ampc's.

#include "Floats.h"
#include "Memory.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

using namespace sim;

float sim::widenHalf(uint16_t bits) { return __half(__half_raw{bits}); }

float sim::widenBrain(uint16_t bits) {
  return __nv_bfloat16(__nv_bfloat16_raw{bits});
}

uint16_t sim::roundToHalf(double value) {
  return __half_raw(__double2half(value)).x;
}

uint16_t sim::roundToBrain(double value) {
  return __nv_bfloat16_raw(__double2bfloat16(value)).x;
}

uint16_t sim::fp8ToHalf(uint8_t bits, bool isE5M2) {
  return __nv_cvt_fp8_to_halfraw(bits, isE5M2 ? __NV_E5M2 : __NV_E4M3).x;
}

uint8_t sim::roundToFp8(float value, bool isE5M2) {
  return __nv_cvt_float_to_fp8(value, __NV_SATFINITE,
                               isE5M2 ? __NV_E5M2 : __NV_E4M3);
}

static std::byte *locate(cudaDataType type, const void *base, int64_t index) {
  if (addressOf(base) % widthOf(type))
    throw Fault("misaligned elements at " + hex(addressOf(base)),
                CUDA_ERROR_MISALIGNED_ADDRESS);
  return reinterpret_cast<std::byte *>(addressOf(base) + index * widthOf(type));
}

float sim::readElement(cudaDataType type, const void *base, int64_t index) {
  if (type == CUDA_R_32F) {
    float value = 0;
    read(&value, locate(type, base, index), sizeof(value));
    return value;
  }
  uint16_t bits = 0;
  read(&bits, locate(type, base, index), widthOf(type));
  if (isFp8(type))
    return widenHalf(fp8ToHalf(bits, type == CUDA_R_8F_E5M2));
  return type == CUDA_R_16F ? widenHalf(bits) : widenBrain(bits);
}

void sim::writeElement(cudaDataType type, void *base, int64_t index,
                       float value) {
  if (type == CUDA_R_32F)
    return write(locate(type, base, index), &value, sizeof(value));
  uint16_t bits = type == CUDA_R_16F ? roundToHalf(value) : roundToBrain(value);
  write(locate(type, base, index), &bits, sizeof(bits));
}
