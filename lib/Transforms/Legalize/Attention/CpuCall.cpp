// Attention as calls of the CPU back end's own kernels.

#include "FlashCalls.h"

using namespace mlir;
using namespace ampc;

namespace {
class CpuCall final : public Lowering {
public:
  using Lowering::Lowering;

  Tensor forward() override {
    Value mask = attention.mask.rest;
    if (mask)
      mask = b(mask).broadcast(attention.scores());
    call = callForward(attention,
                       {attention.query, attention.key, attention.value, mask},
                       /*statisticsOfRow=*/2);
    return b(call.getOut());
  }

  Gradients backward(AttentionGradOp op) override {
    SmallVector<Type> types;
    for (unsigned operand : {0, 1, 2})
      types.push_back(typeOf(call.getOperand(operand))
                          .clone(elementOf(op.getResult(operand))));
    FlashAttentionGradOp gradients =
        callBackward(call, types, call.getKey(), call.getOut(),
                     call.getStatistics(), b(op.getOutGradient()));
    return {b(gradients.getQueryGradient()),
            b(gradients.getKeyGradient()),
            b(gradients.getValueGradient()),
            {}};
  }

private:
  FlashAttentionOp call;
};
} // namespace

std::unique_ptr<Lowering> ampc::lowerToCpuCall(const Attention &attention) {
  return std::make_unique<CpuCall>(attention);
}
