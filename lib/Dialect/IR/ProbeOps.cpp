#include "ampc/Dialect/Rules/Adjoints.h"

using namespace mlir;
using namespace ampc;

Value TapOp::decompose(TensorBuilder &) { return getSource(); }

void TapOp::backpropagate(Adjoints &adjoints, Value gradient) {
  ProbeOp::create(adjoints.builder, gradient, getRole(), getOp(), getSubject(),
                  getNarrow(), /*gradient=*/true, /*range=*/nullptr);
  adjoints.add(getSource(), gradient);
}
