// Builds the two library calls of an attention with the same settings.

#ifndef AMPC_LIB_TRANSFORMS_LEGALIZE_ATTENTION_FLASHCALLS_H
#define AMPC_LIB_TRANSFORMS_LEGALIZE_ATTENTION_FLASHCALLS_H

#include "Lowering.h"

namespace ampc {

struct FlashOperands {
  mlir::Value query, key, value, mask, lengths = {};
  bool hasFlatRows = false;
};

inline FlashAttentionOp callForward(const Attention &attention,
                                    const FlashOperands &operands,
                                    int64_t statisticsOfRow) {
  TensorBuilder &b = attention.query.getBuilder();
  Shape out(shapeOf(operands.query)), statistics = attention.scores();
  out.back() = shapeOf(operands.value).back();
  statistics.back() = statisticsOfRow;
  const Band &band = attention.mask.band;
  auto bound = [&](std::optional<int64_t> reach) {
    return reach ? b.getI64IntegerAttr(*reach) : mlir::IntegerAttr();
  };
  return FlashAttentionOp::create(
      b, mlir::RankedTensorType::get(out, attention.resultElement),
      mlir::RankedTensorType::get(statistics, b.getF32Type()), operands.query,
      operands.key, operands.value, operands.mask, operands.lengths,
      attention.randomKey, llvm::APFloat(attention.scale), band.isCausal(),
      llvm::APFloat(attention.softCap), llvm::APFloat(attention.dropout),
      bound(band.back), bound(band.isCausal() ? std::nullopt : band.ahead),
      operands.hasFlatRows);
}

inline FlashAttentionGradOp callBackward(FlashAttentionOp forward,
                                         mlir::TypeRange gradients,
                                         mlir::Value key, mlir::Value out,
                                         mlir::Value statistics,
                                         Tensor outGradient) {
  return FlashAttentionGradOp::create(
      outGradient.getBuilder(), gradients, forward.getQuery(), key,
      forward.getValue(), out, statistics, outGradient, forward.getMask(),
      forward.getLengths(), forward.getRandomKey(), forward.getScaleAttr(),
      forward.getCausalAttr(), forward.getSoftCapAttr(),
      forward.getDropoutAttr(), forward.getLookbackAttr(),
      forward.getLookaheadAttr(), forward.getFlatRowsAttr());
}

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_LEGALIZE_ATTENTION_FLASHCALLS_H
