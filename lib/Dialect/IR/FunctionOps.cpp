// Verifiers of calls and gradients, and the rule of a custom gradient.

#include "ampc/Dialect/Rules/Adjoints.h"

using namespace mlir;
using namespace ampc;

static SmallVector<Type> gradientTypesOf(ValueRange values) {
  return llvm::map_to_vector(
      llvm::make_filter_range(values, isFloat), [](Value value) -> Type {
        return typeOf(value).clone(Float32Type::get(value.getContext()));
      });
}

static LogicalResult expectFunction(Operation *op, FlatSymbolRefAttr name,
                                    TypeRange inputs, TypeRange results,
                                    SymbolTableCollection &symbols) {
  auto function = symbols.lookupNearestSymbolFrom<func::FuncOp>(op, name);
  if (!function || !function.getBody().hasOneBlock())
    return op->emitOpError("no function of one block is named ") << name;
  auto expected = FunctionType::get(op->getContext(), inputs, results);
  if (function.getFunctionType() == expected)
    return success();
  InFlightDiagnostic error = op->emitOpError("expected ")
                             << name << " to have the type " << expected
                             << ", found " << function.getFunctionType();
  error.attachNote(function.getLoc()) << "the function is defined here";
  return error;
}

static LogicalResult expectBackward(Operation *op, FlatSymbolRefAttr name,
                                    ValueRange inputs,
                                    SymbolTableCollection &symbols) {
  SmallVector<Type> types(inputs.getTypes());
  llvm::append_range(types, op->getResultTypes());
  types.append(gradientTypesOf(op->getResults()));
  return expectFunction(op, name, types, gradientTypesOf(inputs), symbols);
}

LogicalResult CallOp::verifySymbolUses(SymbolTableCollection &symbols) {
  if (failed(expectFunction(*this, getCalleeAttr(), getOperandTypes(),
                            getResultTypes(), symbols)))
    return failure();
  return getBackward()
             ? expectBackward(*this, getBackwardAttr(), getInputs(), symbols)
             : success();
}

LogicalResult GradientOp::verify() {
  if (!llvm::equal(getOutputs().getTypes(), getOutputGradients().getTypes()))
    return emitOpError("expected a gradient of each output's type, found (")
           << getOutputGradients().getTypes() << ") for ("
           << getOutputs().getTypes() << ")";
  if (!llvm::equal(getInputs().getTypes(), getResultTypes()))
    return emitOpError("expected a result of each input's type, found (")
           << getResultTypes() << ") for (" << getInputs().getTypes() << ")";
  return success();
}

LogicalResult
CustomGradientOp::verifySymbolUses(SymbolTableCollection &symbols) {
  if (!llvm::equal(getValues().getTypes(), getResultTypes()))
    return emitOpError("expected a result of each value's type");
  return expectBackward(*this, getBackwardAttr(), getInputs(), symbols);
}

/// The function need not be linear, as one that clips is not. So the loss scale
/// is taken off before it, and put back after.
void CustomGradientOp::backpropagate(Adjoints &adjoints, Value) {
  TensorBuilder &b = adjoints.builder;
  Tensor scale =
      adjoints.lossScale ? b(adjoints.lossScale) : b.scalar(b.getF32Type(), 1);
  SmallVector<Value> arguments(getInputs());
  llvm::append_range(arguments, getResults());
  for (Value result : llvm::make_filter_range(getResults(), isFloat)) {
    Tensor gradient = adjoints.total(result);
    arguments.push_back(
        gradient ? gradient.widened() * (1 / scale)
                 : b.constant(typeOf(result).clone(b.getF32Type()), 0));
  }
  auto function = adjoints.symbols.lookupNearestSymbolFrom<func::FuncOp>(
      *this, getBackwardAttr());
  SmallVector<Value> gradients = b.inlineBody(function, arguments);
  for (auto [input, gradient] :
       llvm::zip(llvm::make_filter_range(getInputs(), isFloat), gradients))
    adjoints.add(input, b(gradient) * scale);
}
