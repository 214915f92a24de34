#include "ModuleUtils.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Passes.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_VERIFYINPUT
#include "ampc/Transforms/Passes.h.inc"

static bool isElementwiseInput(Operation *op) {
  using namespace arith;
  return isa<AddFOp, SubFOp, MulFOp, DivFOp, NegFOp, MaximumFOp, MinimumFOp,
             CmpFOp, AddIOp, SubIOp, MulIOp, DivSIOp, FloorDivSIOp, RemSIOp,
             MaxSIOp, MinSIOp, AndIOp, OrIOp, XOrIOp, ShLIOp, ShRSIOp, ShRUIOp,
             CmpIOp, ExtFOp, TruncFOp, ExtSIOp, ExtUIOp, TruncIOp, SIToFPOp,
             UIToFPOp, FPToSIOp, BitcastOp, SelectOp, math::AbsIOp>(op) ||
         (isa<math::MathDialect>(op->getDialect()) && isa<Differentiable>(op));
}

static bool isInputOp(Operation *op) {
  return isElementwiseInput(op) ||
         (isa<Differentiable>(op) && !isa<TapOp>(op)) ||
         isa<arith::ConstantOp, func::ReturnOp, LoadOp, StoreOp, AssertOp,
             IotaOp, DetachOp, RandomOp, ArgMaxPoolOp, ArgSortOp>(op);
}

static LogicalResult verifyType(Type type, Location loc) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  if (!tensor || !tensor.hasStaticShape() || tensor.getEncoding())
    return emitError(loc, "expected a tensor of static shape, found ") << type;
  Type element = tensor.getElementType();
  if (!isa<Float32Type, Float16Type, BFloat16Type>(element) &&
      !element.isSignlessInteger(64) && !element.isSignlessInteger(32) &&
      !element.isSignlessInteger(1))
    return emitError(loc, "expected elements of f32, f16, bf16, i64, i32 or "
                          "i1, found ")
           << element;
  // Byte counts and sums of them must fit in 64 bits.
  constexpr double kMostElements = 1ULL << 48;
  double size = 1;
  for (int64_t length : tensor.getShape())
    size *= double(length);
  if (size == 0 || size > kMostElements)
    return emitError(loc, "expected from 1 to 2^48 elements, found ") << type;
  return success();
}

static bool isNarrow(Value value) {
  return isa<Float16Type, BFloat16Type>(elementOf(value));
}

static LogicalResult verifyOp(Operation *op) {
  if (!isInputOp(op))
    return emitError(op->getLoc())
           << op->getName() << " is not an op of the input format";
  for (Type type : op->getResultTypes())
    if (failed(verifyType(type, op->getLoc())))
      return failure();
  if (auto constant = dyn_cast<arith::ConstantOp>(op);
      constant && !isa<DenseElementsAttr>(constant.getValue()))
    return emitError(op->getLoc(), "expected a dense constant");
  if (!isElementwiseInput(op) || isa<arith::ExtFOp, arith::TruncFOp>(op))
    return success();
  if (llvm::any_of(op->getOperands(), isNarrow) || isNarrow(op->getResult(0)))
    return emitError(op->getLoc())
           << op->getName()
           << " works on 16 bits, but arithmetic is f32: widen with arith.extf";
  return success();
}

/// MLIR would carry a misspelt setting along, and nothing would heed it.
static WalkResult rejectUnknownSettings(Operation *op) {
  for (NamedAttribute attribute : op->getDiscardableAttrs()) {
    StringRef name = attribute.getName();
    bool isForeign = name.contains('.') && !name.starts_with("amp.");
    if (isForeign || llvm::is_contained({names::kVersion, names::kFixedSizes,
                                         names::kVaryingNumbers},
                                        name))
      continue;
    InFlightDiagnostic error = emitError(op->getLoc())
                               << op->getName() << " has no setting named \""
                               << name << '"';
    if (ArrayRef<StringAttr> known = op->getName().getAttributeNames();
        !known.empty())
      error << "; it has " << known;
    return WalkResult::interrupt();
  }
  return WalkResult::advance();
}

static LogicalResult verifyVersion(ModuleOp module) {
  Attribute version = module->getAttr(names::kVersion);
  if (!version)
    return success();
  auto number = dyn_cast<IntegerAttr>(version);
  if (number && number.getValue().sge(1) &&
      number.getValue().sle(names::kCurrentVersion))
    return success();
  return emitError(module.getLoc(),
                   "this ampc reads input format versions up to ")
         << names::kCurrentVersion << ", but the module has version "
         << version;
}

