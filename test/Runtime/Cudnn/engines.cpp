// Has the real cuDNN choose and compile kernels for the back end's graphs. It
// can without a card, from a description of one.

#include "../../CAPI/Support.h"
#include "../Convolutions.h"
#include "Commands.h"
#include "Library/CudnnPlan.h"
#include "ampc/Runtime/Backend.h"

#include <dlfcn.h>

using namespace ampc::runtime;
using namespace ampc::runtime::cuda;

extern "C" size_t countDistinctKernels();

static cudnnBackendDescriptor_t card;

static void describeCard(int capability) {
  bool hopper = capability == 90;
  std::string json =
      R"({"deviceName": "described", "cudaDeviceId": 0, "pciDeviceId": 0,
      "driverVer": 13000, "isTccDriver": 0, "supportCoopLaunch": 1,
      "warpSize": 32, "maxCtasPerSM": 32, "maxThreadsPerSM": 2048,
      "maxThreadsPerBlock": 1024, "maxBlockSize": [1024, 1024, 64],
      "maxGridSize": [2147483647, 65535, 65535], "regsPerBlock": 65536,
      "maxRegistersPerSM": 65536, "maxSharedMemoryPerBlock": 49152,
      "reservedSharedMemoryPerBlock": 1024, "totalGlobalMem": 85000000000,
      "l2CacheSize": 41943040, "smClockRateKHz": 1410000,
      "memClockRateKHz": 1593000, "memoryBusWidth": 5120, "deviceVer": )" +
      std::to_string(capability * 10) +
      (hopper ? R"(, "multiProcessorCount": 132,
                "maxSharedMemoryPerBlockOptin": 232448})"
              : R"(, "multiProcessorCount": 108,
                "maxSharedMemoryPerBlockOptin": 166912})");
  EXPECT(!cudnnBackendCreateDescriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR,
                                       &card));
  EXPECT(!cudnnBackendSetAttribute(card,
                                   CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
                                   CUDNN_TYPE_CHAR, json.size(), json.data()));
  EXPECT(!cudnnBackendFinalize(card));
}

