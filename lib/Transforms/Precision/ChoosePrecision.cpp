#include "ModuleUtils.h"
#include "Simplify/Patterns.h"
#include "ampc/Analysis/Activity.h"
#include "ampc/Analysis/Cancellation.h"
#include "ampc/Analysis/Decisions.h"
#include "ampc/Analysis/IndexSpace.h"
#include "ampc/Analysis/Logits.h"
#include "ampc/Analysis/PrecisionSensitivity.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/IR/Origin.h"
#include "ampc/Dialect/Rules/Adjoints.h"
#include "ampc/Transforms/Precision/Widths.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Format.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_CHOOSEPRECISION
#include "ampc/Transforms/Passes.h.inc"

std::optional<Width> widthOf(Operation *op) {
  auto width = op->getAttrOfType<StringAttr>(names::kWidth);
  return width ? symbolizeWidth(width) : std::nullopt;
}

static constexpr StringLiteral kO1Reason =
    "matrix operands are 16-bit, and O1 stores f32";

bool isAsNarrowAsItsLevel(MatrixOp op) {
  auto reason = op->getAttrOfType<StringAttr>(names::kReason);
  return widthOf(op) == Width::Narrow || (reason && reason == kO1Reason);
}

double overflowLimitOf(FloatType type) {
  const llvm::fltSemantics &semantics = type.getFloatSemantics();
  return std::ldexp(2 - std::exp2(-double(type.getFPMantissaWidth())),
                    APFloat::semanticsMaxExponent(semantics));
}

Value withoutPadding(OpOperand &operand) {
  auto layer = dyn_cast<RnnOp>(operand.getOwner());
  if (!layer || !layer.getLengths() || &operand != &layer.getInputMutable())
    return operand.get();
  TensorBuilder b(layer);
  Tensor input = b(operand.get()), lengths = b(layer.getLengths());
  Tensor time = b.iota({shapeOf(input)[0], 1, 1}, 0, elementOf(lengths));
  return select(less(time, lengths.reshape({sizeOf(lengths), 1})),
                input.widened(), 0);
}

double seedBoostOf(ModuleOp module) {
  auto boost = module->getAttrOfType<FloatAttr>(names::kSeedBoost);
  return boost ? boost.getValueAsDouble() : 1;
}

/// Escapes as a URL does, so that a name can stand in a pipeline's options.
static std::string escape(StringRef module) {
  std::string text;
  for (char letter : module)
    text += llvm::isAlnum(letter) || letter == '.' || letter == '_'
                ? std::string(1, letter)
                : "%" + llvm::toHex(StringRef(&letter, 1));
  return text;
}

static std::string approximately(double number) {
  std::string text;
  llvm::raw_string_ostream(text) << llvm::format("%.3g", number);
  return text;
}

static std::string describe(Operation *op) {
  std::string source = sourceOf(op->getLoc());
  return ("the " + plainNameOf(op) + (source.empty() ? "" : " at ") + source)
      .str();
}

namespace {
struct Choice {
  Width width;
  std::string reason;
  /// The value of `kLogits`, if the op's weight is to be centered.
  StringRef logits{};
};

class Chooser {
public:
  Chooser(func::FuncOp function, const Activity &activity,
          const ChoosePrecisionOptions &options)
      : options(options), activity(activity),
        type(getFloatType(function.getContext(), options.dtype)),
        typeName(options.dtype == NarrowType::F16 ? "f16" : "bf16"),
        ranges(function), sensitivities(function, ranges),
        cancellations(findCancellations(function)) {
    if (!isHelper(function))
      decisions = findDecisions(function, ranges);
    for (Operation &op : function.getOps())
      if (isa<MatrixOp>(op) || llvm::any_of(op.getOperands(), [&](Value value) {
            return learned.contains(value);
          }))
        learned.insert_range(op.getResults());
  }

  /// The width that the user's code or the level dictates, if any.
  std::optional<Choice> settled(MatrixOp op, bool isInRule) const;
  /// The width that the repairs or the analyses require, if any.
  std::optional<Choice> required(MatrixOp op, StringRef name) const;
  Choice usual(MatrixOp op) const;
  /// Amends the choice for an op that gives logits.
  Choice forLogits(MatrixOp op, Choice choice, bool isRequired) const;

private:
  std::optional<Choice> forOperands(MatrixOp op) const;
  std::optional<Choice> forUsers(MatrixOp op) const;
  std::optional<Choice> forStructure(MatrixOp op) const;
  /// Why the 16-bit type cannot hold values of that range. Empty if it can.
  std::string misfit(const Range &range) const;