static LogicalResult verifyState(StateOp state, const StateTable &states) {
  if (state.getRole() != Role::Parameter && state.getRole() != Role::Buffer)
    return emitError(state.getLoc(),
                     "expected a parameter or a buffer, found a ")
           << stringifyRole(state.getRole());
  StringRef name = state.getSymName(), owner = name.rsplit(':').first;
  if (owner != name &&
      (owner == "amp" || states.lookup<SymbolOpInterface>(owner)))
    return emitError(state.getLoc(), "the name \"")
           << name << "\" is reserved for state that the compiler adds";
  return verifyType(state.getType(), state.getLoc());
}

/// A lone forward pass updates nothing, and takes its weights as arguments.
static LogicalResult verifyForwardModule(ModuleOp module, func::FuncOp forward,
                                         const StateTable &states) {
  for (Operation &op : *module.getBody()) {
    if (&op == forward)
      continue;
    auto state = dyn_cast<StateOp>(op);
    if (!state)
      return emitError(op.getLoc(), "expected only state beside @forward, "
                                    "found ")
             << op.getName();
    if (failed(verifyState(state, states)))
      return failure();
  }
  return success();
}

static LogicalResult verifyDeclarations(ModuleOp module,
                                        const StateTable &states) {
  DenseSet<OperationName> settings;
  for (Operation &op : *module.getBody()) {
    if (auto state = dyn_cast<StateOp>(op)) {
      if (failed(verifyState(state, states)))
        return failure();
    } else if (isa<LossScaleOp, TrainingOp>(op)) {
      if (!settings.insert(op.getName()).second)
        return emitError(op.getLoc(), "expected at most one ") << op.getName();
    } else if (auto function = dyn_cast<func::FuncOp>(op);
               function ? function.getName() != names::kTrain
                        : !isa<OptimizerOp>(op)) {
      return emitError(op.getLoc(), "expected only state, optimizers, settings "
                                    "and @train in the module, found ")
             << op.getName();
    }
  }
  return success();
}

static LogicalResult verifySignature(func::FuncOp function) {
  for (BlockArgument input : function.getArguments()) {
    for (NamedAttribute mark :
         function_interface_impl::getArgAttrs(function, input.getArgNumber())) {
      StringRef name = mark.getName();
      if (name.starts_with("amp.") &&
          !llvm::is_contained({names::kName, names::kWantsGradient,
                               names::kWeight, names::kOverwritten},
                              name))
        return emitError(input.getLoc(), "an argument has no setting named \"")
               << name << '"';
      if (name == names::kWantsGradient && !isa<FloatType>(elementOf(input)))
        return emitError(input.getLoc(), "only a float has a gradient, found ")
               << input.getType();
    }
  }
  for (unsigned result : llvm::seq(function.getNumResults()))
    if (function.getResultAttr(result, names::kGradientOf))
      return emitError(function.getLoc(), "a result has no setting named \"")
             << names::kGradientOf << '"';
  return success();
}

static LogicalResult verifyBody(func::FuncOp function,
                                const StateTable &states) {
  constexpr size_t kMostOps = 500'000;
  if (size_t ops = function.front().getOperations().size(); ops > kMostOps)
    return emitError(function.getLoc(), "the function has ")
           << ops << " ops, and the limit is " << kMostOps;
  for (BlockArgument argument : function.getArguments())
    if (failed(verifyType(argument.getType(), argument.getLoc())))
      return failure();
  if (failed(verifySignature(function)))
    return failure();
  llvm::StringSet<> stored;
  for (Operation &op : function.front()) {
    if (failed(verifyOp(&op)))
      return failure();
    auto store = dyn_cast<StoreOp>(op);
    if (!store)
      continue;
    if (states.lookup(store.getState()).getRole() != Role::Buffer)
      return emitError(op.getLoc(), "only a buffer can be stored, but ")
             << store.getStateAttr() << " is a parameter";
    if (!stored.insert(store.getState()).second)
      return emitError(op.getLoc())
             << store.getStateAttr() << " is stored twice";
  }
  return success();
}

namespace {
struct VerifyInputPass : impl::VerifyInputBase<VerifyInputPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    StateTable states(module);
    if (failed(verifyVersion(module)) ||
        module.walk(rejectUnknownSettings).wasInterrupted())
      return signalPassFailure();
    if (func::FuncOp forward = findForward(module)) {
      if (failed(verifyBody(forward, states)) ||
          failed(verifyForwardModule(module, forward, states)))
        return signalPassFailure();
    } else if (func::FuncOp train = findTrain(module);
               !train || failed(verifyDeclarations(module, states)) ||
               failed(verifyBody(train, states))) {
      return signalPassFailure();
    }
    markAllAnalysesPreserved();
  }
};
} // namespace
} // namespace ampc
