#include "Buckets.h"
#include "StepStatus.h"
#include "UpdateRules.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Passes.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_EXPANDOPTIMIZER
#include "ampc/Transforms/Passes.h.inc"

namespace {
using Window = runtime::WindowCondition;

class Expander {
public:
  Expander(ModuleOp module, const ExpandOptimizerOptions &options)
      : module(module), states(module), level(options.level),
        narrowType(getFloatType(module.getContext(), options.dtype)),
        ranks(options.ranks), bucketBytes(options.bucketBytes),
        keepsCopies(options.weightCopies), stagesBuffers(options.stageBuffers),
        keepsGradients(options.keepGradients) {
    if (auto training = findOp<TrainingOp>(*module.getBody())) {
      window = int64_t(training.getAccumulate());
      maxNorm = training.getMaxGradNorm();
    }
  }

  void run(func::FuncOp train) {
    for (auto optimizer : module.getOps<OptimizerOp>())
      declareHyperparameters(states, optimizer);
    states.declareCounter(control::kSeed);
    if (keepsCopies && level >= OptLevel::O2)
      readNarrowCopies(train.front());
    else if (level == OptLevel::O3)
      readRoundedWeights(train.front());
    checkBuffers(findOp<UpdateOp>(train.front()));
    if (window > 1) {
      if (stagesBuffers)
        readStagedBuffers(train.front());
      func::FuncOp accumulate = train.clone();
      accumulate.setName(names::kAccumulate);
      module.push_back(accumulate);
      expand(accumulate.front(), &Expander::accumulate);
    }
    expand(train.front(), &Expander::commit);
    if (!narrowCopies.empty())
      buildRefresh();
    eraseUpdateRules(module);
  }

private:
  using Ending = void (Expander::*)(TensorBuilder &, UpdateOp, StepStatus &);

  void readNarrowCopies(Block &body);
  void readRoundedWeights(Block &body);
  void readStagedBuffers(Block &body);
  void expand(Block &body, Ending ending);
  void accumulate(TensorBuilder &b, UpdateOp update, StepStatus &status);
  void commit(TensorBuilder &b, UpdateOp update, StepStatus &status);
  void storeBuffersIf(Tensor condition);
  void returnGradients(UpdateOp update, ArrayRef<Tensor> gradients);
  void applyCustomRule(func::FuncOp rule,
                       const DenseMap<Operation *, Tensor> &gradients,
                       Tensor applied);
  StateOp masterOf(StateOp parameter) const;
  Tensor loadWeight(TensorBuilder &b, StateOp parameter);
  void storeWeight(StateOp parameter, Tensor next, Tensor applied);
  void buildRefresh();

  SmallVector<StateOp> parametersOf(UpdateOp update) const {
    return llvm::map_to_vector(
        update.getParameters().getAsValueRange<FlatSymbolRefAttr>(),
        [&](StringRef name) { return states.lookup(name); });
  }
  SmallVector<StoreOp> bufferStores(Block &body) const {
    return llvm::filter_to_vector(body.getOps<StoreOp>(), [&](StoreOp store) {
      return states.lookup(store.getState()).getRole() == Role::Buffer;
    });
  }
  Tensor windowIs(TensorBuilder &b, Window condition) {
    return equal(b.load(states.declareCounter(control::kWindowCondition)),
                 double(condition));
  }
  StateOp staged(StoreOp store) {
    return states.declare(Role::Control, store.getState() + ":staged",
                          store.getValue().getType());
  }
  StateOp accumulated(StateOp parameter, Value gradient) {
    return states.declare(Role::Control,
                          parameter.getSymName() + ":accumulated",
                          typeOf(gradient));
  }

  ModuleOp module;
  StateTable states;
  OptLevel level;
  FloatType narrowType;
  int64_t ranks, bucketBytes, window = 1;
  bool keepsCopies, stagesBuffers, keepsGradients;
  std::optional<APFloat> maxNorm;
  llvm::MapVector<StateOp, StateOp> narrowCopies;
};
} // namespace

/// Such a weight is copied in each step anyway, and that copy can narrow it.
static bool isTransposedForConvolutions(arith::TruncFOp cast) {
  return llvm::all_of(cast->getUsers(), [](Operation *user) {
    return isa<TransposeOp>(user) &&
           llvm::all_of(user->getUsers(), llvm::IsaPred<ConvolutionOp>);
  });
}