  const ChoosePrecisionOptions &options;
  const Activity &activity;
  FloatType type;
  StringRef typeName;
  Ranges ranges;
  PrecisionSensitivity sensitivities;
  DenseMap<Operation *, Cancellation> cancellations;
  DenseMap<Operation *, Operation *> decisions;
  /// The values that have been through a matrix op.
  DenseSet<Value> learned;
};
} // namespace

std::string Chooser::misfit(const Range &range) const {
  // Below this, a subnormal number has at most four bits.
  double smallest =
      16 * APFloat::getSmallest(FloatType(type).getFloatSemantics())
               .convertToDouble();
  bool isHuge = range.typical >= overflowLimitOf(type);
  if (!isHuge && (range.typical >= smallest || range.typical == 0))
    return "";
  return llvm::formatv("constants bring to about {0}, which is too {1} for {2}",
                       approximately(range.typical), isHuge ? "large" : "small",
                       typeName);
}

std::optional<Choice> Chooser::settled(MatrixOp op, bool isInRule) const {
  if (!elementOf(op->getOperand(0)).isF32())
    return Choice{elementOf(op->getResult(0)).isF32() ? Width::Wide_Result
                                                      : Width::Narrow,
                  "16-bit in the input"};
  if (op->hasAttr("pinned"))
    return Choice{Width::Wide, "pinned to f32"};
  if (isInRule)
    return Choice{Width::Wide, "an update rule runs as it is written"};
  if (options.level == OptLevel::O0)
    return Choice{Width::Wide, "O0 is f32"};
  return std::nullopt;
}

std::optional<Choice> Chooser::forOperands(MatrixOp op) const {
  for (OpOperand &operand : matrixOperandsOf(op)) {
    Range range = ranges.of(operand.get());
    if (std::string problem = misfit(range); !problem.empty())
      return Choice{Width::Wide, "it has an operand that " + problem};
    if (double steps = std::round(range.positions);
        steps > std::exp2(FloatType(type).getFPMantissaWidth()))
      return Choice{Width::Wide,
                    llvm::formatv("an operand holds positions up to {0} steps "
                                  "from zero, which {1} cannot tell apart",
                                  int64_t(steps), typeName)};
  }
  return std::nullopt;
}

std::optional<Choice> Chooser::forUsers(MatrixOp op) const {
  // Above this many radians, rounding the operands would move a phase by a
  // hundredth or more.
  constexpr double kLargePhase = 4;
  Value result = op->getResult(0);
  Sensitivity need = sensitivities.of(result);
  if (need.singular)
    return Choice{Width::Wide, "its result reaches " + describe(need.singular) +
                                   ", which magnifies errors near zero"};
  if (need.periodic) {
    // An operand that is no weight and has been through no matrix op is taken
    // for raw coordinates, which may be of any size.
    auto isRaw = [&](OpOperand &operand) {
      return !learned.contains(operand.get());
    };
    bool hasCoordinates =
        llvm::all_of(matrixOperandsOf(op), isRaw) ||
        llvm::any_of(matrixOperandsOf(op), [&](OpOperand &operand) {
          return isRaw(operand) && !Adjoints::isWeight(operand.get());
        });
    bool isLarge = need.gain * ranges.of(result).typical > kLargePhase;
    return Choice{hasCoordinates || isLarge ? Width::Wide : Width::Wide_Result,
                  "its result is the phase of " + describe(need.periodic)};
  }
  if (std::string problem = misfit(ranges.of(result)); !problem.empty())
    return Choice{Width::Wide_Result, "it has a result that " + problem};
  if (need.norm && type.isF16())
    return Choice{Width::Wide_Result, "its result's norm reaches " +
                                          describe(need.norm) +
                                          ", where an underflow would matter"};
  return std::nullopt;
}

/// How many inputs the op combines. A grouped convolution counts all of its
/// channels, since its 16 bits save memory however short each sum is.
static std::optional<int64_t> contractionOf(Operation *op) {
  if (auto product = dyn_cast<MatmulOp>(op))
    return shapeOf(product.getLhs()).back();
  auto convolution = dyn_cast<ConvolutionOp>(op);
  if (!convolution || convolution.getKind() == ConvolutionKind::Weight)
    return std::nullopt;
  ArrayRef<int64_t> weight = shapeOf(convolution.getRhs());
  return llvm::product_of(weight.drop_front().drop_back()) *
         shapeOf(convolution.getLhs()).back();
}

