// Float ops whose upstream lowering would call a library or leave poison.

#include "Common/Term.h"
#include "Common/ToLLVM.h"
#include "mlir/Conversion/LLVMCommon/Pattern.h"

using namespace mlir;

namespace ampc::codegen {
namespace {

bool isNarrowFloat(Type type) {
  Type element = getElementTypeOrSelf(type);
  return element.isF16() || element.isBF16();
}

/// Replaces an op with what a function makes of its converted operands, unless
/// that is null.
template <typename Op>
struct Lowering : ConvertOpToLLVMPattern<Op> {
  using Emit = std::function<Value(Op, ValueRange, CodeBuilder &)>;

  Lowering(const LLVMTypeConverter &converter, Emit emit)
      : ConvertOpToLLVMPattern<Op>(converter, /*benefit=*/2),
        emit(std::move(emit)) {}

  LogicalResult
  matchAndRewrite(Op op, typename Op::Adaptor adaptor,
                  ConversionPatternRewriter &rewriter) const override {
    CodeBuilder builder(op.getLoc(), rewriter);
    Value replacement = emit(op, adaptor.getOperands(), builder);
    if (replacement)
      rewriter.replaceOp(op, replacement);
    return success(replacement != nullptr);
  }

  Emit emit;
};

Value lowerConstant(arith::ConstantOp op, ValueRange, CodeBuilder &builder) {
  if (!isNarrowFloat(op.getType()))
    return {};
  Type bits = builder.getI16Type();
  if (auto lanes = dyn_cast<DenseElementsAttr>(op.getValue()))
    return LLVM::ConstantOp::create(builder, lanes.bitcast(bits));
  APFloat number = cast<FloatAttr>(op.getValue()).getValue();
  return LLVM::ConstantOp::create(builder, bits, number.bitcastToAPInt());
}

Value lowerWidening(arith::ExtFOp op, ValueRange operands,
                    CodeBuilder &builder) {
  Type narrow = op.getIn().getType();
  if (!isNarrowFloat(narrow))
    return {};
  Term bits(builder, operands[0]);
  if (getElementTypeOrSelf(narrow).isBF16())
    return (bits.convert<arith::ExtUIOp>(builder.getI32Type()) << 16)
        .reinterpret();
  Value number = LLVM::BitcastOp::create(builder, narrow, bits);
  return LLVM::FPExtOp::create(builder, op.getType(), number);
}

/// The high half of an f32, rounded to nearest even.
Term roundToBF16(Term wide) {
  constexpr int64_t quietBit = 1 << 22;
  Term bits = wide.reinterpret();
  Term rounded = bits + ((bits >> 16) & 1) + 0x7fff;
  // Rounding could carry a NaN into infinity or zero.
  return (rounded.unless(wide.differs(wide), bits | quietBit) >> 16)
      .convert<arith::TruncIOp>(wide.builder().getI16Type());
}

Value lowerNarrowing(arith::TruncFOp op, Term wide, int64_t nativeBF16Lanes) {
  if (!isNarrowFloat(op.getType()))
    return {};
  if (getElementTypeOrSelf(op.getType()).isBF16() &&
      wide.width() < nativeBF16Lanes)
    return roundToBF16(wide);
  CodeBuilder &builder = wide.builder();
  Value narrow = LLVM::FPTruncOp::create(builder, op.getType(), wide);
  return LLVM::BitcastOp::create(
      builder, Term::shaped(builder.getI16Type(), wide.width()), narrow);
}

/// LLVM's conversion gives poison for a number out of range, and a later clamp
/// would not remove that. So the result is frozen.
Value lowerToInteger(arith::FPToSIOp op, ValueRange operands,
                     CodeBuilder &builder) {
  Value integer = LLVM::FPToSIOp::create(builder, op.getType(), operands[0]);
  return LLVM::FreezeOp::create(builder, integer);
}

/// Unlike llvm.fma, this needs no library on a CPU without the instruction.
Value lowerMulAdd(math::FmaOp op, ValueRange operands, CodeBuilder &builder) {
  return LLVM::FMulAddOp::create(builder, operands[0], operands[1],
                                 operands[2]);
}

} // namespace

void populateFloatPatterns(const KernelTypeConverter &converter,
                           RewritePatternSet &patterns,
                           int64_t nativeBF16Lanes) {
  patterns.add<Lowering<arith::ConstantOp>>(converter, lowerConstant);
  patterns.add<Lowering<arith::ExtFOp>>(converter, lowerWidening);
  patterns.add<Lowering<arith::FPToSIOp>>(converter, lowerToInteger);
  patterns.add<Lowering<math::FmaOp>>(converter, lowerMulAdd);
  patterns.add<Lowering<arith::TruncFOp>>(
      converter,
      [=](arith::TruncFOp op, ValueRange wide, CodeBuilder &builder) {
        return lowerNarrowing(op, {builder, wide[0]}, nativeBF16Lanes);
      });
}

} // namespace ampc::codegen