/// At O2 a copy replaces each cast of a parameter. At O3 the copy is the
/// weight, and the f32 tensor only mirrors it for the host.
void Expander::readNarrowCopies(Block &body) {
  for (LoadOp load : llvm::to_vector(body.getOps<LoadOp>())) {
    StateOp parameter = states.lookup(load.getState());
    if (parameter.getRole() != Role::Parameter || !elementOf(load).isF32())
      continue;
    TensorBuilder b(load);
    auto loadCopy = [&] {
      StateOp copy = states.declare(
          Role::Cache, parameter.getSymName() + names::kNarrowCopySuffix,
          load.getType().clone(narrowType));
      narrowCopies[parameter] = copy;
      return b.load(copy);
    };
    for (Operation *user : llvm::to_vector(load->getUsers()))
      if (auto cast = dyn_cast<arith::TruncFOp>(user);
          cast && elementOf(cast) == narrowType &&
          (level == OptLevel::O3 || !isTransposedForConvolutions(cast)))
        cast.replaceAllUsesWith(loadCopy());
    if (level == OptLevel::O3 && parameter.getOptimizer())
      load.replaceAllUsesWith(loadCopy().widened());
  }
}

/// At O3 without copies, the weight is what the f32 tensor rounds to.
void Expander::readRoundedWeights(Block &body) {
  for (LoadOp load : llvm::to_vector(body.getOps<LoadOp>())) {
    if (!states.lookup(load.getState()).getOptimizer() ||
        !elementOf(load).isF32())
      continue;
    TensorBuilder b(load);
    b.setInsertionPointAfter(load);
    Tensor narrow = b(load).to(narrowType);
    load.getResult().replaceUsesWithIf(narrow.widened(), [&](OpOperand &use) {
      auto cast = dyn_cast<arith::TruncFOp>(use.getOwner());
      return !cast || elementOf(cast) != narrowType;
    });
  }
}

/// Within a window, a buffer's running value is its staged one.
void Expander::readStagedBuffers(Block &body) {
  llvm::StringMap<StateOp> stages;
  for (StoreOp store : bufferStores(body))
    stages[store.getState()] = staged(store);
  for (LoadOp load : llvm::to_vector(body.getOps<LoadOp>())) {
    StateOp stage = stages.lookup(load.getState());
    if (!stage)
      continue;
    TensorBuilder b(load);
    Tensor first = equal(b.load(states.declareCounter(control::kWindow)), 0);
    Tensor committed = b.load(states.lookup(load.getState()));
    load.replaceAllUsesWith(select(first, committed, b.load(stage)));
  }
}

void Expander::expand(Block &body, Ending ending) {
  auto update = findOp<UpdateOp>(body);
  TensorBuilder b(update);
  StepStatus status(b, update);
  if (window > 1)
    status.sound =
        status.sound & logicalNot(windowIs(b, Window::NonFiniteForward));
  (this->*ending)(b, update, status);
  StateOp counter = states.declareCounter(control::kCounter);
  b.store(counter, b.load(counter) + 1);
  update.erase();
  eraseDeadOps(body);
}

static SmallVector<Tensor> gradientsOf(TensorBuilder &b, UpdateOp update) {
  return llvm::map_to_vector(update.getGradients(),
                             [&](Value gradient) { return b(gradient); });
}

/// A gradient that is not finite stays so in the sum, and skips the window. It
/// is noticed here all the same, while its batch is at hand for a diagnosis.
void Expander::accumulate(TensorBuilder &b, UpdateOp update,
                          StepStatus &status) {
  status.inspect(gradientsOf(b, update));
  if (ranks > 1)
    status.agree(b.make<SumRanksOp>(status.failureCounts()));
  Tensor wasClean = windowIs(b, Window::Clean);
  status.hasBadGradient = status.hasBadGradient & wasClean;
  returnGradients(update, gradientsOf(b, update));
  status.publish();
  for (auto [parameter, gradient] :
       llvm::zip(parametersOf(update), update.getGradients())) {
    StateOp sum = accumulated(parameter, gradient);
    b.store(sum, b.load(sum) + b(gradient));
  }
  if (stagesBuffers)
    for (StoreOp store : bufferStores(*update->getBlock()))
      store.setState(staged(store).getSymName());
  else
    storeBuffersIf(status.isHealthy());
  StateOp position = states.declareCounter(control::kWindow);
  b.store(position, b.load(position) + 1);
  StateOp condition = states.lookup(control::kWindowCondition);
  b.store(condition,
          select(status.sound,
                 select(status.hasBadGradient, double(Window::Overflowed),
                        b.load(condition)),
                 double(Window::NonFiniteForward)));
}