std::optional<Choice> Chooser::forStructure(MatrixOp op) const {
  // Times and points in space. So short a sum averages no rounding away, and
  // leaves a matrix unit idle.
  constexpr int64_t kTinyContraction = 3;
  if (auto found = cancellations.find(op); found != cancellations.end()) {
    auto [kind, sum] = found->second;
    return Choice{Width::Wide,
                  llvm::formatv("its result cancels in {0}, as a term of a {1}",
                                describe(sum),
                                kind == Cancellation::Kind::Distance
                                    ? "squared distance"
                                    : "variance or covariance")};
  }
  if (Operation *decision = decisions.lookup(op))
    return Choice{Width::Wide, "its result decides a discrete choice, in " +
                                   describe(decision)};
  if (std::optional<int64_t> terms = contractionOf(op);
      terms && *terms <= kTinyContraction)
    return Choice{Width::Wide,
                  llvm::formatv("it sums only {0} term{1}, so 16 bits would "
                                "lose digits and gain no speed",
                                *terms, *terms == 1 ? "" : "s")};
  return std::nullopt;
}

std::optional<Choice> Chooser::required(MatrixOp op, StringRef name) const {
  if (llvm::is_contained(options.widen, name))
    return Choice{Width::Wide, "repaired after it failed in 16 bits"};
  if (type.isF16() && (op->hasAttr(names::kUnscaled) ||
                       isHelper(op->getParentOfType<func::FuncOp>())))
    return Choice{Width::Wide,
                  "its gradients have no loss scale, and could underflow f16"};
  std::optional<Choice> choice = forOperands(op);
  if (!choice)
    choice = forUsers(op);
  if (!choice || choice->width != Width::Wide)
    if (std::optional<Choice> wide = forStructure(op))
      choice = wide;
  if (!choice && llvm::is_contained(options.widenResult, name))
    choice = {Width::Wide_Result,
              "repaired after its result failed in 16 bits"};
  if (choice && writesOperandType(op, options.target))
    choice->width = Width::Wide;
  return choice;
}

Choice Chooser::usual(MatrixOp op) const {
  if (options.level == OptLevel::O1 && !writesOperandType(op, options.target))
    return {Width::Wide_Result, kO1Reason.str()};
  return {Width::Narrow, "matrix operands and results are 16-bit"};
}

Choice Chooser::forLogits(MatrixOp op, Choice choice, bool isRequired) const {
  // Centering takes a pass over the weight. With fewer rows than this and no
  // update to make, as in decoding, that would rival the product itself.
  constexpr int64_t kFewestRows = 32;
  auto product = dyn_cast<MatmulOp>(*op);
  std::optional<Logits> logits = product && choice.width != Width::Wide
                                     ? matchLogits(product)
                                     : std::nullopt;
  if (!logits)
    return choice;
  if (shapeOf(product)[0] < kFewestRows && !activity.isActive(product.getRhs()))
    return isRequired ? choice
                      : Choice{Width::Wide_Result,
                               "it gives a few rows of logits, which may share "
                               "a large offset"};
  choice.logits = logits->isRelative ? kRelativeLogits : kAbsoluteLogits;
  if (isRequired)
    return choice;
  // The kernel that adds the offset back writes the f32 result that O1 wants.
  if (!logits->isRelative)
    choice.width = Width::Narrow;
  choice.reason = "it gives logits, so its weight is centered over the classes";
  return choice;
}

/// Writes out the default loss scale before an f16 op is widened. The default
/// is dynamic only in a step that has f16, and a run must keep its dynamic
/// scale when its last f16 op is widened.
static void keepDynamicScale(ModuleOp module) {
  if (!findForward(module) && !findOp<LossScaleOp>(*module.getBody()))
    addDefaultLossScale(module);
}

/// The largest constant factor of a loss's terms, leaving out a mean's count.
static double factorOf(Value loss, int depth = 0) {
  constexpr int kDeepest = 8;
  Operation *op = loss.getDefiningOp();
  if (depth == kDeepest || sizeOf(loss) != 1 ||
      !isa_and_present<ReshapeOp, arith::NegFOp, arith::AddFOp, arith::SubFOp,
                       arith::MulFOp, arith::DivFOp>(op))
    return 1;
  Value lhs = op->getOperand(0), rhs = op->getOperands().back();
  if (!isa<arith::MulFOp, arith::DivFOp>(op))
    return std::max(factorOf(lhs, depth + 1),
                    lhs == rhs ? 0 : factorOf(rhs, depth + 1));
  if (isa<arith::MulFOp>(op) && matchSplat(lhs))
    std::swap(lhs, rhs);
  std::optional<double> number = matchSplat(rhs);
  if (!number ||
      (isa<arith::DivFOp>(op) && stripViews(lhs).getDefiningOp<ReduceOp>()))
    return 1;
  return factorOf(lhs, depth + 1) *
         std::abs(isa<arith::DivFOp>(op) ? 1 / *number : *number);
}

