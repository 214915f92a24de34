// The dialect, and the generated parts of its ops.

#include "ampc/Dialect/IR/Ops.h"

#include "Detail.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace ampc;

#include "ampc/Dialect/IR/Dialect.cpp.inc"
#include "ampc/Dialect/IR/Enums.cpp.inc"
#include "ampc/Dialect/IR/Interfaces.cpp.inc"

#define GET_OP_CLASSES
#include "ampc/Dialect/IR/Ops.cpp.inc"

void AmpDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "ampc/Dialect/IR/Ops.cpp.inc"
      >();
}

Operation *AmpDialect::materializeConstant(OpBuilder &builder, Attribute value,
                                           Type type, Location loc) {
  return arith::ConstantOp::materialize(builder, value, type, loc);
}

void ampc::registerAmpDialect(DialectRegistry &registry) {
  registry.insert<AmpDialect, arith::ArithDialect, func::FuncDialect,
                  math::MathDialect>();
  registerElementwiseGradients(registry);
  registerRangeRules(registry);
}
