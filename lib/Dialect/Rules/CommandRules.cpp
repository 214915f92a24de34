// What fusion and scheduling need to know of each command.

#include "ampc/Dialect/IR/Ops.h"

using namespace mlir;
using namespace ampc;
using enum OperandLayout::Strides;

OperandLayout MatmulOp::getOperandLayout(OpOperand &) { return {Matrices}; }
bool MatmulOp::mayBePostponed() { return true; }

OperandLayout LinearOp::getOperandLayout(OpOperand &operand) {
  return {&operand == &getBiasMutable() ? Dense : Matrices};
}
bool LinearOp::mayBePostponed() { return false; }

OperandLayout AddProductOp::getOperandLayout(OpOperand &operand) {
  return {&operand == &getBaseMutable() ? Dense : Matrices};
}
bool AddProductOp::mayBePostponed() { return false; }

OperandLayout ScaledMatmulOp::getOperandLayout(OpOperand &) {
  return {Dense, /*alignment=*/16};
}
bool ScaledMatmulOp::mayBePostponed() { return true; }

template <typename FlashOp>
static OperandLayout layoutInAttention(FlashOp op, OpOperand &operand,
                                       Value outGradient) {
  bool isForCudnn = op.isForCudnn();
  int64_t alignment = isForCudnn ? 16 : 1;
  if (operand.getOperandNumber() < 3 || operand.get() == outGradient)
    return {isForCudnn ? AlignedRows : DenseRows, alignment};
  if (operand.get() == op.getMask() && !isForCudnn)
    return {Any};
  return {Dense, alignment};
}

OperandLayout FlashAttentionOp::getOperandLayout(OpOperand &operand) {
  return layoutInAttention(*this, operand, Value());
}
bool FlashAttentionOp::mayBePostponed() { return false; }

OperandLayout FlashAttentionGradOp::getOperandLayout(OpOperand &operand) {
  return layoutInAttention(*this, operand, getOutGradient());
}
bool FlashAttentionGradOp::mayBePostponed() { return false; }

OperandLayout ConvolutionOp::getOperandLayout(OpOperand &) {
  return {Dense, LoopOp::kAlignment};
}
bool ConvolutionOp::mayBePostponed() { return true; }

OperandLayout SortRowsOp::getOperandLayout(OpOperand &) { return {Dense}; }
bool SortRowsOp::mayBePostponed() { return false; }

OperandLayout LoopOp::getOperandLayout(OpOperand &) {
  return {Dense, kAlignment};
}
bool LoopOp::mayBePostponed() { return false; }

OperandLayout PublishOp::getOperandLayout(OpOperand &) { return {Dense}; }
bool PublishOp::mayBePostponed() { return false; }

OperandLayout StartSumOp::getOperandLayout(OpOperand &) { return {Dense}; }
bool StartSumOp::mayBePostponed() { return false; }

OperandLayout FinishSumOp::getOperandLayout(OpOperand &) { return {Dense}; }
bool FinishSumOp::mayBePostponed() { return false; }

OperandLayout StartExchangeOp::getOperandLayout(OpOperand &) { return {Dense}; }
bool StartExchangeOp::mayBePostponed() { return false; }

OperandLayout FinishExchangeOp::getOperandLayout(OpOperand &) {
  return {Dense};
}
bool FinishExchangeOp::mayBePostponed() { return false; }
