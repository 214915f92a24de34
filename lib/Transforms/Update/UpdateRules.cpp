#include "UpdateRules.h"

#include "ampc/Dialect/IR/Names.h"

using namespace mlir;
using namespace ampc;

void ampc::declareHyperparameters(StateTable &states, OptimizerOp optimizer) {
  if (optimizer.getAlgorithm() == Algorithm::Custom)
    return;
  Builder builder(optimizer.getContext());
  auto declare = [&](StringRef name, std::optional<APFloat> value) {
    if (value)
      states.declareScalar(
          Role::Hyperparameter, optimizer.getSymName() + ":" + name,
          builder.getF32FloatAttr(float(value->convertToDouble())));
  };
  declare("lr", optimizer.getLr());
  declare("weight_decay", optimizer.getWeightDecay());
  declare("momentum", optimizer.getMomentum());
  declare("dampening", optimizer.getDampening());
  if (optimizer.getAlgorithm() == Algorithm::SGD)
    return;
  if (optimizer.getAlgorithm() == Algorithm::RMSprop) {
    declare("alpha", optimizer.getAlpha());
  } else {
    declare("beta1", optimizer.getBeta1());
    declare("beta2", optimizer.getBeta2());
  }
  declare("eps", optimizer.getEps());
}

namespace {
/// What an update rule may read and write.
struct Context {
  Tensor setting(StringRef name) {
    return applied.getBuilder().load(
        states.lookup(optimizer.getSymName() + ":" + name));
  }

  /// Gives a moment shaped as `like` its next value, and returns that.
  Tensor advance(StringRef name, Value like,
                 function_ref<Tensor(Tensor)> next) {
    TensorBuilder &b = applied.getBuilder();
    StateOp state = states.declare(
        Role::Moment, parameter.getSymName() + ":" + name, typeOf(like));
    Tensor old = b.load(state), value = next(old);
    b.store(state, select(applied, value, old));
    return value;
  }

  /// Counts this step, as a float, as PyTorch does.
  Tensor countStep() {
    return advance("step", setting("lr"), [](Tensor step) { return step + 1; });
  }

  StateTable &states;
  StateOp parameter;
  OptimizerOp optimizer;
  Tensor applied;
};
} // namespace

static Tensor sgd(Context &context, Tensor weight, Tensor gradient) {
  OptimizerOp optimizer = context.optimizer;
  if (optimizer.getMomentum()) {
    Tensor momentum = context.setting("momentum"), fresh = gradient;
    // The first step is not dampened.
    if (optimizer.getDampening())
      fresh = gradient * select(equal(context.countStep(), 1), 1,
                                1 - context.setting("dampening"));
    Tensor velocity =
        context.advance("momentum_buffer", weight,
                        [&](Tensor old) { return old * momentum + fresh; });
    gradient =
        optimizer.getNesterov() ? gradient + velocity * momentum : velocity;
  }
  return weight - gradient * context.setting("lr");
}

static Tensor adam(Context &context, Tensor weight, Tensor gradient) {
  Tensor beta1 = context.setting("beta1"), beta2 = context.setting("beta2");
  Tensor mean = context.advance("exp_avg", weight, [&](Tensor old) {
    return old + (gradient - old) * (1 - beta1);
  });
  Tensor square = context.advance("exp_avg_sq", weight, [&](Tensor old) {
    return old * beta2 + gradient * gradient * (1 - beta2);
  });
  if (context.optimizer.getAmsgrad())
    square = context.advance("max_exp_avg_sq", weight,
                             [&](Tensor old) { return maximum(old, square); });

  // In f32, `1 - pow(beta, step)` would lose most of its digits early on.
  Tensor step = context.countStep();
  auto correction = [&](Tensor beta) {
    return -(step * beta.apply<math::LogOp>()).apply<math::ExpM1Op>();
  };
  Tensor deviation =
      square.apply<math::SqrtOp>() * correction(beta2).apply<math::RsqrtOp>();
  return weight - mean / (deviation + context.setting("eps")) *
                      (context.setting("lr") / correction(beta1));
}