/// Makes up for a tiny constant factor of the loss with a fixed power of two on
/// the gradient's seed. A dynamic scale would take thousands of steps to grow
/// that far, and f16 gradients would underflow meanwhile.
static void boostTinyLoss(ModuleOp module) {
  constexpr double kSmallestFactor = 1.0 / 256, kLargestBoost = 0x1p64;
  auto train = module.lookupSymbol<func::FuncOp>(names::kTrain);
  auto settings = findOp<LossScaleOp>(*module.getBody());
  if (!train || train.isExternal() || train.getNumResults() == 0 ||
      (settings && settings.getFixed()))
    return;
  double factor = factorOf(train.front().getTerminator()->getOperand(0));
  double boost = std::exp2(std::floor(std::log2(kSmallestFactor / factor)));
  if (boost > 1 && boost <= kLargestBoost)
    module->setAttr(names::kSeedBoost, Builder(module).getF64FloatAttr(boost));
}

void chooseWidths(ModuleOp module, const ChoosePrecisionOptions &options) {
  Builder builder(module.getContext());
  llvm::StringMap<unsigned> counts;
  SetVector<Operation *> rules = findUpdateRules(module);
  Activity activity(module);
  // The forward pass is named first, so that no optimizer changes its names.
  SmallVector<func::FuncOp> functions(module.getOps<func::FuncOp>());
  std::ranges::sort(functions, {}, [](func::FuncOp function) {
    return std::pair(isHelper(function), function.getName());
  });
  for (func::FuncOp function : functions) {
    SmallVector<MatrixOp> open = llvm::filter_to_vector(
        function.getOps<MatrixOp>(), [](MatrixOp op) { return !widthOf(op); });
    if (open.empty())
      continue;
    Chooser chooser(function, activity, options);
    for (MatrixOp op : open) {
      StringRef owner = moduleOf(op->getLoc());
      std::string name = escape(owner) + "#" + std::to_string(counts[owner]++);
      std::optional<Choice> choice =
          chooser.settled(op, rules.contains(function));
      if (!choice) {
        choice = chooser.required(op, name);
        if (choice && options.dtype == NarrowType::F16)
          keepDynamicScale(module);
        choice = chooser.forLogits(op, choice.value_or(chooser.usual(op)),
                                   choice.has_value());
      }
      auto [width, reason, logits] = *choice;
      if (!logits.empty())
        op->setAttr(kLogits, builder.getStringAttr(logits));
      op->setAttr(names::kOpName, builder.getStringAttr(name));
      op->setAttr(names::kWidth, builder.getStringAttr(stringifyWidth(width)));
      op->setAttr(names::kReason, builder.getStringAttr(reason));
    }
  }
}

/// An einsum spells a linear layer as a batch of one. As plain matrices, it is
/// recognised as logits too.
static void dropUnitBatch(MatmulOp product) {
  ArrayRef<int64_t> shape = shapeOf(product);
  if (shape.size() != 3 || shape.front() != 1 ||
      !Adjoints::isWeight(product.getRhs()))
    return;
  TensorBuilder b(product);
  auto matrix = [&](Value value) {
    return b(value).reshape(shapeOf(value).drop_front());
  };
  Value lhs = matrix(product.getLhs()), rhs = matrix(product.getRhs());
  Tensor plain = b.matmul(lhs, rhs, elementOf(product));
  plain.getDefiningOp()->setAttrs(product->getAttrs());
  product.replaceAllUsesWith(Value(plain.reshape(shape)));
  product.erase();
}

namespace {
struct ChoosePrecisionPass : impl::ChoosePrecisionBase<ChoosePrecisionPass> {
  using Base::Base;

  void runOnOperation() override {
    getOperation().walk(dropUnitBatch);
    chooseWidths(getOperation(), {level, dtype, target, llvm::to_vector(widen),
                                  llvm::to_vector(widenResult)});
    if (dtype == NarrowType::F16 && level != OptLevel::O0)
      boostTinyLoss(getOperation());
  }
};
} // namespace
} // namespace ampc
