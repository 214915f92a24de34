// Gradients of the matrix ops.

#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/Rules/Adjoints.h"

using namespace mlir;
using namespace ampc;

static void inheritFp8(MatmulOp forward, Value product,
                       int64_t gradientOperand) {
  Operation *op = product.getDefiningOp();
  if (!forward->hasAttr(names::kFp8))
    return;
  op->setAttr(names::kFp8, forward->getAttr(names::kFp8));
  op->setAttr(names::kFp8Of, forward->getAttr(names::kOpName));
  op->setAttr(names::kFp8Gradient,
              Builder(op).getI64IntegerAttr(gradientOperand));
}

void MatmulOp::backpropagate(Adjoints &adjoints, Value gradient) {
  TensorBuilder &b = adjoints.builder;
  Tensor g = b(gradient).to(elementOf(getLhs()));
  Tensor ofRhs = b.matmul(b(getLhs()).transposeMatrices(), g,
                          Adjoints::gradientType(getRhs()));
  inheritFp8(*this, ofRhs, 1);
  adjoints.add(getRhs(), ofRhs);
  Tensor ofLhs = b.matmul(g, b(getRhs()).transposeMatrices(),
                          Adjoints::gradientType(getLhs()));
  inheritFp8(*this, ofLhs, 0);
  adjoints.add(getLhs(), ofLhs);
}

void AttentionOp::backpropagate(Adjoints &adjoints, Value gradient) {
  TensorBuilder &b = adjoints.builder;
  SmallVector<Type> types;
  for (Value operand : getOperands())
    types.push_back(typeOf(operand).clone(Adjoints::gradientType(operand)));
  Value narrow = b(gradient).to(elementOf(getQuery()));
  auto backward =
      AttentionGradOp::create(b, types, ValueRange{getResult(), narrow});
  adjoints.add(getQuery(), backward.getQueryGradient());
  adjoints.add(getKey(), backward.getKeyGradient());
  adjoints.add(getValue(), backward.getValueGradient());
  if (getMask())
    adjoints.addEagerly(getMask(), backward.getMaskGradient());
}