static Tensor rmsprop(Context &context, Tensor weight, Tensor gradient) {
  // The rule has no use for the count, but PyTorch's state has one.
  context.countStep();
  Tensor alpha = context.setting("alpha");
  Tensor square = context.advance("square_avg", weight, [&](Tensor old) {
    return old * alpha + gradient * gradient * (1 - alpha);
  });
  if (context.optimizer.getCentered()) {
    Tensor mean = context.advance("grad_avg", weight, [&](Tensor old) {
      return old + (gradient - old) * (1 - alpha);
    });
    // Under a steady gradient, rounding can take the variance below zero.
    square = maximum(square - mean * mean, 0);
  }
  Tensor change =
      gradient / (square.apply<math::SqrtOp>() + context.setting("eps"));
  if (context.optimizer.getMomentum())
    change = context.advance("momentum_buffer", weight, [&](Tensor old) {
      return old * context.setting("momentum") + change;
    });
  return weight - change * context.setting("lr");
}

Tensor ampc::applyUpdateRule(StateTable &states, StateOp parameter,
                             Tensor weight, Tensor gradient, Tensor applied) {
  auto optimizer = states.lookup<OptimizerOp>(*parameter.getOptimizer());
  Context context{states, parameter, optimizer, applied};
  if (optimizer.getMaximize())
    gradient = -gradient;
  if (optimizer.getWeightDecay()) {
    Tensor decay = context.setting("weight_decay");
    if (optimizer.getAlgorithm() == Algorithm::AdamW)
      weight = weight * (1 - context.setting("lr") * decay);
    else
      gradient = gradient + weight * decay;
  }
  if (optimizer.getAlgorithm() == Algorithm::SGD)
    return sgd(context, weight, gradient);
  if (optimizer.getAlgorithm() == Algorithm::RMSprop)
    return rmsprop(context, weight, gradient);
  return adam(context, weight, gradient);
}

/// Whether the op computes a part of its result from the same parts of its
/// operands. python/ampc/_update/rule.py has the same test.
static bool worksOnParts(Operation &op) {
  auto isSingle = [](Value value) { return sizeOf(value) == 1; };
  if (auto constant = dyn_cast<arith::ConstantOp>(op))
    return isa<SplatElementsAttr>(constant.getValue());
  if (isa<BroadcastOp>(op))
    return isSingle(op.getOperand(0));
  return op.hasTrait<OpTrait::Elementwise>() ||
         isa<LoadOp, StoreOp, RandomOp>(op) ||
         (llvm::all_of(op.getOperands(), isSingle) &&
          llvm::all_of(op.getResults(), isSingle));
}

static LogicalResult splitMoment(StateOp moment, RankedTensorType part) {
  ElementsAttr initial = moment.getInitialAttr();
  if (auto splat = dyn_cast_if_present<SplatElementsAttr>(initial))
    moment.setInitialAttr(splat.resizeSplat(part));
  else if (initial && part != moment.getType())
    return emitError(moment.getLoc(), "ranks cannot split @")
           << moment.getSymName() << ", since its initial values differ";
  moment.setType(part);
  return success();
}

LogicalResult ampc::splitMoments(ModuleOp module, const Shards &shards) {
  StateTable states(module);
  SetVector<StateOp> moments;
  for (auto optimizer : module.getOps<OptimizerOp>()) {
    if (!optimizer.getRule() || !shards.splitsStateOf(optimizer.getSymName()))
      continue;
    for (Operation &op :
         states.lookup<func::FuncOp>(*optimizer.getRule()).front()) {
      if (!worksOnParts(op))
        return emitError(op.getLoc(), "ranks cannot split the state of @")
               << optimizer.getSymName() << ", since " << op.getName()
               << " is not elementwise. Name it in the option unsharded";
      if (auto name = op.getAttrOfType<FlatSymbolRefAttr>("state"))
        if (StateOp state = states.lookup(name.getValue());
            state.getRole() == Role::Moment)
          moments.insert(state);
    }
  }
  for (LoadOp load : findTrain(module).getOps<LoadOp>())
    if (moments.contains(states.lookup(load.getState())) && sizeOf(load) > 1)
      return emitError(load.getLoc(), "ranks cannot split @")
             << load.getState() << ", since the forward pass reads it";
  return success(llvm::all_of(moments, [&](StateOp moment) {
    return succeeded(splitMoment(moment, shards.partOf(moment.getType())));
  }));
}

