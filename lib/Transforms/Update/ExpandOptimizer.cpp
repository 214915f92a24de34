#include "Buckets.h"
#include "ShardedUpdate.h"
#include "UpdateRules.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Passes.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_EXPANDOPTIMIZER
#include "ampc/Transforms/Passes.h.inc"

namespace {
using Window = runtime::WindowCondition;

/// One gradient for each parameter, or this rank's part of it.
struct Gradients {
  SmallVector<Tensor> tensors;
  /// Of the whole gradients.
  Tensor squares;
};

class Expander {
public:
  Expander(ModuleOp module, const ExpandOptimizerOptions &options)
      : module(module), states(module), shards(options),
        weights(module, states, shards, options), ranks(options.ranks),
        bucketBytes(options.bucketBytes), stagesBuffers(options.stageBuffers),
        keepsGradients(options.keepGradients) {
    if (auto training = findOp<TrainingOp>(*module.getBody())) {
      window = int64_t(training.getAccumulate());
      maxNorm = training.getMaxGradNorm();
    }
  }

  LogicalResult run(func::FuncOp train) {
    if (shards.isSharded() && failed(splitMoments(module, shards)))
      return failure();
    for (auto optimizer : module.getOps<OptimizerOp>())
      declareHyperparameters(states, optimizer);
    states.declareCounter(control::kSeed);
    weights.redirectReads(train.front());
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
    weights.buildRefresh();
    eraseUpdateRules(module);
    return success();
  }

private:
  using Ending = void (Expander::*)(TensorBuilder &, UpdateOp, StepStatus &);

  void readStagedBuffers(Block &body);
  void expand(Block &body, Ending ending);
  void accumulate(TensorBuilder &b, UpdateOp update, StepStatus &status);
  void commit(TensorBuilder &b, UpdateOp update, StepStatus &status);
  SmallVector<Tensor> takeSums(UpdateOp update, ArrayRef<Tensor> latest);
  Gradients meanOverRanks(TensorBuilder &b, UpdateOp update,
                          StepStatus &status);
  Gradients partsOfMean(TensorBuilder &b, UpdateOp update, StepStatus &status,
                        bool endsWindow);
  std::vector<CustomRule>
  beginCustomRules(UpdateOp update, ArrayRef<Tensor> gradients, Tensor clip);
  void storeBuffersIf(Tensor condition);
  void returnGradients(UpdateOp update, ArrayRef<Tensor> gradients);

