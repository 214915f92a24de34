// What each op does to the range of its operands.

#include "IR/Detail.h"
#include "ampc/Dialect/IR/Ops.h"

#include <cmath>
#include <numeric>

using namespace mlir;
using namespace ampc;

namespace {

using Ranges = ArrayRef<Range>;
constexpr double kUnbounded = Range::kUnbounded;
/// The relative errors of one f32 function, and of a long f32 sum.
constexpr double kRounding = 1e-5, kSumRounding = 1e-3;

template <typename Op, typename... Kinds>
concept OneOf = (std::same_as<Op, Kinds> || ...);

Range between(double low, double high) { return {low, high}; }

Range orZero(const Range &x) { return either(x, Range::exactly(0)); }

Range withoutPositions(Range x) {
  x.positions = 0;
  return x;
}

/// The range of a function of `x` that never decreases, and is NaN below
/// `start`.
Range rising(const Range &x, double (*function)(double), double typical,
             double start = -kUnbounded) {
  return Range{function(std::max(x.low, start)),
               function(std::max(x.high, start)), typical}
      .rounded(kRounding);
}

Range sumOf(int64_t count, const Range &term) {
  return withoutPositions(term * Range::exactly(double(count)))
      .rounded(kSumRounding);
}

/// The range of a weighted mean of elements of `x`. Its rounding error is in
/// proportion to the largest element.
Range meanOf(const Range &x) {
  double error = x.magnitude() * kSumRounding;
  return {x.low - error, x.high + error, x.typical};
}

/// The typical size of a matrix product. Weights are initialised to keep
/// activations near one, so only a scale that is far out of the ordinary is
/// taken to carry through.
double typicalOfProduct(Ranges in) {
  constexpr double kLarge = 1 << 8, kSmall = 1.0 / (1 << 14);
  double typical = in[0].typical * in[1].typical;
  return typical > kLarge || typical < kSmall ? typical : 1;
}

/// The range of a maximum, or if not `keepsGreater` of a minimum. A constant
/// limit says nothing of the other operand's typical size, so that size is
/// kept.
Range limited(const Range &x, const Range &y, bool keepsGreater) {
  if (!keepsGreater)
    return -limited(-x, -y, true);
  Range result = either(x, y);
  result.low = std::max(x.low, y.low);
  if (x.isExact() || y.isExact())
    result.typical = (x.isExact() ? y : x).typical;
  return result;
}

/// Finishes the range of an integer result. It is unbounded if the integer
/// could wrap around, and counts as positions if any operand does.
Range whole(Operation *op, Range result, Ranges in) {
  constexpr unsigned kExactBits = std::numeric_limits<double>::digits;
  unsigned bits = elementOf(op->getResult(0)).getIntOrFloatBitWidth();
  if (!(result.magnitude() < std::exp2(std::min(bits - 1, kExactBits))))
    return {};
  bool counts =
      llvm::any_of(in, [](const Range &x) { return x.positions > 0; });
  result.positions = counts ? result.magnitude() : 0;
  return result;
}

// Moving and picking elements.

template <OneOf<ReshapeOp, TransposeOp, BroadcastOp, SliceOp, GatherOp,
                DetachOp, ReverseOp, ReflectPadOp, SortOp, MaxPoolOp,
                arith::ExtFOp, arith::ExtSIOp>
              Op>
Range rule(Op, Ranges in) {
  return in[0];
}
Range rule(ConcatOp, Ranges in) {
  return std::accumulate(in.begin(), in.end(), in[0], either);
}
Range rule(UnfoldOp, Ranges in) { return orZero(in[0]); }
Range rule(arith::ConstantOp op, Ranges) {
  auto elements = dyn_cast<DenseElementsAttr>(op.getValue());
  return elements ? Range::of(elements) : Range();
}
Range rule(IotaOp op, Ranges) {
  auto last = double(shapeOf(op)[op.getDim()] - 1);
  return {0, last, last, last};
}
Range rule(RandomOp, Ranges) { return between(0, 1); }

/// Clamps and ReLU are choices between the two sides of a comparison.
Range rule(arith::SelectOp op, Ranges in) {
  using enum arith::CmpFPredicate;
  Range result = either(in[1], in[2]);
  auto test = op.getCondition().getDefiningOp<arith::CmpFOp>();
  if (!test)
    return result;
  Value yes = op.getTrueValue(), no = op.getFalseValue();
  if (test.getLhs() == no && in[1].isExact())
    result.typical = in[2].typical;
  bool isBelow = llvm::is_contained({OLT, OLE}, test.getPredicate());
  bool isAbove = llvm::is_contained({OGT, OGE}, test.getPredicate());
  // Neither comparison holds for a NaN, so only `no` may be one.
  if ((isBelow || isAbove) && test.getLhs() == no && test.getRhs() == yes &&
      matchPattern(yes, m_Constant()))
    return limited(in[1], in[2], isBelow);
  return result;
}

// Float arithmetic.

Range rule(arith::NegFOp, Ranges in) { return -in[0]; }
Range rule(arith::AddFOp, Ranges in) {
  return (in[0] + in[1]).rounded(kRounding);
}
Range rule(arith::SubFOp, Ranges in) {
  return (in[0] + -in[1]).rounded(kRounding);
}
Range rule(arith::MulFOp op, Ranges in) {
  Range product = op.getLhs() == op.getRhs() ? absolute(in[0]) * absolute(in[0])
                                             : in[0] * in[1];
  return product.rounded(kRounding);
}
Range rule(arith::DivFOp, Ranges in) {
  return (in[0] * reciprocal(in[1])).rounded(kRounding);
}
Range rule(arith::MaximumFOp, Ranges in) { return limited(in[0], in[1], true); }
Range rule(arith::MinimumFOp, Ranges in) {
  return limited(in[0], in[1], false);
}
Range rule(math::AbsFOp, Ranges in) { return absolute(in[0]); }
template <
    OneOf<math::FloorOp, math::CeilOp, math::RoundEvenOp, math::TruncOp> Op>
Range rule(Op, Ranges in) {
  return {std::floor(in[0].low), std::ceil(in[0].high), in[0].typical};
}
Range rule(math::SqrtOp, Ranges in) {
  return rising(in[0], std::sqrt, std::sqrt(in[0].typical), 0);
}
Range rule(math::RsqrtOp, Ranges in) {
  return reciprocal(rising(in[0], std::sqrt, std::sqrt(in[0].typical), 0));
}
Range rule(math::ExpOp, Ranges in) { return rising(in[0], std::exp, 1); }
Range rule(math::ExpM1Op, Ranges in) {
  return rising(in[0], std::expm1, std::min(in[0].typical, 1.0));
}
Range rule(math::LogOp, Ranges in) { return rising(in[0], std::log, 1, 0); }
Range rule(math::Log1pOp, Ranges in) {
  return rising(in[0], std::log1p, std::min(in[0].typical, 1.0), -1);
}
Range rule(math::TanhOp, Ranges in) {
  return rising(in[0], std::tanh, in[0].typical);
}
Range rule(math::ErfOp, Ranges in) {
  return rising(in[0], std::erf, in[0].typical);
}
Range rule(math::SinOp, Ranges in) {
  return Range{-1, 1, in[0].typical}.rounded(kRounding);
}
Range rule(math::CosOp, Ranges) { return between(-1, 1).rounded(kRounding); }
Range rule(math::PowFOp, Ranges in) {
  double typical = in[1].isExact() ? std::pow(in[0].typical, in[1].low) : 1;
  return {in[0].low > 0 ? 0 : -kUnbounded, kUnbounded, typical};
}

// Integers and conversions.

Range rule(arith::AddIOp op, Ranges in) { return whole(op, in[0] + in[1], in); }
Range rule(arith::SubIOp op, Ranges in) {
  return whole(op, in[0] + -in[1], in);
}
Range rule(arith::MulIOp op, Ranges in) { return whole(op, in[0] * in[1], in); }
template <OneOf<arith::DivSIOp, arith::FloorDivSIOp> Op>
Range rule(Op op, Ranges in) {
  if (in[1].clearance() == 0)
    return {};
  Range quotient = in[0] * reciprocal(in[1]);
  return whole(op, rule(math::FloorOp(), quotient), in);
}
Range rule(arith::RemSIOp op, Ranges in) {
  if (in[1].clearance() == 0)
    return {};
  double most = std::min(in[0].magnitude(), in[1].magnitude() - 1);
  return whole(op, between(in[0].low < 0 ? -most : 0, most), in);
}
Range rule(arith::MaxSIOp op, Ranges in) {
  return whole(op, limited(in[0], in[1], true), in);
}
Range rule(arith::MinSIOp op, Ranges in) {
  return whole(op, limited(in[0], in[1], false), in);
}
Range rule(math::AbsIOp op, Ranges in) {
  return whole(op, absolute(in[0]), in);
}
Range rule(arith::TruncIOp op, Ranges in) { return whole(op, in[0], in); }
template <OneOf<arith::ExtUIOp, arith::UIToFPOp> Op>
Range rule(Op op, Ranges) {
  return between(0, elementOf(op.getIn()).isInteger(1) ? 1 : kUnbounded);
}
Range rule(arith::TruncFOp, Ranges in) {
  constexpr double kNarrowRounding = 1.0 / 128, kLargestHalf = 65504;
  return in[0].magnitude() > kLargestHalf
             ? Range{.typical = in[0].typical}
             : orZero(in[0]).rounded(kNarrowRounding);
}
Range rule(arith::SIToFPOp, Ranges in) { return in[0].rounded(kRounding); }

// Reductions.

Range rule(ReduceOp op, Ranges in) {
  if (op.getCombiner() != Combiner::Sum)
    return in[0];
  Range sum = sumOf(sizeOf(op.getSource()) / sizeOf(op), in[0]);
  return isa<FloatType>(elementOf(op)) ? sum : whole(op, sum, {});
}
Range rule(ScanOp op, Ranges in) {
  if (op.getKind() == ScanKind::Max || op.getKind() == ScanKind::Min)
    return in[0];
  if (op.getKind() != ScanKind::Sum)
    return {};
  Range sums =
      either(withoutPositions(in[0]), sumOf(shapeOf(op)[op.getDim()], in[0]));
  // An integer cumsum, as of a mask, gives position ids.
  return isa<FloatType>(elementOf(op)) ? sums
                                       : whole(op, sums, Range{.positions = 1});
}
Range rule(ScatterAddOp op, Ranges in) {
  Range added = orZero(sumOf(shapeOf(op.getUpdates())[op.getDim()], in[2]));
  added.typical = in[2].typical;
  return withoutPositions(in[0] + added).rounded(kSumRounding);
}
Range rule(ScatterReduceOp op, Ranges in) {
  if (op.getKind() == ScatterKind::Max || op.getKind() == ScatterKind::Min)
    return either(in[0], in[2]);
  if (op.getKind() == ScatterKind::Product)
    return {};
  Range added = orZero(sumOf(shapeOf(op.getUpdates())[op.getDim()], in[2]));
  added.typical = in[2].typical;
  Range sums = withoutPositions(orZero(in[0]) + added).rounded(kSumRounding);
  return isa<FloatType>(elementOf(op)) ? sums : whole(op, sums, {});
}
Range rule(SearchSortedOp op, Ranges) {
  auto last = double(shapeOf(op.getBounds()).back());
  return {0, last, last};
}
Range rule(MeanOp, Ranges in) { return meanOf(in[0]); }
Range rule(VarianceOp, Ranges in) {
  return {0, kUnbounded, in[0].typical * in[0].typical};
}
Range rule(AvgPoolOp op, Ranges in) {
  return op.getDivisor()
             ? Range{.typical = in[0].typical}
             : withoutPositions(orZero(in[0])).rounded(kSumRounding);
}
Range rule(ResizeOp op, Ranges in) {
  return op.getSampling() == Sampling::Cubic ? Range{.typical = in[0].typical}
                                             : meanOf(in[0]);
}

// Layers.

Range rule(SigmoidOp, Ranges in) {
  return rising(in[0], [](double x) { return 1 / (1 + std::exp(-x)); }, 1);
}
Range rule(SoftmaxOp, Ranges) { return between(0, 1).rounded(kRounding); }
Range rule(LogSoftmaxOp, Ranges in) {
  return {-kUnbounded, 0, std::max(in[0].typical, 1.0)};
}
Range rule(CrossEntropyOp, Ranges) { return between(0, kUnbounded); }
Range rule(LayerNormOp op, Ranges) {
  double most = std::sqrt(double(shapeOf(op).back()));
  // With no epsilon, the variance may underflow.
  return op.getEps().convertToDouble() >= std::numeric_limits<float>::min()
             ? between(-most, most).rounded(kSumRounding)
             : Range();
}
Range afterDropout(const Range &x, const APFloat &rate) {
  return (withoutPositions(orZero(x)) *
          reciprocal(Range::exactly(1 - rate.convertToDouble())))
      .rounded(kSumRounding);
}
Range rule(DropoutOp op, Ranges in) {
  return afterDropout(in[0], op.getRate());
}
Range rule(AttentionOp op, Ranges in) {
  return afterDropout(in[2], op.getDropout());
}
Range rule(MatmulOp op, Ranges in) {
  Range result = sumOf(shapeOf(op.getLhs()).back(), in[0] * in[1]);
  result.typical = typicalOfProduct(in);
  return result;
}
Range rule(ConvolutionOp, Ranges in) {
  return {.typical = typicalOfProduct(in)};
}
Range rule(RnnOp op, Ranges) {
  // A GRU's output may be its initial state.
  bool isSquashed = op.getCell() == Cell::LSTM || op.getCell() == Cell::Tanh;
  return isSquashed && !op.getProjection() ? between(-1, 1).rounded(kRounding)
                                           : Range();
}

template <typename Op>
struct Rule : Bounded::ExternalModel<Rule<Op>, Op> {
  Range inferRange(Operation *op, Ranges operands) const {
    return rule(cast<Op>(op), operands).consistent();
  }
};

} // namespace

