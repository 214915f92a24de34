// Float ops whose upstream lowering would call a library or leave poison.

#include "Common/Term.h"
#include "Common/ToLLVM.h"
#include "ampc/Dialect/IR/Ops.h"
#include "mlir/Conversion/LLVMCommon/Pattern.h"

using namespace mlir;

namespace ampc::codegen {
namespace {

bool isNarrowFloat(Type type) {
  Type element = getElementTypeOrSelf(type);
  return element.isF16() || element.isBF16() || isFp8(element);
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
  Type bits =
      builder.getIntegerType(getElementTypeOrSelf(op).getIntOrFloatBitWidth());
  if (auto lanes = dyn_cast<DenseElementsAttr>(op.getValue()))
    return LLVM::ConstantOp::create(builder, lanes.bitcast(bits));
  APFloat number = cast<FloatAttr>(op.getValue()).getValue();
  return LLVM::ConstantOp::create(builder, bits, number.bitcastToAPInt());
}

/// E5M2 is the high half of an f16. E4M3 has one bit less of exponent, which
/// makes the f16 with its bits 256 times too small.
Term widenFp8(Term byte, Type format) {
  CodeBuilder &builder = byte.builder();
  auto fromHalf = [&](Term bits) -> Term {
    Value half = LLVM::BitcastOp::create(
        builder, Term::shaped(builder.getF16Type(), bits.width()), bits);
    return {
        builder,
        LLVM::FPExtOp::create(
            builder, Term::shaped(builder.getF32Type(), bits.width()), half)};
  };
  Term bits = byte.convert<arith::ExtSIOp>(builder.getI16Type());
  if (isa<Float8E5M2Type>(format))
    return fromHalf(bits << 8);
  constexpr int64_t kNaN = 0x7f, kTopOfExponent = 0x4000;
  return (fromHalf((bits << 7) & ~kTopOfExponent) * 256.0)
      .unless((bits & kNaN).equals(kNaN), double(NAN));
}

/// To the nearest, with ties to even. It saturates, as a card's conversion
/// does.
Term roundToFp8(Term wide, FloatType format) {
  const llvm::fltSemantics &semantics = format.getFloatSemantics();
  int fractionBits = int(APFloat::semanticsPrecision(semantics)) - 1;
  int leastExponent = APFloat::semanticsMinExponent(semantics);
  int dropped = 23 - fractionBits;
  double largest = APFloat::getLargest(semantics).convertToDouble();

  Term size = (wide.reinterpret() & 0x7fffffff).reinterpret();
  size = size.unless(size > largest, largest);
  Term bits = size.reinterpret();
  Term normal =
      ((bits + ((bits >> dropped) & 1) + ((1 << (dropped - 1)) - 1)) >>
       dropped) -
      ((126 + leastExponent) << fractionBits);
  // The last place of this f32 is the spacing of the subnormal numbers.
  Term shifter = size.like(std::ldexp(1.0, leastExponent + dropped));
  Term subnormal = (size + shifter).reinterpret() - shifter.reinterpret();
  Term code = normal.unless(size < std::ldexp(1.0, leastExponent), subnormal) |
              ((wide.reinterpret() >> 24) & 0x80);
  return code.unless(wide.differs(wide), 0x7f)
      .convert<arith::TruncIOp>(wide.builder().getI8Type());
}

Value lowerWidening(arith::ExtFOp op, ValueRange operands,
                    CodeBuilder &builder) {
  Type narrow = op.getIn().getType();
  if (!isNarrowFloat(narrow))
    return {};
  Term bits(builder, operands[0]);
  if (Type format = getElementTypeOrSelf(narrow); isFp8(format))
    return widenFp8(bits, format);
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
  if (Type format = getElementTypeOrSelf(op); isFp8(format))
    return roundToFp8(wide, cast<FloatType>(format));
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