  SmallVector<StateOp> parametersOf(UpdateOp update) const {
    return llvm::map_to_vector(
        update.getParameters().getAsValueRange<FlatSymbolRefAttr>(),
        [&](StringRef name) { return states.lookup(name); });
  }
  bool hasCustomRule(StateOp parameter) const {
    return states.lookup<OptimizerOp>(*parameter.getOptimizer())
        .getRule()
        .has_value();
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
  Shards shards;
  Weights weights;
  int64_t ranks, bucketBytes, window = 1;
  bool stagesBuffers, keepsGradients;
  std::optional<APFloat> maxNorm;
};
} // namespace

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

/// Adds the window's earlier gradients, and empties their sums.
SmallVector<Tensor> Expander::takeSums(UpdateOp update,
                                       ArrayRef<Tensor> latest) {
  SmallVector<Tensor> totals(latest);
  if (window == 1)
    return totals;
  for (auto [parameter, total] : llvm::zip(parametersOf(update), totals)) {
    TensorBuilder &b = total.getBuilder();
    StateOp sum = accumulated(parameter, total);
    total = b.load(sum) + total;
    b.store(sum, total.filled(0));
  }
  return totals;
}

/// The whole window's, with one sum over the ranks.
Gradients Expander::meanOverRanks(TensorBuilder &b, UpdateOp update,
                                  StepStatus &status) {
  // A NaN loss must not take the blame for an earlier micro-batch's overflow.
  // Ranks do without this, as it would keep their gradients beside the sums.
  if (window > 1 && ranks == 1)
    status.inspect(sumOfSquares(b, gradientsOf(b, update)));
  SmallVector<Tensor> gradients = takeSums(update, gradientsOf(b, update));
  if (ranks > 1) {
    gradients.push_back(status.failureCounts());
    gradients = sumInBuckets(b, gradients, bucketBytes);
    status.agree(gradients.pop_back_val());
  }
  if (window * ranks > 1)
    for (Tensor &gradient : gradients)
      gradient = gradient * (1.0 / double(window * ranks));
  return {gradients, sumOfSquares(b, gradients)};
}

/// This rank's parts of the mean over the ranks: of this call's gradients, or
/// of the whole window's. So the window's sums suit any number of ranks.
Gradients Expander::partsOfMean(TensorBuilder &b, UpdateOp update,
                                StepStatus &status, bool endsWindow) {
  ShardedUpdate sharded(b, update, states, shards);
  SmallVector<Tensor> parts = sharded.partsOfMean();
  if (endsWindow && window > 1) {
    parts = takeSums(update, parts);
    for (Tensor &part : parts)
      part = part * (1.0 / double(window));
  }
  return {parts, sharded.sumOfSquares(parts, status)};
}

/// A gradient that is not finite stays so in the sum, and skips the window. It
/// is noticed here all the same, while its batch is at hand for a diagnosis.
void Expander::accumulate(TensorBuilder &b, UpdateOp update,
                          StepStatus &status) {
  SmallVector<Tensor> latest = gradientsOf(b, update);
  if (shards.isSharded()) {
    Gradients parts = partsOfMean(b, update, status, /*endsWindow=*/false);
    status.inspect(parts.squares);
    latest = parts.tensors;
  } else {
    status.inspect(sumOfSquares(b, latest));
    if (ranks > 1)
      status.agree(b.make<SumRanksOp>(status.failureCounts()));
  }
  Tensor wasClean = windowIs(b, Window::Clean);
  status.hasBadGradient = status.hasBadGradient & wasClean;
  returnGradients(update, gradientsOf(b, update));
  status.publish();
  for (auto [parameter, gradient] : llvm::zip(parametersOf(update), latest)) {
    StateOp sum = accumulated(parameter, gradient);
    b.store(sum, b.load(sum) + gradient);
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
  auto [gradients, squares] =
      shards.isSharded() ? partsOfMean(b, update, status, /*endsWindow=*/true)
                         : meanOverRanks(b, update, status);
  if (window > 1)
    for (StringRef name : {control::kWindow, control::kWindowCondition})
      b.store(states.declareCounter(name), b.scalar(b.getI64Type(), 0));

  // The overflow of an argument's gradient leaves no trace in the sums.
  if (window > 1)
    status.areGradientsFinite =
        status.areGradientsFinite & logicalNot(windowIs(b, Window::Overflowed));
  status.judge(squares);
  if (window > 1)
    status.hasBadGradient = status.hasBadGradient & windowIs(b, Window::Clean);
  // The guard against a zero norm is that of PyTorch's clip_grad_norm_.
  Tensor clip =
      maxNorm ? minimum(maxNorm->convertToDouble() / (status.norm + 1e-6), 1)
              : status.norm.filled(1);
  Operation *judged = update->getPrevNode();
  std::vector<CustomRule> rules = beginCustomRules(update, gradients, clip);
  status.takeUpdateAssertions();
  status.publish();

  storeBuffersIf(status.applied);
  ShardedUpdate sharded(b, update, states, shards);
  if (keepsGradients)
    returnGradients(update, sharded.gathered(gradients));
  for (auto [parameter, gradient] : llvm::zip(parameters, gradients)) {
    if (hasCustomRule(parameter))
      continue;
    b.setLoc(parameter.getLoc());
    Tensor clipped = gradient * clip;
    Tensor weight = weights.load(b, parameter).widened();
    weights.store(
        parameter,
        applyUpdateRule(states, parameter, weight, clipped, status.applied),
        status.applied);
  }
  for (CustomRule &rule : rules)
    rule.copyUpdate(status.applied);
  b.setLoc(update.getLoc());
  if (shards.isSharded())
    sharded.gatherAndThenStore(weights, gradients, judged, status.applied);
}

/// Copies as much of each custom rule as the step's status depends on.
std::vector<CustomRule> Expander::beginCustomRules(UpdateOp update,
                                                   ArrayRef<Tensor> gradients,
                                                   Tensor clip) {
  TensorBuilder &b = clip.getBuilder();
  Location loc = b.getLoc();
  DenseMap<Operation *, Tensor> clipped;
  for (auto [parameter, gradient] :
       llvm::zip(parametersOf(update), gradients)) {
    b.setLoc(parameter.getLoc());
    if (hasCustomRule(parameter))
      clipped[parameter] = gradient * clip;
  }
  std::vector<CustomRule> rules;
  DenseSet<StringRef> begun;
  for (auto optimizer : module.getOps<OptimizerOp>())
    if (optimizer.getRule() && begun.insert(*optimizer.getRule()).second)
      rules.emplace_back(b, states, weights, shards, optimizer, clipped)
          .copyAssertions();
  b.setLoc(loc);
  return rules;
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

void Expander::storeBuffersIf(Tensor condition) {
  TensorBuilder &b = condition.getBuilder();
  for (StoreOp store : bufferStores(*b.getBlock())) {
    StateOp buffer = states.lookup(store.getState());
    b.store(buffer, select(condition, b(store.getValue()), b.load(buffer)));
    store.erase();
  }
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
    Expander expander(getOperation(),
                      {level, dtype, ranks, rank, shard,
                       llvm::to_vector(unsharded), bucketBytes, weightCopies,
                       stageBuffers, keepGradients});
    if (failed(expander.run(update->getParentOfType<func::FuncOp>())))
      return signalPassFailure();
    if (shard && ranks > 1)
      getOperation()->setAttr(
          names::kShard,
          StringAttr::get(&getContext(),
                          "rank " + Twine(rank) + " of " + Twine(ranks)));
  }
};
} // namespace
} // namespace ampc