void ampc::registerRangeRules(DialectRegistry &registry) {
  registry.addExtension(+[](MLIRContext *context, arith::ArithDialect *) {
    using namespace arith;
    attachRules<Rule, ConstantOp, SelectOp, NegFOp, AddFOp, SubFOp, MulFOp,
                DivFOp, MaximumFOp, MinimumFOp, AddIOp, SubIOp, MulIOp, DivSIOp,
                FloorDivSIOp, RemSIOp, MaxSIOp, MinSIOp, ExtFOp, ExtSIOp,
                ExtUIOp, TruncFOp, TruncIOp, UIToFPOp, SIToFPOp>(*context);
  });
  registry.addExtension(+[](MLIRContext *context, math::MathDialect *) {
    using namespace math;
    attachRules<Rule, AbsFOp, AbsIOp, FloorOp, CeilOp, RoundEvenOp, TruncOp,
                SqrtOp, RsqrtOp, ExpOp, ExpM1Op, LogOp, Log1pOp, PowFOp, TanhOp,
                ErfOp, SinOp, CosOp>(*context);
  });
  registry.addExtension(+[](MLIRContext *context, AmpDialect *) {
    attachRules<Rule, ReshapeOp, TransposeOp, BroadcastOp, SliceOp, ConcatOp,
                GatherOp, DetachOp, ReverseOp, ReflectPadOp, SortOp, MaxPoolOp,
                UnfoldOp, IotaOp, RandomOp, ReduceOp, ScanOp, ScatterAddOp,
                ScatterReduceOp, SearchSortedOp, MeanOp, VarianceOp, AvgPoolOp,
                ResizeOp, SigmoidOp, SoftmaxOp, LogSoftmaxOp, CrossEntropyOp,
                LayerNormOp, DropoutOp, AttentionOp, MatmulOp, ConvolutionOp,
                RnnOp>(*context);
  });
}