CustomRule::CustomRule(TensorBuilder &b, StateTable &states, Weights &weights,
                       const Shards &shards, OptimizerOp optimizer,
                       const DenseMap<Operation *, Tensor> &gradients)
    : b(b), states(states), weights(weights), shards(shards),
      isSplit(shards.splitsStateOf(optimizer.getSymName())),
      rule(states.lookup<func::FuncOp>(optimizer.getRuleAttr().getValue())) {
  for (BlockArgument argument : rule.getArguments()) {
    auto name = rule.getArgAttrOfType<FlatSymbolRefAttr>(
        argument.getArgNumber(), names::kGradientOf);
    Tensor gradient = gradients.lookup(states.lookup(name.getValue()));
    if (!gradient)
      gradient = b.constant(
          isSplit ? shards.partOf(argument.getType()) : typeOf(argument), 0);
    copies.map(Value(argument), Value(gradient));
  }
  for (Operation &op : llvm::reverse(rule.front()))
    if (isa<AssertOp>(op) || llvm::any_of(op.getUsers(), [&](Operation *user) {
          return early.contains(user);
        }))
      early.insert(&op);
}

Tensor CustomRule::load(StateOp state) {
  if (state.getOptimizer() &&
      shards.splitsStateOf(*state.getOptimizer()) == isSplit)
    return weights.load(b, state);
  bool isWhole = !isSplit || state.getRole() == Role::Moment;
  return isWhole ? b.load(state) : shards.partOf(b.load(state));
}

void CustomRule::copy(Operation &op) {
  b.setLoc(op.getLoc());
  // A rule that widens a 16-bit weight gets its master.
  auto read = isa<arith::ExtFOp>(op) ? op.getOperand(0).getDefiningOp<LoadOp>()
                                     : dyn_cast<LoadOp>(op);
  if (read) {
    Tensor value = load(states.lookup(read.getState()));
    copies.map(op.getResult(0), Value(value.to(elementOf(op.getResult(0)))));
    return;
  }
  Operation *clone = b.clone(op, copies);
  if (isSplit && op.getNumResults() == 1) {
    RankedTensorType part = shards.partOf(op.getResult(0).getType());
    clone->getResult(0).setType(part);
    if (auto constant = dyn_cast<arith::ConstantOp>(clone))
      constant.setValueAttr(
          cast<SplatElementsAttr>(constant.getValue()).resizeSplat(part));
  }
}

void CustomRule::copyAssertions() {
  for (Operation &op : rule.front())
    if (early.contains(&op))
      copy(op);
}

void CustomRule::copyUpdate(Tensor applied) {
  for (Operation &op : rule.front().without_terminator()) {
    auto store = dyn_cast<StoreOp>(op);
    if (!store) {
      if (!early.contains(&op))
        copy(op);
      continue;
    }
    b.setLoc(op.getLoc());
    StateOp state = states.lookup(store.getState());
    Value next = copies.lookup(store.getValue());
    // A 16-bit weight is rounded as its level asks, in place of the rule's
    // cast.
    auto narrowing = next.getDefiningOp<arith::TruncFOp>();
    if (state.getOptimizer())
      weights.store(state, b(narrowing ? narrowing.getIn() : next).widened(),
                    applied);
    else
      b.store(state, select(applied, b(next), b.load(state)));
  }
}
