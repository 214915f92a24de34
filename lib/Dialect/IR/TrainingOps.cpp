// Verifiers and rules of state, optimizers and training settings.

#include "Detail.h"
#include "ampc/ABI/Program.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/Rules/Adjoints.h"

#include <cmath>

using namespace mlir;
using namespace ampc;

LogicalResult StateOp::verify() {
  if (getInitial() && getInitial()->getType() != getType())
    return emitOpError("expected an initial value of type ")
           << getType() << ", found " << getInitial()->getType();
  if (getInitial() && !isa<DenseElementsAttr>(*getInitial()))
    return emitOpError("expected a dense initial value");
  if (!getOptimizer())
    return success();
  if (getRole() != Role::Parameter)
    return emitOpError("only a parameter can be trained, but this is a ")
           << stringifyRole(getRole());
  if (!isa<FloatType>(cast<ShapedType>(getType()).getElementType()))
    return emitOpError("expected a trained parameter to hold floats, found ")
           << getType();
  return success();
}

LogicalResult StateOp::verifySymbolUses(SymbolTableCollection &symbols) {
  if (getOptimizer() &&
      !symbols.lookupNearestSymbolFrom<OptimizerOp>(*this, getOptimizerAttr()))
    return emitOpError("no amp.optimizer is named ") << getOptimizerAttr();
  return success();
}

static LogicalResult verifyAccess(Operation *op, FlatSymbolRefAttr name,
                                  Type type, SymbolTableCollection &symbols) {
  auto state = symbols.lookupNearestSymbolFrom<StateOp>(op, name);
  if (!state)
    return op->emitOpError("no amp.state is named ") << name;
  if (state.getType() == type)
    return success();
  InFlightDiagnostic error = op->emitOpError("expected the state's type ")
                             << state.getType() << ", found " << type;
  error.attachNote(state.getLoc()) << "the state is declared here";
  return error;
}

LogicalResult LoadOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyAccess(*this, getStateAttr(), getType(), symbols);
}

LogicalResult StoreOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyAccess(*this, getStateAttr(), getValue().getType(), symbols);
}

/// Checks a setting, if the op has it, as the f32 that the step will use.
static LogicalResult expectSetting(Operation *op, StringRef name,
                                   StringRef range,
                                   function_ref<bool(double)> inRange) {
  auto setting = op->getAttrOfType<FloatAttr>(name);
  if (!setting || inRange(float(setting.getValueAsDouble())))
    return success();
  return op->emitOpError("expected ")
         << name << " to be " << range << " in f32, found "
         << setting.getValueAsDouble();
}

/// The settings that only some algorithms have.
static SmallVector<StringRef> ownSettings(Algorithm algorithm) {
  if (algorithm == Algorithm::SGD)
    return {"momentum", "dampening", "nesterov"};
  if (algorithm == Algorithm::RMSprop)
    return {"alpha", "eps", "momentum", "centered"};
  return {"beta1", "beta2", "eps", "amsgrad"};
}

LogicalResult OptimizerOp::verifySymbolUses(SymbolTableCollection &symbols) {
  if (!getRule())
    return success();
  auto rule =
      symbols.lookupNearestSymbolFrom<func::FuncOp>(*this, getRuleAttr());
  if (!rule || !rule.getBody().hasOneBlock() || rule.getNumResults() > 0)
    return emitOpError("no function of one block and no results is named ")
           << getRuleAttr();
  for (BlockArgument gradient : rule.getArguments()) {
    auto name = rule.getArgAttrOfType<FlatSymbolRefAttr>(
        gradient.getArgNumber(), names::kGradientOf);
    auto state =
        name ? symbols.lookupNearestSymbolFrom<StateOp>(*this, name) : nullptr;
    if (!state || state.getOptimizer() != getSymName())
      return mlir::emitError(gradient.getLoc(), "expected ")
             << names::kGradientOf
             << " to name a parameter that is trained by @" << getSymName();
    Type type =
        cast<ShapedType>(state.getType()).clone(Float32Type::get(getContext()));
    if (gradient.getType() != type)
      return mlir::emitError(gradient.getLoc(), "expected the gradient of ")
             << name << " to be " << type << ", found " << gradient.getType();
  }
  return success();
}