/// Stands before the real function, to name the card in each query.
__attribute__((visibility("default"))) cudnnStatus_t
cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t kind,
                             cudnnBackendDescriptor_t *created) {
  auto *real = reinterpret_cast<decltype(&cudnnBackendCreateDescriptor)>(
      dlsym(RTLD_NEXT, __func__));
  cudnnStatus_t status = real(kind, created);
  if (status || kind != CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
    return status;
  return cudnnBackendSetAttribute(*created, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP,
                                  CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
                                  static_cast<const void *>(&card));
}

static void plan(const char *name, int capability, const Layer &layer) {
  std::printf("%s on sm_%d:", name, capability);
  describeCard(capability);
  try {
    for (const AttentionCall &call : {toAttentionCall(layer.backward.forward),
                                      toAttentionCall(layer.backward)})
      std::printf(
          " %zu MiB",
          CudnnPlan(nullptr, capability, call.problem).workspaceBytes() >> 20);
    std::puts("");
  } catch (const Refusal &refusal) {
    std::printf(" %s\n", refusal.what());
  }
  EXPECT(!cudnnBackendDestroyDescriptor(card));
}

static void plan(const char *name, int capability, ConvolutionShape shape,
                 ampc_type type = AMPC_BF16) {
  describeCard(capability);
  shape.type = shape.resultType = type;
  for (ampc::test::Direction direction : ampc::test::kDirections) {
    shape.direction = direction;
    try {
      CudnnPlan found(nullptr, capability, shape);
    } catch (const Error &error) {
      std::printf("%s: %s\n", name, error.what());
    }
  }
  EXPECT(!cudnnBackendDestroyDescriptor(card));
}

static void planConvolutions(int capability) {
  using ampc::test::axisOf, ampc::test::layerOf;
  auto square = [](ConvolutionAxis axis) { return std::vector{axis, axis}; };
  plan("stem", capability, layerOf(32, 4, 64, square(axisOf(224, 7, 2, 3))));
  plan("3x3", capability, layerOf(32, 64, 64, square(axisOf(56, 3, 1, 1))));
  plan("3x3 in f32", capability,
       layerOf(32, 64, 64, square(axisOf(56, 3, 1, 1))), AMPC_F32);
  plan("depthwise", capability,
       layerOf(32, 96, 96, square(axisOf(56, 3, 2, 1)), 96), AMPC_F16);
  plan("dilated", capability, layerOf(8, 256, 256, {axisOf(300, 3, 1, 4, 4)}));
  plan("volume", capability,
       layerOf(2, 16, 32, std::vector(3, axisOf(16, 3, 1, 1))));
  plan("odd groups", capability,
       layerOf(3, 6, 10, {axisOf(9, 2, 3), axisOf(8, 3, 1, 4, 2)}, 2));
  std::printf("convolutions on sm_%d\n", capability);
}

/// The forms that --amp-lower-attention gives to cuDNN.
static void planForms(int capability) {
  auto layer = [](int64_t length, bool causal, ampc_type type = AMPC_BF16) {
    return Layer({3, 4, length, length, 64, 64, /*groupSize=*/2}, type,
                 Arrangement::ByHead, causal);
  };
  constexpr std::array kByKey{true, false, false}, kByRow{true, false, true};
  plan("padding", capability,
       layer(192, false, AMPC_F16).withMask(AMPC_F32, kByKey).withLengths());
  plan("any mask", capability,
       layer(137, false).withMask(AMPC_BF16, kByRow).withLengths());
  plan("window", capability,
       layer(512, false)
           .withMask(AMPC_BF16, kByKey)
           .with(&Attention::lookback, 64)
           .with(&Attention::lookahead, 64));
  plan("learned bias", capability,
       layer(137, true)
           .withMask(AMPC_F32, {false, true, true})
           .with(&Attention::hasFlatRows, true)
           .withMaskGradient()
           .withDropout());
  plan("odd slices", capability,
       Layer({3, 3, 12001, 12001, 64, 64}, AMPC_BF16, Arrangement::Packed, true)
           .withMask(AMPC_BF16, kByKey)
           .withLengths()
           .withDropout());
  plan("soft cap", capability,
       layer(512, true)
           .with(&Attention::softCap, 50.F)
           .with(&Attention::lookback, 127));
  plan("soft cap and fill", capability,
       layer(192, false)
           .withMask(AMPC_F32, kByRow)
           .withLengths()
           .with(&Attention::softCap, 50.F)
           .with(&Attention::hasFlatRows, true));
}

/// NVRTC's cache serves a plan whose kernels have been compiled before.
static void planNewShapes(int capability) {
  size_t before = countDistinctKernels();
  for (auto [batch, length] : {std::pair(8, 321), {5, 383}})
    plan("causal, padding and dropout", capability,
         Layer({batch, 12, length, length, 64, 64}, AMPC_BF16,
               Arrangement::Packed, /*causal=*/true)
             .withMask(AMPC_BF16, {true, false, false})
             .withLengths()
             .withDropout());
  std::printf("two shapes on sm_%d: %zu kernels\n", capability,
              countDistinctKernels() - before);
}

int main() {
  using enum Arrangement;
  for (int capability : {80, 90}) {
    plan("GPT-2", capability,
         {{8, 12, 1024, 1024, 64, 64}, AMPC_BF16, Packed, /*causal=*/true});
    plan("odd sizes", capability, {{}, AMPC_F16, SharedHead, /*causal=*/false});
    plan("widest", capability,
         {{1, 1, 2, 2, 256, 256}, AMPC_BF16, ByHead, /*causal=*/true});
    plan("long", capability,
         {{1, 32, 32768, 32768, 128, 128}, AMPC_BF16, ByHead, /*causal=*/true});
    planNewShapes(capability);
    planForms(capability);
    planConvolutions(capability);
  }
}
