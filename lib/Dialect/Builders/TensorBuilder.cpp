#include "ampc/Dialect/Builders/TensorBuilder.h"

#include "mlir/Dialect/Traits.h"

#include <limits>

using namespace mlir;

namespace ampc {

Tensor TensorBuilder::constant(RankedTensorType type, double number) {
  Type element = type.getElementType();
  Attribute value;
  if (isa<FloatType>(element))
    value = getFloatAttr(element, number);
  else
    value = getIntegerAttr(element, int64_t(number));
  return {*this, arith::ConstantOp::create(
                     *this, DenseElementsAttr::get(type, value))};
}

Tensor TensorBuilder::scalar(Type element, double number) {
  return constant(RankedTensorType::get({}, element), number);
}

Tensor TensorBuilder::integer(Type element, uint64_t bits) {
  APInt value(element.getIntOrFloatBitWidth(), bits);
  auto attribute =
      DenseElementsAttr::get(RankedTensorType::get({}, element), value);
  return {*this, arith::ConstantOp::create(*this, attribute)};
}

Tensor TensorBuilder::iota(ArrayRef<int64_t> shape, int64_t dim, Type element) {
  return make<IotaOp>(RankedTensorType::get(shape, element), dim);
}

Tensor TensorBuilder::concat(ValueRange pieces, int64_t dim) {
  Shape shape(shapeOf(pieces.front()));
  for (Value piece : pieces.drop_front())
    shape[dim] += shapeOf(piece)[dim];
  return make<ConcatOp>(typeOf(pieces.front()).clone(shape), pieces, dim);
}

Tensor TensorBuilder::matmul(Value lhs, Value rhs, Type element) {
  Shape shape(shapeOf(lhs));
  shape.back() = shapeOf(rhs).back();
  return make<MatmulOp>(RankedTensorType::get(shape, element), lhs, rhs);
}

Tensor TensorBuilder::load(StateOp state) {
  return make<LoadOp>(state.getType(), state.getSymName());
}

void TensorBuilder::store(StateOp state, Value value) {
  StoreOp::create(*this, state.getSymName(), value);
}

SmallVector<Value> TensorBuilder::inlineBody(func::FuncOp function,
                                             ValueRange arguments) {
  IRMapping copies;
  copies.map(function.getArguments(), arguments);
  for (Operation &op : function.front().without_terminator())
    clone(op, copies);
  return llvm::map_to_vector(function.front().getTerminator()->getOperands(),
                             [&](Value value) { return copies.lookup(value); });
}

Tensor Tensor::filled(double number) const {
  return builder->constant(typeOf(*this), number);
}

Tensor Tensor::to(Type element) const {
  Type from = elementOf(*this);
  if (from == element)
    return *this;
  Type type = typeOf(*this).clone(element);
  Value value = *this;
  bool grows = from.getIntOrFloatBitWidth() < element.getIntOrFloatBitWidth();
  if (isa<FloatType>(from)) {
    if (!isa<FloatType>(element))
      return builder->make<arith::FPToSIOp>(type, value);
    if (grows)
      return builder->make<arith::ExtFOp>(type, value);
    // From one 16-bit type to the other, the way is through f32.
    return builder->make<arith::TruncFOp>(type, Value(widened()));
  }
  if (isa<FloatType>(element))
    return from.isInteger(1) ? builder->make<arith::UIToFPOp>(type, value)
                             : builder->make<arith::SIToFPOp>(type, value);
  if (!grows)
    return builder->make<arith::TruncIOp>(type, value);
  return from.isInteger(1) ? builder->make<arith::ExtUIOp>(type, value)
                           : builder->make<arith::ExtSIOp>(type, value);
}

Tensor Tensor::widened() const { return to(builder->getF32Type()); }

Tensor Tensor::reshape(ArrayRef<int64_t> shape) const {
  return builder->make<ReshapeOp>(typeOf(*this).clone(shape), *this);
}

Tensor Tensor::transpose(ArrayRef<int64_t> permutation) const {
  Shape shape;
  for (int64_t dim : permutation)
    shape.push_back(shapeOf(*this)[dim]);
  return builder->make<TransposeOp>(typeOf(*this).clone(shape), *this,
                                    permutation);
}

Tensor Tensor::transposeMatrices() const {
  Shape permutation = llvm::to_vector(llvm::seq(typeOf(*this).getRank()));
  std::swap(permutation.end()[-1], permutation.end()[-2]);
  return transpose(permutation);
}

Tensor Tensor::broadcast(ArrayRef<int64_t> shape) const {
  return builder->make<BroadcastOp>(typeOf(*this).clone(shape), *this);
}

Tensor Tensor::slice(int64_t dim, int64_t start, int64_t length) const {
  Shape shape(shapeOf(*this));
  shape[dim] = length;
  return builder->make<SliceOp>(typeOf(*this).clone(shape), *this, dim, start);
}

Tensor Tensor::pad(int64_t dim, int64_t before, int64_t after,
                   double fill) const {
  SmallVector<Value> pieces;
  auto addFiller = [&](int64_t length) {
    Shape shape(shapeOf(*this));
    shape[dim] = length;
    if (length > 0)
      pieces.push_back(builder->constant(typeOf(*this).clone(shape), fill));
  };
  addFiller(before);
  pieces.push_back(*this);
  addFiller(after);
  return builder->concat(pieces, dim);
}

Tensor Tensor::reduce(Combiner combiner, ArrayRef<int64_t> dims) const {
  Shape shape;
  for (auto [dim, size] : llvm::enumerate(shapeOf(*this)))
    if (!llvm::is_contained(dims, int64_t(dim)))
      shape.push_back(size);
  return builder->make<ReduceOp>(typeOf(*this).clone(shape), combiner, *this,
                                 dims);
}

Tensor Tensor::reduceAll(Combiner combiner) const {
  return reduce(combiner, llvm::to_vector(llvm::seq(typeOf(*this).getRank())));
}

Tensor Tensor::reduceRows(Combiner combiner) const {
  Shape shape(shapeOf(*this));
  shape.back() = 1;
  return reduce(combiner, {typeOf(*this).getRank() - 1}).reshape(shape);
}

Tensor Tensor::rowMean() const {
  return reduceRows(Combiner::Sum) / double(shapeOf(*this).back());
}

static Shape commonShape(Value lhs, Value rhs) {
  Shape shape;
  OpTrait::util::getBroadcastedShape(shapeOf(lhs), shapeOf(rhs), shape);
  return shape;
}

static std::pair<Tensor, Tensor> conform(Operand lhs, Operand rhs) {
  if (!lhs.tensor)
    return {rhs.tensor.filled(lhs.number), rhs.tensor};
  if (!rhs.tensor)
    return {lhs.tensor, lhs.tensor.filled(rhs.number)};
  Shape shape = commonShape(lhs.tensor, rhs.tensor);
  return {lhs.tensor.broadcast(shape), rhs.tensor.broadcast(shape)};
}

template <typename FloatOp, typename IntegerOp = FloatOp>
static Tensor binary(Operand lhs, Operand rhs) {
  auto [left, right] = conform(lhs, rhs);
  TensorBuilder &builder = left.getBuilder();
  if (isa<FloatType>(elementOf(left)))
    return builder.make<FloatOp>(Value(left), Value(right));
  return builder.make<IntegerOp>(Value(left), Value(right));
}

static Tensor compare(arith::CmpFPredicate floats,
                      arith::CmpIPredicate integers, Operand lhs, Operand rhs) {
  auto [left, right] = conform(lhs, rhs);
  TensorBuilder &builder = left.getBuilder();
  if (isa<FloatType>(elementOf(left)))
    return builder.make<arith::CmpFOp>(floats, Value(left), Value(right));
  return builder.make<arith::CmpIOp>(integers, Value(left), Value(right));
}

Tensor operator+(Operand lhs, Operand rhs) {
  return binary<arith::AddFOp, arith::AddIOp>(lhs, rhs);
}
Tensor operator-(Operand lhs, Operand rhs) {
  return binary<arith::SubFOp, arith::SubIOp>(lhs, rhs);
}
Tensor operator*(Operand lhs, Operand rhs) {
  return binary<arith::MulFOp, arith::MulIOp>(lhs, rhs);
}
Tensor operator/(Operand lhs, Operand rhs) {
  return binary<arith::DivFOp, arith::DivSIOp>(lhs, rhs);
}
Tensor operator-(Tensor operand) { return operand.apply<arith::NegFOp>(); }
Tensor operator&(Operand lhs, Operand rhs) {
  return binary<arith::AndIOp>(lhs, rhs);
}
Tensor operator|(Operand lhs, Operand rhs) {
  return binary<arith::OrIOp>(lhs, rhs);
}
Tensor operator^(Operand lhs, Operand rhs) {
  return binary<arith::XOrIOp>(lhs, rhs);
}
Tensor logicalNot(Tensor operand) { return operand ^ 1; }
Tensor shiftRight(Tensor bits, unsigned count) {
  return binary<arith::ShRUIOp>(bits, count);
}
Tensor maximum(Operand lhs, Operand rhs) {
  return binary<arith::MaximumFOp, arith::MaxSIOp>(lhs, rhs);
}
Tensor minimum(Operand lhs, Operand rhs) {
  return binary<arith::MinimumFOp, arith::MinSIOp>(lhs, rhs);
}
Tensor power(Operand base, Operand exponent) {
  return binary<math::PowFOp>(base, exponent);
}

Tensor equal(Operand lhs, Operand rhs) {
  return compare(arith::CmpFPredicate::OEQ, arith::CmpIPredicate::eq, lhs, rhs);
}
Tensor less(Operand lhs, Operand rhs) {
  return compare(arith::CmpFPredicate::OLT, arith::CmpIPredicate::slt, lhs,
                 rhs);
}
Tensor atLeast(Operand lhs, Operand rhs) {
  return compare(arith::CmpFPredicate::OGE, arith::CmpIPredicate::sge, lhs,
                 rhs);
}
Tensor isFinite(Tensor operand) {
  return less(operand.apply<math::AbsFOp>(),
              std::numeric_limits<double>::infinity());
}

Tensor select(Tensor condition, Operand ifTrue, Operand ifFalse) {
  auto [yes, no] = conform(ifTrue, ifFalse);
  Shape shape = commonShape(condition, yes);
  Value where = condition.broadcast(shape);
  Value first = yes.broadcast(shape);
  Value second = no.broadcast(shape);
  return yes.getBuilder().make<arith::SelectOp>(where, first, second);
}

} // namespace ampc
