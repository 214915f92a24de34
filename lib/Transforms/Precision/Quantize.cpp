#include "Quantize.h"

#include "ampc/Dialect/IR/Names.h"

#include <bit>

using namespace mlir;
using namespace ampc;

static constexpr int32_t kFractionMask = 0x7fffff, kExponentMask = 0x7f800000;

Fp8Operand::Fp8Operand(MatmulOp product, unsigned number)
    : stored(product->getOperand(number)), isTransposed(number == 1) {
  while (auto view = stored.getDefiningOp<TransposeOp>()) {
    isTransposed ^= view.getPermutation().front() == 1;
    stored = view.getSource();
  }
  auto gradient = product->getAttrOfType<IntegerAttr>(names::kFp8Gradient);
  MLIRContext *context = product.getContext();
  format = gradient && gradient.getInt() == number
               ? FloatType(Float8E5M2Type::get(context))
               : Float8E4M3FNType::get(context);
}

/// Turns the bits of f32 numbers into those of others.
static Tensor onBits(Tensor numbers, function_ref<Tensor(Tensor)> change) {
  TensorBuilder &b = numbers.getBuilder();
  Tensor bits =
      b.make<arith::BitcastOp>(typeOf(numbers).clone(b.getI32Type()), numbers);
  return b.make<arith::BitcastOp>(numbers.getType(), change(bits));
}

/// Of a power of two. It is exact, which a card's division need not be.
static Tensor reciprocalOf(Tensor scale) {
  return onBits(scale, [](Tensor bits) {
    return 2.0 * std::bit_cast<int32_t>(1.0F) - bits;
  });
}

Tensor ampc::rowScalesOf(Tensor matrix, FloatType format) {
  // Keeps a scale and its reciprocal normal numbers, for a row of zeros too.
  constexpr double kLeastMaximum = 0x1p-110;
  auto largest = std::bit_cast<int32_t>(
      APFloat::getLargest(format.getFloatSemantics()).convertToFloat());
  Tensor maxima =
      matrix.widened().apply<math::AbsFOp>().reduceRows(Combiner::Max);
  Tensor powers = onBits(maximum(maxima, kLeastMaximum), [&](Tensor bits) {
    // A fraction above that of the format's largest number carries.
    Tensor raised = (bits + double(~largest & kFractionMask)) & kExponentMask;
    return raised -
           double((largest & kExponentMask) - std::bit_cast<int32_t>(1.0F));
  });
  Tensor scales = select(isFinite(maxima), powers, NAN);
  scales.getDefiningOp()->setAttr(names::kStored,
                                  matrix.getBuilder().getUnitAttr());
  return scales;
}

Quantized ampc::quantize(Tensor matrix, Tensor scale, FloatType format) {
  return {(matrix.widened() * reciprocalOf(scale)).to(format), scale};
}

Quantized ampc::withOneScale(TensorBuilder &b, Quantized rows) {
  Tensor scale = b(rows.scale).reduceAll(Combiner::Max);
  Tensor shifted =
      b(rows.bytes).widened() * (b(rows.scale) * reciprocalOf(scale));
  return {shifted.to(elementOf(rows.bytes)), scale};
}
