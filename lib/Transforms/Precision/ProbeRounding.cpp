// Measures what each matrix op's own rounding does to the values that use it.
//
// Each 16-bit op gets a twin: the same op on the same operands times a factor,
// with the result divided again. In exact arithmetic the two agree. In 16 bits
// they round differently, so they differ by about the square root of two times
// the error of either. All other arithmetic is repeated on the twins' results,
// up to the next 16-bit ops and the loss, where the two are compared. A twin
// reads the original's operands, so no error is inherited from an earlier
// layer, unless the option `inherits` asks for the total.

#include "Autodiff/Backpropagate.h"
#include "Measurements.h"
#include "ModuleUtils.h"
#include "ampc/Analysis/Activity.h"
#include "ampc/Analysis/IndexSpace.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/IR/Origin.h"
#include "ampc/Dialect/Rules/Adjoints.h"
#include "ampc/Transforms/Precision/Widths.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_PROBEROUNDING
#include "ampc/Transforms/Passes.h.inc"

/// Multiplies ahead of any transpose, which so remains a view.
static Tensor scaledAtSource(Tensor value, Tensor factor) {
  TensorBuilder &b = value.getBuilder();
  Operation *view = value.getDefiningOp();
  if (!onlyMovesElements(view))
    return value * factor;
  Value source = scaledAtSource(b(view->getOperand(0)), factor);
  Operation *copy = b.clone(*view);
  copy->setOperand(0, source);
  return b(copy->getResult(0));
}

/// A frozen 16-bit weight is never rounded.
static bool isExact(Value operand) {
  return stripViews(operand).getDefiningOp<arith::ExtFOp>() &&
         Adjoints::isWeight(operand);
}

/// Scales the twin's operands so that its result keeps its meaning, and returns
/// the factor that this result then has, if any.
static Tensor scaleOperands(MatrixOp twin, Tensor factor) {
  TensorBuilder &b = factor.getBuilder();
  auto scale = [&](unsigned operand, Tensor by) {
    twin->setOperand(operand, scaledAtSource(b(twin->getOperand(operand)), by));
  };
  if (isa<AttentionOp, RnnOp>(twin)) {
    scale(0, factor);
    scale(1, 1 / factor);
    if (isa<RnnOp>(twin))
      return {};
    scale(2, factor);
    return factor;
  }
  Tensor total;
  for (unsigned operand : {0U, 1U}) {
    if (!isExact(twin->getOperand(operand))) {
      scale(operand, factor);
      total = total ? total * factor : factor;
    }
  }
  return total;
}

namespace {
/// The magnitudes of a value's elements, and of their differences from the
/// twin's. Elements that are not finite, as under a mask, count as zero.
struct Deviation {
  static Deviation between(Tensor original, Tensor twin) {
    Tensor difference =
        (twin.widened() - original.widened()).apply<math::AbsFOp>();
    Tensor counts = isFinite(difference);
    return {select(counts, difference, 0),
            select(counts, original.widened().apply<math::AbsFOp>(), 0)};
  }
  Deviation map(function_ref<Tensor(Tensor)> change) const {
    return {change(difference), change(magnitude)};
  }

  Tensor difference, magnitude;
};

class TwinBuilder {
public:
  TwinBuilder(func::FuncOp function, bool isF16, bool inherits)
      : function(function), isF16(isF16), inherits(inherits),
        b(&function.front().front()), activity(function->getParentOp()) {}

  void run() {
    for (Operation *op :
         llvm::to_vector(llvm::make_pointer_range(function.front()))) {
      b.setLoc(op->getLoc());
      b.setInsertionPoint(op);
      if (auto matrixOp = dyn_cast<MatrixOp>(op))
        visitMatrixOp(matrixOp);
      else if (isa<func::ReturnOp>(op))
        compareOutcomes(op);
      else
        repeat(op);
    }
    measurements.returnFrom(function);
  }

private:
  bool hasTwin(Value value) const { return twins.contains(value); }

  SmallVector<int64_t> sourcesOf(ValueRange values) const {
    SetVector<int64_t> all;
    for (Value value : values)
      all.insert_range(sources.lookup(value));
    return all.takeVector();
  }

  /// Integers and booleans get no twin, so both sides make the same choices.
  void noteTwins(Operation *op, ValueRange values, ArrayRef<int64_t> from) {
    for (auto [result, twin] : llvm::zip_equal(op->getResults(), values)) {
      if (isFloat(result)) {
        twins.map(result, twin);
        sources[result] = llvm::to_vector(from);
      }
    }
  }

  int64_t record(ProbeRole role, Operation *op, StringRef what,
                 ArrayRef<int64_t> parents, const Deviation &deviation,
                 bool isNarrow = false) {
    NamedAttrList label;
    label.set("role", ProbeRoleAttr::get(b.getContext(), role));
    label.set("op", b.getStringAttr(what));
    if (Attribute name = op->getAttr(names::kOpName))
      label.set("subject", name);
    if (isNarrow)
      label.set("narrow", b.getUnitAttr());
    Deviation sums =
        deviation.map([](Tensor all) { return all.reduceAll(Combiner::Sum); });
    return measurements.add(label, b.getLoc(), parents,
                            {sums.difference, sums.magnitude});
  }