void Expander::commit(TensorBuilder &b, UpdateOp update, StepStatus &status) {
  SmallVector<StateOp> parameters = parametersOf(update);
  // A NaN loss must not take the blame for an earlier micro-batch's overflow.
  // Ranks do without this, as it would keep their gradients beside the sums.
  if (window > 1 && ranks == 1)
    status.inspect(gradientsOf(b, update));
  SmallVector<Tensor> gradients;
  for (auto [parameter, latest] :
       llvm::zip(parameters, update.getGradients())) {
    Tensor gradient = b(latest);
    if (window > 1) {
      StateOp sum = accumulated(parameter, latest);
      gradient = b.load(sum) + gradient;
      b.store(sum, gradient.filled(0));
    }
    gradients.push_back(gradient);
  }
  if (ranks > 1) {
    gradients.push_back(status.failureCounts());
    gradients = sumInBuckets(b, gradients, bucketBytes);
    status.agree(gradients.pop_back_val());
  }
  if (window * ranks > 1)
    for (Tensor &gradient : gradients)
      gradient = gradient * (1.0 / double(window * ranks));
  if (window > 1)
    for (StringRef name : {control::kWindow, control::kWindowCondition})
      b.store(states.declareCounter(name), b.scalar(b.getI64Type(), 0));

  // The overflow of an argument's gradient leaves no trace in the sums.
  if (window > 1)
    status.areGradientsFinite =
        status.areGradientsFinite & logicalNot(windowIs(b, Window::Overflowed));
  status.judge(gradients);
  if (window > 1)
    status.hasBadGradient = status.hasBadGradient & windowIs(b, Window::Clean);
  // The guard against a zero norm is that of PyTorch's clip_grad_norm_.
  Tensor clip =
      maxNorm ? minimum(maxNorm->convertToDouble() / (status.norm + 1e-6), 1)
              : status.norm.filled(1);
  status.publish();

  storeBuffersIf(status.applied);
  returnGradients(update, gradients);
  DenseMap<Operation *, Tensor> forCustomRules;
  for (auto [parameter, gradient] : llvm::zip(parameters, gradients)) {
    b.setLoc(parameter.getLoc());
    Tensor clipped = gradient * clip;
    if (states.lookup<OptimizerOp>(*parameter.getOptimizer()).getRule()) {
      forCustomRules[parameter] = clipped;
      continue;
    }
    Tensor weight = loadWeight(b, parameter).widened();
    storeWeight(
        parameter,
        applyUpdateRule(states, parameter, weight, clipped, status.applied),
        status.applied);
  }
  for (Operation *rule : findUpdateRules(module))
    applyCustomRule(cast<func::FuncOp>(rule), forCustomRules, status.applied);
  b.setLoc(update.getLoc());
}

void Expander::returnGradients(UpdateOp update, ArrayRef<Tensor> gradients) {
  if (!keepsGradients)
    return;
  SmallVector<AddedResult> results;
  for (auto [parameter, gradient] : llvm::zip(parametersOf(update), gradients))
    results.push_back({gradient,
                       {names::kName, StringAttr::get(module.getContext(),
                                                      parameter.getSymName() +
                                                          ":gradient")}});
  returnAlso(update->getParentOfType<func::FuncOp>(), results);
}

