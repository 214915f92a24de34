#include "DropoutMask.h"
#include "Gemm.h"
#include "ampc/ABI/Random.h"

namespace ampc::runtime::cuda {

static constexpr const char *kPtx =
#include "DropoutMaskKernel.ptx.inc"
    ;

DropoutMask::DropoutMask(Card &card, const Attention &attention,
                         const AttentionProblem &problem)
    : attention(attention),
      layout(problem.layouts.at(AttentionProblem::DropoutMask)) {
  CudaKernel kernel;
  kernel.name = "dropoutMask";
  kernel.ptx = kPtx;
  module = card.getModule(kernel);
  driver().cuModuleGetFunction(&function, module.get(), kernel.name.c_str());
}

size_t DropoutMask::bytes() const {
  size_t exact =
      (layout.sizes[0] * layout.strides[0] + random::kGroupSize - 1) *
      byteWidth(layout.type);
  return roundUp(exact, kArenaAlignment);
}

std::byte *DropoutMask::queue(AttentionCall::Slice slice,
                              const Frame &frame) const {
  constexpr uint32_t kThreads = 256, kPiecesInBlock = 8 * kThreads;
  constexpr uint32_t kOneInF16 = 0x3C00, kOneInBf16 = 0x3F80;
  uint64_t mask = onDevice(frame.workspace);
  uint64_t key = onDevice(frame[*attention.randomKey]);
  // A slice is whole sequences or a part of one, so its scores are consecutive.
  uint64_t first = (slice.firstSequence * attention.heads + slice.firstHead) *
                   attention.queries * attention.keys;
  auto pieces = uint32_t(bytes() / kOperandAlignment);
  uint64_t firstGroup = first / random::kGroupSize;
  uint32_t least = random::leastKept(attention.dropout);
  uint32_t one = layout.type == AMPC_F16 ? kOneInF16 : kOneInBf16;
  void *parameters[] = {&mask, &key, &firstGroup, &pieces, &least, &one};
  driver().cuLaunchKernel(function,
                          (pieces + kPiecesInBlock - 1) / kPiecesInBlock, 1U,
                          1U, kThreads, 1U, 1U,
                          /*sharedMemBytes=*/0U, frame.stream, parameters,
                          /*extra=*/nullptr);
  return frame.workspace + first % random::kGroupSize * byteWidth(layout.type);
}

} // namespace ampc::runtime::cuda