  /// One if the op's errors count in this run, and otherwise zero.
  Tensor newSwitch(Operation *op) {
    return b(appendArgument(
        function, RankedTensorType::get({}, b.getF32Type()), op->getLoc(),
        b.getNamedAttr(names::kName, b.getStringAttr("switch"))));
  }

  Operation *cloneOnTwins(Operation *op) {
    IRMapping operands;
    for (Value operand : op->getOperands())
      operands.map(operand, twins.lookupOrDefault(operand));
    return b.clone(*op, operands);
  }

  void repeat(Operation *op) {
    // A rounding to integers is a choice too. Its flips are no one op's error.
    if (isa<math::FloorOp, math::CeilOp, math::RoundEvenOp, math::TruncOp>(
            op) ||
        llvm::none_of(op->getOperands(),
                      [&](Value operand) { return hasTwin(operand); }))
      return;
    Operation *twin = cloneOnTwins(op);
    noteTwins(op, twin->getResults(), sourcesOf(op->getOperands()));
    arithmetic.emplace_back(op, twin);
  }

  void compareOperand(Operation *user, Value operand) {
    while (onlyMovesElements(operand.getDefiningOp()))
      operand = operand.getDefiningOp()->getOperand(0);
    if (hasTwin(operand) && compared.insert(operand).second)
      record(ProbeRole::Outcome, user, plainNameOf(user), sources[operand],
             Deviation::between(b(operand), b(twins.lookup(operand))));
  }

  /// Where all of an operand flushes to zero, so does all of its twin.
  void compareWithRounded(MatrixOp op) {
    for (OpOperand &operand : matrixOperandsOf(op)) {
      Tensor exact = elementsOf(b(withoutPadding(operand)));
      record(ProbeRole::Operand, op, plainNameOf(op), {},
             Deviation::between(exact, exact.to(b.getF16Type())));
    }
  }

  void addTwin(MatrixOp op) {
    // The fourth root of a half, which is far from any power of two, as is its
    // square.
    constexpr double kFactor = 0.8408964152537145;
    Tensor factor = 1 + newSwitch(op) * (kFactor - 1);
    auto twin = cast<MatrixOp>(inherits ? cloneOnTwins(op) : b.clone(*op));
    b.setInsertionPoint(twin);
    Tensor excess = scaleOperands(twin, factor);
    b.setInsertionPoint(op);
    SmallVector<Value> results(twin->getResults());
    if (excess)
      results.front() = b(results.front()) * (1 / excess);

    b.setInsertionPointAfter(op);
    // In f16 an overflow must show, as it makes the later comparisons void.
    Deviation own = Deviation::between(b(op->getResult(0)), b(results.front()));
    if (isF16)
      own.magnitude = b(op->getResult(0)).widened().apply<math::AbsFOp>();
    SmallVector<int64_t> parents =
        sourcesOf(inherits ? op->getOperands() : ValueRange());
    int64_t number = record(ProbeRole::Product, op, plainNameOf(op), parents,
                            own, widthOf(op) == Width::Narrow);
    noteTwins(op, results, {number});
  }

  /// An f32 op hands errors on, if its switch says so.
  void repeatWithSwitch(MatrixOp op) {
    SmallVector<int64_t> parents = sourcesOf(op->getOperands());
    if (parents.empty())
      return;
    Tensor isOn = less(0, newSwitch(op));
    IRMapping operands;
    for (Value operand : op->getOperands())
      if (hasTwin(operand))
        operands.map(operand,
                     Value(select(isOn, b(twins.lookup(operand)), b(operand))));
    Tensor zero = b.scalar(b.getF32Type(), 0);
    int64_t number =
        record(ProbeRole::Computed, op, plainNameOf(op), parents, {zero, zero});
    noteTwins(op, b.clone(*op, operands)->getResults(), {number});
  }

  void visitMatrixOp(MatrixOp op) {
    products.push_back(op->getResult(0));
    if (!inherits)
      for (OpOperand &operand : matrixOperandsOf(op))
        compareOperand(op, operand.get());
    if (!willBeNarrowed(op))
      return repeatWithSwitch(op);
    if (isF16 && !inherits)
      compareWithRounded(op);
    addTwin(op);
  }

