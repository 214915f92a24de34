#include "CallGraph.h"
#include "ModuleUtils.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Passes.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_VERIFYINPUT
#include "ampc/Transforms/Passes.h.inc"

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

static LogicalResult verifyOp(Operation *op, bool isInRule) {
  Type f64Scalar =
      RankedTensorType::get({}, Float64Type::get(op->getContext()));
  for (Type type : op->getResultTypes())
    if (!(isInRule && type == f64Scalar) &&
        failed(verifyType(type, op->getLoc())))
      return failure();
  if (auto constant = dyn_cast<arith::ConstantOp>(op);
      constant && !isa<DenseElementsAttr>(constant.getValue()))
    return emitError(op->getLoc(), "expected a dense constant");
  if (!op->hasTrait<OpTrait::Elementwise>() ||
      isa<arith::ExtFOp, arith::TruncFOp>(op))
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
    if (isForeign ||
        llvm::is_contained({names::kUseFp8, names::kVersion, names::kFixedSizes,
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

/// Whether the compiler may add a state of this name.
static bool isReserved(StateOp state, const StateTable &states) {
  auto [owner, suffix] = state.getSymName().rsplit(':');
  if (owner == state.getSymName())
    return false;
  if (state.getRole() == Role::Parameter || state.getRole() == Role::Buffer)
    return owner == "amp" || states.lookup<SymbolOpInterface>(owner);
  // A custom optimizer names its own state as the others do theirs.
  auto parameter = states.lookup(owner);
  auto optimizer = states.lookup<OptimizerOp>(
      parameter ? parameter.getOptimizer().value_or("") : owner);
  if (!optimizer)
    return owner == "amp" || parameter;
  return !optimizer.getRule() ||
         llvm::is_contained({"half", "accumulated"}, suffix);
}

static LogicalResult verifyState(StateOp state, const StateTable &states) {
  if (!llvm::is_contained(
          {Role::Parameter, Role::Buffer, Role::Moment, Role::Hyperparameter},
          state.getRole()))
    return emitError(state.getLoc(), "expected a parameter, a buffer, a moment "
                                     "or a hyperparameter, found a ")
           << stringifyRole(state.getRole());
  if (isReserved(state, states))
    return emitError(state.getLoc(), "the name \"")
           << state.getSymName()
           << "\" is reserved for state that the compiler adds";
  return verifyType(state.getType(), state.getLoc());
}

/// A lone forward pass updates nothing, and takes its weights as arguments.
static LogicalResult verifyDeclarations(func::FuncOp entry,
                                        const StateTable &states) {
  DenseSet<OperationName> settings;
  for (Operation &op : *entry->getBlock()) {
    if (auto function = dyn_cast<func::FuncOp>(op)) {
      if (function != entry && !isHelper(function))
        return emitError(op.getLoc(), "expected any function beside @")
               << entry.getName() << " to be private, found @"
               << function.getName();
      if (function.getName().starts_with("amp:"))
        return emitError(op.getLoc(),
                         "names that begin with amp: are reserved");
    } else if (auto state = dyn_cast<StateOp>(op)) {
      if (failed(verifyState(state, states)))
        return failure();
    } else if (entry.getName() == names::kForward) {
      return emitError(op.getLoc(), "expected only state and functions beside "
                                    "@forward, found ")
             << op.getName();
    } else if (auto optimizer = dyn_cast<OptimizerOp>(op)) {
      if (optimizer.getAlgorithm() == Algorithm::Custom && !optimizer.getRule())
        return emitError(op.getLoc(), "a custom optimizer needs a rule");
    } else if (!isa<LossScaleOp, TrainingOp>(op)) {
      return emitError(op.getLoc(), "expected only state, optimizers, settings "
                                    "and functions in the module, found ")
             << op.getName();
    } else if (!settings.insert(op.getName()).second) {
      return emitError(op.getLoc(), "expected at most one ") << op.getName();
    }
  }
  return success();
}

static bool isRange(Attribute attribute) {
  auto numbers = dyn_cast<DenseF64ArrayAttr>(attribute);
  return numbers && numbers.size() == 4 && numbers[0] <= numbers[1] &&
         numbers[2] >= 0 && numbers[3] >= 0;
}

static LogicalResult verifySignature(func::FuncOp function) {
  for (BlockArgument input : function.getArguments()) {
    for (NamedAttribute mark :
         function_interface_impl::getArgAttrs(function, input.getArgNumber())) {
      StringRef name = mark.getName();
      if (name.starts_with("amp.") &&
          !llvm::is_contained({names::kName, names::kWantsGradient,
                               names::kWeight, names::kOverwritten,
                               names::kRange},
                              name))
        return emitError(input.getLoc(), "an argument has no setting named \"")
               << name << '"';
      if (name == names::kWantsGradient && !isa<FloatType>(elementOf(input)))
        return emitError(input.getLoc(), "only a float has a gradient, found ")
               << input.getType();
      if (name == names::kRange && !isRange(mark.getValue()))
        return emitError(input.getLoc(),
                         "expected a range to be array<f64: low, high, "
                         "typical, positions>, found ")
               << mark.getValue();
    }
  }
  for (unsigned result : llvm::seq(function.getNumResults()))
    if (function.getResultAttr(result, names::kGradientOf))
      return emitError(function.getLoc(), "a result has no setting named \"")
             << names::kGradientOf << '"';
  return success();
}

static LogicalResult verifyBody(func::FuncOp function, bool isRule) {
  if (!function.getBody().hasOneBlock())
    return emitError(function.getLoc(), "expected @")
           << function.getName() << " to have one block";
  for (BlockArgument argument : function.getArguments())
    if (failed(verifyType(argument.getType(), argument.getLoc())))
      return failure();
  if (!isHelper(function) && failed(verifySignature(function)))
    return failure();
  if (failed(verifyPhase(Phase::Input, function.front())))
    return failure();
  return success(llvm::all_of(function.front(), [&](Operation &op) {
    return succeeded(verifyOp(&op, isRule));
  }));
}

namespace {
struct VerifyInputPass : impl::VerifyInputBase<VerifyInputPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    StateTable states(module);
    if (failed(verifyVersion(module)) ||
        module.walk(rejectUnknownSettings).wasInterrupted())
      return signalPassFailure();
    func::FuncOp entry = findEntryPoint(module);
    if (!entry || failed(verifyDeclarations(entry, states)))
      return signalPassFailure();
    SetVector<Operation *> rules = findUpdateRules(module);
    for (auto function : module.getOps<func::FuncOp>())
      if (failed(verifyBody(function, rules.contains(function))))
        return signalPassFailure();
    if (failed(verifyCallGraph(entry, states)))
      return signalPassFailure();
    markAllAnalysesPreserved();
  }
};
} // namespace
} // namespace ampc
