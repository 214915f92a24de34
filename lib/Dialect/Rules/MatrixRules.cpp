// Gradients of the matrix ops.

#include "ampc/Dialect/Rules/Adjoints.h"

using namespace mlir;
using namespace ampc;

void MatmulOp::backpropagate(Adjoints &adjoints, Value gradient) {
  TensorBuilder &b = adjoints.builder;
  Tensor g = b(gradient).to(elementOf(getLhs()));
  adjoints.add(getRhs(), b.matmul(b(getLhs()).transposeMatrices(), g,
                                  Adjoints::gradientType(getRhs())));
  adjoints.add(getLhs(), b.matmul(g, b(getRhs()).transposeMatrices(),
                                  Adjoints::gradientType(getLhs())));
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
