#include "ModuleUtils.h"
#include "ampc/Analysis/IndexSpace.h"
#include "ampc/Analysis/Ranges.h"
#include "ampc/Transforms/Precision/Widths.h"

#include <map>

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_CHECKOVERFLOW
#include "ampc/Transforms/Passes.h.inc"

namespace {
/// Which bad element of a value is sure to reach an overflow check further on:
/// none, only a NaN, or both a NaN and an infinity.
enum class Noticed { Nothing, NaN, AnyNonFinite };
} // namespace

static bool readsEveryElement(ConvolutionOp op) {
  if (op.getKind() != ConvolutionKind::Direct)
    return false;
  auto [input, weight, output] = op.getTensors();
  return llvm::all_of(
      llvm::zip(shapeOf(input).drop_front(), shapeOf(weight).drop_front(),
                shapeOf(output).drop_front(), op.getStrides(),
                op.getDilations(), op.getPadding()),
      [](auto axis) {
        auto [size, taps, count, stride, dilation, before] = axis;
        return dilation == 1 && stride <= taps &&
               (count - 1) * stride + taps - before >= size;
      });
}

/// Whether the select picks this operand wherever it is NaN, as a ReLU's does.
static bool choosesNaN(arith::SelectOp op, OpOperand &operand) {
  using enum arith::CmpFPredicate;
  auto test = op.getCondition().getDefiningOp<arith::CmpFOp>();
  return test && &operand == &op.getFalseValueMutable() &&
         llvm::is_contained(test.getOperands(), operand.get()) &&
         llvm::is_contained({OLT, OLE, OGT, OGE, OEQ}, test.getPredicate());
}

/// What is noticed in `operand`, given what is noticed in its op's first
/// result.
static Noticed throughOp(OpOperand &operand, Noticed result) {
  Operation *op = operand.getOwner();
  bool isFirst = operand.getOperandNumber() == 0;
  Noticed onlyNaN = std::min(result, Noticed::NaN);
  if (auto convolution = dyn_cast<ConvolutionOp>(op))
    return readsEveryElement(convolution) ? result : Noticed::Nothing;
  if (auto choice = dyn_cast<arith::SelectOp>(op))
    return choosesNaN(choice, operand) ? onlyNaN : Noticed::Nothing;
  if (auto reduce = dyn_cast<ReduceOp>(op))
    return reduce.getCombiner() == Combiner::Sum ? result : onlyNaN;
  // A norm subtracts the mean, which turns an infinity into a NaN.
  if (isa<LayerNormOp, NormalizeOp>(op) && isFirst)
    return result == Noticed::Nothing ? result : Noticed::AnyNonFinite;
  if (isa<ReshapeOp, TransposeOp, BroadcastOp, ConcatOp, ReverseOp, DetachOp,
          DropoutOp, MatmulOp, MeanOp, arith::AddFOp, arith::SubFOp,
          arith::MulFOp, arith::NegFOp, arith::ExtFOp, arith::TruncFOp,
          math::AbsFOp>(op) ||
      (isa<arith::DivFOp>(op) && isFirst))
    return result;
  if (isa<SigmoidOp, SoftmaxOp, LogSoftmaxOp, arith::DivFOp, arith::MaximumFOp,
          arith::MinimumFOp, math::TanhOp, math::ErfOp, math::ExpOp,
          math::ExpM1Op, math::LogOp, math::Log1pOp, math::SqrtOp,
          math::RsqrtOp, math::SinOp, math::CosOp>(op))
    return onlyNaN;
  return Noticed::Nothing;
}

/// The f16 tensors that matrix ops read or write, and that may so overflow.
static DenseSet<Value> findNarrowStores(Block &body) {
  DenseSet<Value> stores;
  for (MatrixOp op : body.getOps<MatrixOp>()) {
    if (elementOf(op->getResult(0)).isF16())
      stores.insert(op->getResult(0));
    for (OpOperand &operand : matrixOperandsOf(op)) {
      Value source = stripViews(operand.get());
      if (!elementOf(source).isF16() ||
          !source.getDefiningOp<arith::TruncFOp>())
        continue;
      Value read = withoutPadding(operand);
      stores.insert(read == operand.get() ? source : read);
    }
  }
  return stores;
}

namespace {
class Checker {
public:
  explicit Checker(func::FuncOp function) : function(function) {}

  /// Adds the checks. It walks backwards, so that one check covers every value
  /// whose overflow would reach it.
  void run() {
    Block &body = function.front();
    DenseSet<Value> stores = findNarrowStores(body);
    if (stores.empty())
      return;
    Ranges ranges(function);
    // A value whose range stays below this needs no check. It is half of f16's
    // limit, to allow for the rounding of the values that the range came from.
    double safe = overflowLimitOf(Float16Type::get(function.getContext())) / 2;
    for (Operation &op : llvm::reverse(body)) {
      if (op.getNumResults() == 0)
        continue;
      Value value = op.getResult(0);
      Noticed own = throughUsers(value);
      if (own != Noticed::AnyNonFinite && stores.contains(value) &&
          ranges.of(value).magnitude() >= safe) {
        unchecked.push_back(value);
        own = Noticed::AnyNonFinite;
      }
      noticed[value] = own;
    }
    OpBuilder builder(function.getContext());
    for (Value value : unchecked) {
      builder.setInsertionPointAfterValue(value);
      CheckOp::create(builder, value.getLoc(), value);
    }
  }

private:
  Noticed throughUsers(Value value) const {
    Noticed best = throughSlices(value);
    for (OpOperand &use : value.getUses())
      if (use.getOwner()->getNumResults() > 0)
        best = std::max(
            best, throughOp(use, noticed.lookup(use.getOwner()->getResult(0))));
    return best;
  }

  /// Slices that together hold the whole value serve as one user.
  Noticed throughSlices(Value value) const {
    std::map<std::pair<uint64_t, int64_t>, SliceOp> byDimAndStart;
    for (Operation *user : value.getUsers())
      if (auto slice = dyn_cast<SliceOp>(user))
        byDimAndStart[{slice.getDim(), slice.getStart()}] = slice;
    if (byDimAndStart.empty())
      return Noticed::Nothing;
    uint64_t dim = byDimAndStart.begin()->first.first;
    Noticed least = Noticed::AnyNonFinite;
    for (int64_t start = 0; start < shapeOf(value)[dim];) {
      auto next = byDimAndStart.find({dim, start});
      if (next == byDimAndStart.end())
        return Noticed::Nothing;
      least = std::min(least, noticed.lookup(next->second));
      start += shapeOf(next->second)[dim];
    }
    return least;
  }

  func::FuncOp function;
  DenseMap<Value, Noticed> noticed;
  SmallVector<Value> unchecked;
};

struct CheckOverflowPass : impl::CheckOverflowBase<CheckOverflowPass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (function.getBody().hasOneBlock() && !isHelper(function))
        Checker(function).run();
  }
};
} // namespace
} // namespace ampc