static LogicalResult verifyCustom(OptimizerOp op) {
  for (StringRef name : OptimizerOp::getAttributeNames())
    if (op->getAttr(name) && name != op.getSymNameAttrName() &&
        name != op.getAlgorithmAttrName() && name != op.getRuleAttrName())
      return op.emitOpError("a custom optimizer has no setting named \"")
             << name << "\"; declare a hyperparameter state";
  return success();
}

LogicalResult OptimizerOp::verify() {
  if (getAlgorithm() == Algorithm::Custom)
    return verifyCustom(*this);
  if (getRule())
    return emitOpError("only a custom optimizer has a rule");
  if (!getLr())
    return emitOpError("expected a learning rate, as in {lr = 1.0e-3}");
  SmallVector<StringRef> own = ownSettings(getAlgorithm());
  for (Algorithm other : {Algorithm::SGD, Algorithm::Adam, Algorithm::RMSprop})
    for (StringRef name : ownSettings(other))
      if ((*this)->getAttr(name) && !llvm::is_contained(own, name))
        return emitOpError() << stringifyAlgorithm(getAlgorithm())
                             << " has no setting named \"" << name << '"';
  if ((getNesterov() || getDampening()) && !getMomentum())
    return emitOpError("nesterov and dampening need a momentum");
  for (StringRef name : {"lr", "weight_decay", "momentum", "eps", "alpha"})
    if (failed(
            expectSetting(*this, name, "finite and at least 0",
                          [](double x) { return x >= 0 && !std::isinf(x); })))
      return failure();
  for (StringRef name : {"beta1", "beta2"})
    if (failed(expectSetting(*this, name, "in [0, 1)",
                             [](double x) { return x >= 0 && x < 1; })))
      return failure();
  return success();
}

LogicalResult LossScaleOp::verify() {
  for (StringRef name : {"fixed", "init", "min", "max"})
    if (failed(expectSetting(*this, name, "positive and finite", [](double x) {
          return x > 0 && std::isnormal(float(x));
        })))
      return failure();
  if (failed(expectSetting(*this, "growth_factor", "at least 1",
                           [](double x) { return x >= 1; })) ||
      failed(expectSetting(*this, "backoff_factor", "in (0, 1]",
                           [](double x) { return x > 0 && x <= 1; })))
    return failure();
  if (int64_t(getGrowthInterval()) < 1)
    return emitOpError("expected growth_interval to be at least 1, found ")
           << int64_t(getGrowthInterval());
  if (getMin() > getMax())
    return emitOpError("expected min to be at most max, found ")
           << getMin().convertToDouble() << " and "
           << getMax().convertToDouble();
  return success();
}

LogicalResult TrainingOp::verify() {
  return expectSetting(*this, "max_grad_norm", "positive",
                       [](double x) { return x > 0; });
}

Value GivenGradientOp::decompose(TensorBuilder &b) {
  return b.scalar(b.getF32Type(), 0);
}

void GivenGradientOp::backpropagate(Adjoints &adjoints, Value gradient) {
  TensorBuilder &b = adjoints.builder;
  adjoints.add(getSource(), b(getGradient()) * b(gradient));
}

LogicalResult UpdateOp::verifySymbolUses(SymbolTableCollection &symbols) {
  if (getParameters().size() != getGradients().size())
    return emitOpError("expected a gradient for each of ")
           << getParameters().size() << " parameters, found "
           << getGradients().size();
  for (auto [name, gradient] : llvm::zip(
           getParameters().getAsRange<FlatSymbolRefAttr>(), getGradients())) {
    auto state = symbols.lookupNearestSymbolFrom<StateOp>(*this, name);
    if (!state || !state.getOptimizer())
      return emitOpError("no trained parameter is named ") << name;
    if (failed(expectShape(*this, "a gradient", gradient,
                           cast<ShapedType>(state.getType()).getShape())))
      return failure();
  }
  return success();
}

LogicalResult PublishOp::verify() {
  return expectShape(*this, "a status", getStatus(),
                     {int64_t(runtime::StatusField::Size)});
}
