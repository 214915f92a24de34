#include "ampc/Analysis/Decisions.h"

#include "ampc/Analysis/IndexSpace.h"
#include "ampc/Analysis/Piecewise.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/Rules/Adjoints.h"

using namespace mlir;
using namespace ampc;

/// Enough for a distance or for scores with noise, and too few to run down a
/// residual stream.
static constexpr int kMostSums = 3;

namespace {
/// What a value bears on: nothing that trains, indices or masks that leave the
/// function, or the loss.
enum class Reach { Nothing, Indices, Loss };

/// A decision that a value's digits go into.
struct Need {
  Reach reach = Reach::Nothing;
  /// How many more sums of activations it goes back through.
  int sumsLeft = 0;
  Operation *decision = nullptr;
};
} // namespace

static bool keepsOrder(Operation *op) {
  return isa_and_present<ReshapeOp, TransposeOp, DetachOp, SoftmaxOp,
                         LogSoftmaxOp, SigmoidOp>(op);
}

/// The earliest tensor that ranks its elements as this one does.
static Value scoresOf(Value value) {
  while (keepsOrder(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

/// As `scoresOf`, of which the value may be only a part.
static Value wholeScoresOf(Value value) {
  while (keepsOrder(value.getDefiningOp()) || isView(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

/// Whether nothing but the order of `scores` decides these positions.
static bool onlyRanks(Value positions, Value scores) {
  constexpr size_t kMostValues = 32;
  bool ranks = false;
  SetVector<Value> sources;
  sources.insert(positions);
  for (size_t next = 0; next < sources.size(); ++next) {
    Operation *op = sources[next].getDefiningOp();
    if (!op || next == kMostValues)
      return false;
    if (llvm::none_of(op->getOperands(), isFloat))
      sources.insert_range(op->getOperands());
    else if (scoresOf(op->getOperand(0)) == scoresOf(scores))
      ranks = true;
    else
      return false;
  }
  return ranks;
}

/// The tensor from which the op picks the elements that rank first, by
/// `positions`. That is continuous, as `x.max(dim).values` is. Null otherwise.
static Value pickedByRank(OpOperand &positions) {
  Operation *op = positions.getOwner();
  Value source;
  if (auto gather = dyn_cast<GatherOp>(op);
      gather && &positions == &gather.getIndicesMutable())
    source = gather.getSource();
  else if (auto choice = dyn_cast<arith::SelectOp>(op);
           choice && &positions == &choice.getConditionMutable() &&
           llvm::all_of(op->getUsers(), llvm::IsaPred<ReduceOp>))
    source = choice.getTrueValue();
  return source && onlyRanks(positions.get(), source) ? source : Value();
}

/// Whether it is `x - x.detach()`, which has a gradient and no value.
static bool isZero(Operation *op) {
  auto attached = [](Value value) {
    auto detach = value.getDefiningOp<DetachOp>();
    return detach ? detach.getSource() : value;
  };
  return isa<arith::SubFOp>(op) &&
         attached(op->getOperand(0)) == attached(op->getOperand(1));
}

/// Whether it rounds a logarithm to take a power of the base out, as the
/// spelling of `log2` does. Any power near the right one gives the same result.
static bool picksExponent(math::RoundEvenOp op) {
  Value value = scoresOf(op.getOperand());
  if (auto quotient = value.getDefiningOp<arith::DivFOp>())
    value = quotient.getLhs();
  auto logarithm = value.getDefiningOp<math::LogOp>();
  return logarithm && logarithm.getOperand().getDefiningOp<DetachOp>();
}

/// Whether the op has a column for each of more classes than it has inputs.
static bool isVocabularyHead(Operation *op) {
  auto product = dyn_cast<MatmulOp>(op);
  return product &&
         shapeOf(product).back() > shapeOf(product.getLhs()).back() &&
         Adjoints::isWeight(product.getRhs());
}

namespace {
class Finder {
public:
  Finder(func::FuncOp function, const Ranges &ranges)
      : function(function), ranges(ranges) {}

  DenseMap<Operation *, Operation *> run() {
    Block &body = function.front();
    findActivations(body);
    seed(body.getTerminator());
    for (Operation &op : llvm::reverse(body))
      spreadReach(&op);
    DenseMap<Operation *, Operation *> found;
    for (Operation &op : llvm::reverse(body)) {
      if (!isa<MatrixOp>(op)) {
        spreadNeed(&op);
        continue;
      }
      Need need = needs.lookup(op.getResult(0));
      if (need.reach == Reach::Loss ||
          (need.reach == Reach::Indices && !isVocabularyHead(&op)))
        found[&op] = need.decision;
    }
    return found;
  }

private:
  void findActivations(Block &body) {
    for (BlockArgument input : body.getArguments())
      if (Adjoints::isWeight(input) ||
          function.getArgAttr(input.getArgNumber(), names::kWantsGradient))
        activations.insert(input);
    for (Operation &op : body)
      if (isa<MatrixOp, LoadOp>(op) ||
          llvm::any_of(op.getOperands(), [&](Value operand) {
            return activations.contains(operand);
          }))
        activations.insert_range(
            llvm::make_filter_range(op.getResults(), isFloat));
  }

  void seed(Operation *end) {
    if (function.getName() == names::kTrain) {
      for (Value loss : end->getOperands().take_front())
        reaches[loss] = Reach::Loss;
      return;
    }
    // A lone number that is no activation is a metric.
    for (Value output : end->getOperands()) {
      if (activations.contains(output)) {
        reaches[output] = Reach::Loss;
        classified.insert(wholeScoresOf(output));
      } else if (sizeOf(output) > 1) {
        reaches[output] = Reach::Indices;
      }
    }
  }

  void spreadReach(Operation *op) {
    auto raise = [&](Value value, Reach reach) {
      reaches[value] = std::max(reaches.lookup(value), reach);
    };
    if (auto custom = dyn_cast<CustomGradientOp>(op)) {
      for (auto [value, result] :
           llvm::zip(custom.getValues(), op->getResults()))
        raise(value, reaches.lookup(result));
      return;
    }
    Reach reach = Reach::Nothing;
    for (Value result : op->getResults())
      reach = std::max(reach, reaches.lookup(result));
    if (reach == Reach::Nothing || isZero(op))
      return;
    if (isa<CrossEntropyOp, LogSoftmaxOp>(op))
      classified.insert(wholeScoresOf(op->getOperand(0)));
    if (isa<SortOp>(op))
      gates.insert(wholeScoresOf(op->getOperand(0)));
    for (OpOperand &operand : op->getOpOperands()) {
      if (Value source = pickedByRank(operand))
        gates.insert(wholeScoresOf(source));
      else
        raise(operand.get(), reach);
    }
  }

  bool decides(Operation *op) const {
    if (auto comparison = dyn_cast<arith::CmpFOp>(op))
      return causesJump(comparison, ranges);
    if (auto rounding = dyn_cast<math::RoundEvenOp>(op))
      return !picksExponent(rounding);
    return isa<ArgSortOp, ArgMaxPoolOp, SearchSortedOp, arith::FPToSIOp,
               math::FloorOp, math::CeilOp, math::TruncOp>(op);
  }

  Need raisedBy(Operation *op) const {
    Reach reach = reaches.lookup(op->getResult(0));
    if (reach == Reach::Nothing || !decides(op))
      return {};
    Value scores = wholeScoresOf(op->getOperand(0));
    bool isPrediction = reach == Reach::Indices &&
                        classified.contains(scores) && !gates.contains(scores);
    return isPrediction ? Need() : Need{reach, kMostSums, op};
  }

  Need inheritedBy(Operation *op) const {
    Need need = needs.lookup(op->getResult(0));
    // Errors average out in a sum of everything.
    if (auto reduce = dyn_cast<ReduceOp>(op);
        reduce && reduce.getCombiner() == Combiner::Sum && sizeOf(reduce) == 1)
      return {};
    auto isTerm = [&](Value operand) {
      return activations.contains(operand) &&
             !operand.getDefiningOp<BroadcastOp>();
    };
    if (isa<arith::AddFOp, arith::SubFOp>(op) &&
        llvm::all_of(op->getOperands(), isTerm) && need.sumsLeft-- == 0)
      return {};
    return need;
  }

  void spreadNeed(Operation *op) {
    auto raise = [&](Value value, Need need) {
      if (!need.decision || !isFloat(value))
        return;
      Need &known = needs[value];
      if (std::tie(need.reach, need.sumsLeft) >
          std::tie(known.reach, known.sumsLeft))
        known = need;
    };
    if (auto custom = dyn_cast<CustomGradientOp>(op)) {
      for (auto [value, result] :
           llvm::zip(custom.getValues(), op->getResults()))
        raise(value, needs.lookup(result));
    } else if (op->getNumResults() == 1) {
      for (Need need : {raisedBy(op), inheritedBy(op)})
        for (Value operand : op->getOperands())
          raise(operand, need);
    }
  }

  func::FuncOp function;
  const Ranges &ranges;
  /// The floats that follow from weights or products with no integer between.
  DenseSet<Value> activations;
  /// The scores that a classifier's loss reads, or may read outside, and those
  /// whose first-ranked values are used, as a router's are.
  DenseSet<Value> classified, gates;
  DenseMap<Value, Reach> reaches;
  DenseMap<Value, Need> needs;
};
} // namespace

DenseMap<Operation *, Operation *> ampc::findDecisions(func::FuncOp function,
                                                       const Ranges &ranges) {
  return Finder(function, ranges).run();
}
