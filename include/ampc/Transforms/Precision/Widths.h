// How much of each matrix op stays f32.

#ifndef AMPC_TRANSFORMS_PRECISION_WIDTHS_H
#define AMPC_TRANSFORMS_PRECISION_WIDTHS_H

#include "ampc/Transforms/Passes.h"

namespace ampc {

/// Attribute of a product, from --amp-choose-precision: it gives logits, which
/// are "relative" if only softmaxes read them, and otherwise "absolute".
inline constexpr llvm::StringLiteral kLogits = "amp.logits",
                                     kRelativeLogits = "relative",
                                     kAbsoluteLogits = "absolute";

/// Gives a name, a width and a reason to each matrix op that has none.
void chooseWidths(mlir::ModuleOp module, const ChoosePrecisionOptions &options);

/// Empty for an op whose width is yet to be chosen.
std::optional<Width> widthOf(mlir::Operation *op);

/// Whether no pin, analysis or repair has widened the op.
bool isAsNarrowAsItsLevel(MatrixOp op);

/// Whether --amp-assign-precision will give the op 16-bit operands. One that
/// has them in the input is beyond its reach, and that of any repair.
inline bool willBeNarrowed(MatrixOp op) {
  return elementOf(op->getOperand(0)).isF32() && widthOf(op) != Width::Wide;
}

/// The operands that are narrowed together.
inline llvm::MutableArrayRef<mlir::OpOperand> matrixOperandsOf(MatrixOp op) {
  return op->getOpOperands().take_front(op.getNumMatrixOperands());
}

/// An operand as its op reads it: a recurrent layer's padding, which may hold
/// anything, becomes zeros.
mlir::Value withoutPadding(mlir::OpOperand &operand);

/// Whether the library writes only its operands' type, as cuDNN's convolutions
/// and attention do in every direction.
inline bool writesOperandType(mlir::Operation *op, Target target) {
  return target.isGPU() && llvm::isa<ConvolutionOp, AttentionOp>(op);
}

/// The module's `names::kSeedBoost`, or one.
double seedBoostOf(mlir::ModuleOp module);

/// The least magnitude that rounds to infinity.
double overflowLimitOf(mlir::FloatType type);

} // namespace ampc

#endif // AMPC_TRANSFORMS_PRECISION_WIDTHS_H