  /// A loss is a weighted sum, in which errors cancel though they still reach
  /// the gradient. So its terms are compared one by one, with their weights.
  Deviation deviationOfTerms(Value value, int depth = 0) {
    constexpr int kDeepest = 12;
    Operation *op = value.getDefiningOp();
    auto whole = [&] {
      return Deviation::between(b(value), b(twins.lookup(value)));
    };
    auto within = [&](unsigned operand) {
      return deviationOfTerms(op->getOperand(operand), depth + 1);
    };
    if (depth == kDeepest)
      return whole();
    if (isa<arith::NegFOp>(op))
      return within(0);
    if (isa<ReshapeOp>(op))
      return within(0).map(
          [&](Tensor terms) { return terms.reshape(shapeOf(value)); });
    if (auto sum = dyn_cast<ReduceOp>(op);
        sum && sum.getCombiner() == Combiner::Sum)
      return within(0).map([&](Tensor terms) {
        return terms.reduce(Combiner::Sum, sum.getDims());
      });
    if (!isa<arith::AddFOp, arith::SubFOp, arith::MulFOp, arith::DivFOp>(op))
      return whole();

    bool inLeft = hasTwin(op->getOperand(0)),
         inRight = hasTwin(op->getOperand(1));
    if (isa<arith::AddFOp, arith::SubFOp>(op)) {
      if (sizeOf(value) != 1)
        return whole();
      if (inLeft != inRight)
        return within(inRight);
      Deviation left = within(0), right = within(1);
      return {left.difference + right.difference,
              left.magnitude + right.magnitude};
    }
    bool divides = isa<arith::DivFOp>(op);
    if (inRight && (inLeft || divides))
      return whole();
    Tensor weight = b(op->getOperand(inLeft)).widened().apply<math::AbsFOp>();
    return within(inRight).map([&](Tensor terms) {
      return divides ? terms / weight : terms * weight;
    });
  }

  /// A loss may be large where its gradient nearly cancels, as a cross-entropy
  /// with soft targets is. So its gradients are compared too, with respect to
  /// the results of the last matrix ops.
  void compareSlopes(Operation *end, Value loss) {
    Adjoints ofOriginals(b), ofTwins(b);
    ofOriginals.add(loss, b(loss).filled(1));
    ofTwins.add(twins.lookup(loss), b(loss).filled(1));
    auto isActive = [&](Value value) { return activity.isActive(value); };
    for (auto [op, twin] : llvm::reverse(arithmetic))
      if (isa<Differentiable>(op) && hasGradient(op, ofOriginals, isActive) &&
          ofTwins.contains(twin->getResult(0))) {
        (void)backpropagate(op, ofOriginals);
        (void)backpropagate(twin, ofTwins);
      }
    b.setLoc(loss.getLoc());
    // A softmax's kernel can sum its own rows, and then stores no gradient.
    auto sumRows = [](Tensor all) { return all.reduceRows(Combiner::Sum); };
    for (Value product : products) {
      Value twin = twins.lookupOrNull(product);
      if (!twin || !isActive(product) || !ofOriginals.contains(product) ||
          !ofTwins.contains(twin))
        continue;
      if (Tensor slope = ofOriginals.total(product);
          compared.insert(slope).second)
        record(ProbeRole::Outcome, end, "slope", sources[loss],
               Deviation::between(slope, ofTwins.total(twin)).map(sumRows));
    }
  }

  void compareOutcomes(Operation *end) {
    bool isStep = function.getName() == names::kTrain;
    for (Value output :
         end->getOperands().take_front(isStep ? 1 : end->getNumOperands())) {
      b.setLoc(output.getLoc());
      if (!hasTwin(output))
        continue;
      record(ProbeRole::Outcome, end, isStep ? "loss" : "output",
             sources[output], deviationOfTerms(output));
      if (sizeOf(output) == 1)
        compareSlopes(end, output);
    }
  }

  func::FuncOp function;
  bool isF16, inherits;
  TensorBuilder b;
  Activity activity;
  IRMapping twins;
  /// Each repeated op that is no matrix op, with its twin.
  SmallVector<std::pair<Operation *, Operation *>> arithmetic;
  SmallVector<Value> products;
  /// For a value with a twin, the nearest matrix ops that it is computed from.
  DenseMap<Value, SmallVector<int64_t>> sources;
  DenseSet<Value> compared;
  Measurements measurements;
};

struct ProbeRoundingPass : impl::ProbeRoundingBase<ProbeRoundingPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    func::FuncOp function = findEntryPoint(module);
    if (!function)
      return signalPassFailure();
    chooseWidths(module, {OptLevel::O2, dtype, target, {}, {}});
    eraseEffects(function);
    eraseCustomGradients(module);
    for (SectionOp section :
         llvm::make_early_inc_range(function.getOps<SectionOp>()))
      section.erase();
    // A step's other outputs, such as a logged accuracy, train nothing.
    if (Operation *end = function.front().getTerminator();
        function.getName() == names::kTrain)
      end->setOperands(llvm::to_vector(end->getOperands().take_front()));
    eraseDeadOps(function.front());
    TwinBuilder(function, dtype == NarrowType::F16, inherits).run();
  }
};
} // namespace
} // namespace ampc