/// Copies the rule, with each of its stores under the condition `applied`.
void Expander::applyCustomRule(func::FuncOp rule,
                               const DenseMap<Operation *, Tensor> &gradients,
                               Tensor applied) {
  TensorBuilder &b = applied.getBuilder();
  IRMapping copies;
  for (BlockArgument argument : rule.getArguments()) {
    auto name = rule.getArgAttrOfType<FlatSymbolRefAttr>(
        argument.getArgNumber(), names::kGradientOf);
    Tensor gradient = gradients.lookup(states.lookup(name.getValue()));
    copies.map(Value(argument),
               Value(gradient ? gradient : b.constant(typeOf(argument), 0)));
  }
  for (Operation &op : rule.front().without_terminator()) {
    b.setLoc(op.getLoc());
    if (auto store = dyn_cast<StoreOp>(op)) {
      StateOp state = states.lookup(store.getState());
      Value next = copies.lookup(store.getValue());
      // A 16-bit weight is rounded stochastically, in place of the rule's cast.
      auto narrowing = next.getDefiningOp<arith::TruncFOp>();
      if (state.getOptimizer())
        storeWeight(state, b(narrowing ? narrowing.getIn() : next).widened(),
                    applied);
      else
        b.store(state, select(applied, b(next), b.load(state)));
    } else if (auto load = dyn_cast<LoadOp>(op);
               load && states.lookup(load.getState()).getOptimizer()) {
      Tensor weight = loadWeight(b, states.lookup(load.getState()));
      copies.map(load.getResult(), Value(weight.to(elementOf(load))));
    } else {
      b.clone(op, copies);
    }
  }
}

void Expander::storeBuffersIf(Tensor condition) {
  TensorBuilder &b = condition.getBuilder();
  for (StoreOp store : bufferStores(*b.getBlock())) {
    StateOp buffer = states.lookup(store.getState());
    b.store(buffer, select(condition, b(store.getValue()), b.load(buffer)));
    store.erase();
  }
}

StateOp Expander::masterOf(StateOp parameter) const {
  StateOp copy = narrowCopies.lookup(parameter);
  return copy && level == OptLevel::O3 ? copy : parameter;
}

/// The weight that an update starts from, which at O3 has 16 bits.
Tensor Expander::loadWeight(TensorBuilder &b, StateOp parameter) {
  Tensor weight = b.load(masterOf(parameter));
  return level == OptLevel::O3 && elementOf(weight).isF32()
             ? weight.to(narrowType)
             : weight;
}

void Expander::storeWeight(StateOp parameter, Tensor next, Tensor applied) {
  TensorBuilder &b = applied.getBuilder();
  StateOp copy = narrowCopies.lookup(parameter), master = masterOf(parameter);
  Tensor old = b.load(master);
  Type held = level == OptLevel::O3 && elementOf(old).isF32() ? narrowType
                                                              : elementOf(old);
  if (!held.isF32()) {
    // By name, so that a parameter's stream is the same in every program.
    auto stream =
        int64_t(llvm::xxh3_64bits(parameter.getSymName()) | 1ULL << 63);
    next = roundStochastically(next, cast<FloatType>(held), stream);
  }

  Tensor kept = select(applied, next.to(elementOf(old)), old);
  b.store(master, kept);
  if (master == copy)
    b.store(parameter, select(applied, next.widened(), b.load(parameter)));
  else if (copy)
    b.store(copy, kept.to(narrowType));
}

void Expander::buildRefresh() {
  auto builder = OpBuilder::atBlockEnd(module.getBody());
  auto refresh = func::FuncOp::create(builder, module.getLoc(), names::kRefresh,
                                      builder.getFunctionType({}, {}));
  builder.setInsertionPointToEnd(refresh.addEntryBlock());
  TensorBuilder b(func::ReturnOp::create(builder, module.getLoc()));
  for (auto [parameter, copy] : narrowCopies)
    b.store(copy, b.load(parameter).to(narrowType));
}

namespace {
struct ExpandOptimizerPass : impl::ExpandOptimizerBase<ExpandOptimizerPass> {
  using Base::Base;

  void runOnOperation() override {
    if (findForward(getOperation()))
      return;
    UpdateOp update = findUpdate(getOperation());
    if (!update)
      return signalPassFailure();
    Expander(getOperation(), {level, dtype, ranks, bucketBytes, weightCopies,
                              stageBuffers, keepGradients})
        .run(update->getParentOfType<func::FuncOp>());
  }
};
} // namespace
} // namespace ampc
