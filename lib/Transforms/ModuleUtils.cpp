#include "ModuleUtils.h"

#include "ampc/Dialect/IR/Names.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace ampc;

func::FuncOp ampc::findTrain(ModuleOp module) {
  auto train = module.lookupSymbol<func::FuncOp>(names::kTrain);
  if (!train || !train.getBody().hasOneBlock()) {
    emitError(module.getLoc(), "expected a function @train with one block");
    return {};
  }
  auto scalar =
      RankedTensorType::get({}, Float32Type::get(module.getContext()));
  if (train.getNumResults() == 0 || train.getResultTypes().front() != scalar) {
    emitError(train.getLoc(), "expected the first result of @train to be the "
                              "loss, a tensor<f32>, but its type is ")
        << train.getFunctionType();
    return {};
  }
  return train;
}

UpdateOp ampc::findUpdate(ModuleOp module) {
  func::FuncOp train = findTrain(module);
  if (!train)
    return {};
  auto update = findOp<UpdateOp>(train.front());
  if (!update)
    emitError(train.getLoc(),
              "expected an amp.update; run --amp-differentiate first");
  return update;
}

func::FuncOp ampc::findForward(ModuleOp module) {
  auto forward = module.lookupSymbol<func::FuncOp>(names::kForward);
  return forward && forward.getBody().hasOneBlock() ? forward : func::FuncOp();
}

func::FuncOp ampc::findEntryPoint(ModuleOp module) {
  func::FuncOp forward = findForward(module);
  return forward ? forward : findTrain(module);
}

bool ampc::isHelper(func::FuncOp function) {
  return function.isPrivate() && function.getName() != names::kTrain &&
         function.getName() != names::kForward;
}

SetVector<Operation *> ampc::findUpdateRules(ModuleOp module) {
  SetVector<Operation *> rules;
  for (auto optimizer : module.getOps<OptimizerOp>())
    if (optimizer.getRule())
      rules.insert(module.lookupSymbol(optimizer.getRuleAttr()));
  return rules;
}

void ampc::eraseUpdateRules(ModuleOp module) {
  for (Operation *rule : findUpdateRules(module))
    rule->erase();
  for (auto optimizer : module.getOps<OptimizerOp>())
    optimizer.removeRuleAttr();
}

void ampc::eraseUpdate(ModuleOp module) {
  eraseUpdateRules(module);
  DenseSet<StringRef> loaded;
  module.walk([&](LoadOp load) { loaded.insert(load.getState()); });
  for (StateOp state : llvm::make_early_inc_range(module.getOps<StateOp>()))
    if (state.getRole() == Role::Moment && !loaded.contains(state.getSymName()))
      state.erase();
}

void ampc::eraseCustomGradients(ModuleOp module) {
  module.walk([](CustomGradientOp op) {
    op.replaceAllUsesWith(op.getValues());
    op.erase();
  });
  SetVector<Operation *> rules = findUpdateRules(module);
  for (auto function :
       llvm::make_early_inc_range(module.getOps<func::FuncOp>()))
    if (isHelper(function) && !rules.contains(function))
      function.erase();
}

Value ampc::appendArgument(func::FuncOp function, Type type, Location loc,
                           NamedAttribute attribute) {
  (void)function.insertArgument(
      function.getNumArguments(), type,
      DictionaryAttr::get(type.getContext(), attribute), loc);
  return function.getArguments().back();
}

void ampc::returnAlso(func::FuncOp function, ArrayRef<AddedResult> results) {
  Operation *end = function.front().getTerminator();
  Builder builder(function.getContext());
  SmallVector<DictionaryAttr> attributes;
  function.getAllResultAttrs(attributes);
  for (const auto &[value, attribute] : results) {
    end->insertOperands(end->getNumOperands(), value);
    attributes.push_back(builder.getDictionaryAttr(attribute));
  }
  function.setFunctionType(builder.getFunctionType(function.getArgumentTypes(),
                                                   end->getOperandTypes()));
  function.setAllResultAttrs(attributes);
}

SmallVector<OpOperand *> ampc::argumentGradientsOf(UpdateOp update) {
  auto step = update->getParentOfType<func::FuncOp>();
  SmallVector<OpOperand *> gradients;
  for (OpOperand &result : step.front().getTerminator()->getOpOperands())
    if (step.getResultAttr(result.getOperandNumber(), names::kGradientOf))
      gradients.push_back(&result);
  return gradients;
}

void ampc::changeStream(Operation *op, uint64_t bits) {
  if (bits != 0)
    TypeSwitch<Operation *>(op).Case<RandomOp, DropoutOp, AttentionOp>(
        [&](auto random) { random.setStream(random.getStream() ^ bits); });
}

void ampc::addFallback(ModuleOp module, const Twine &text) {
  SetVector<Attribute> fallbacks;
  if (auto earlier = module->getAttrOfType<ArrayAttr>(names::kFallbacks))
    fallbacks.insert_range(earlier);
  Builder b(module);
  fallbacks.insert(b.getStringAttr(text));
  module->setAttr(names::kFallbacks, b.getArrayAttr(fallbacks.getArrayRef()));
}

void ampc::eraseDeadOps(Block &block) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(block)))
    if (isOpTriviallyDead(&op))
      op.erase();
}

StateOp StateTable::declare(Role role, const Twine &name, RankedTensorType type,
                            ElementsAttr initial) {
  if (StateOp known = lookup(name)) {
    assertThat(known.getType() == type, "a state has one type");
    return known;
  }
  OpBuilder builder(module.getContext());
  auto state = StateOp::create(builder, module.getLoc(), role, name.str(), type,
                               FlatSymbolRefAttr(), initial);
  // The functions mostly come last, so the search for the first is short.
  Block::iterator place = module.getBody()->end();
  while (place != module.getBody()->begin() &&
         isa<func::FuncOp>(*std::prev(place)))
    --place;
  symbols.insert(state, place);
  return state;
}

StateOp StateTable::declareScalar(Role role, const Twine &name,
                                  TypedAttr initial) {
  auto type = RankedTensorType::get({}, initial.getType());
  return declare(role, name, type, DenseElementsAttr::get(type, initial));
}

StateOp StateTable::declareCounter(StringRef name) {
  Type i64 = IntegerType::get(module.getContext(), 64);
  return declare(Role::Control, name, RankedTensorType::get({}, i64));
}

bool ampc::takesGradients(func::FuncOp function) {
  return llvm::any_of(llvm::seq(function.getNumArguments()), [&](unsigned i) {
    return bool(function.getArgAttr(i, names::kGradientOf));
  });
}

std::optional<int64_t> ampc::liveLimitOf(ModuleOp module) {
  auto limit = module->getAttrOfType<IntegerAttr>(names::kLiveLimit);
  return limit ? std::optional(limit.getInt()) : std::nullopt;
}
