// Terms cancel when they are second moments of the same tensors. With E for any
// linear map that sums, such as a blur, a mean or a product with weights:
//
//   E(a b) - E(a) E(b)       a covariance, or with a = b a variance
//   E(a a) - 2 a @ b + ...   a squared distance
//
// A residual sum, a gated unit or `a @ b - target` has no such pair of terms.
// Signs are ignored, since `|a + b|²` cancels as `|a - b|²` does.
//
// Only the matrix ops within E count. One that makes `a` does no harm, as both
// terms see the same rounded `a`.

#include "ampc/Analysis/Cancellation.h"

#include "ampc/Analysis/IndexSpace.h"
#include "ampc/Dialect/Rules/Adjoints.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace ampc;

/// Bounds on the search from one sum: its terms, the values under each term,
/// and the matrix ops in a row. A separable blur of a volume has three.
static constexpr size_t kMostTerms = 8, kMostSources = 48;
static constexpr int kMostProducts = 3;

/// Whether it is a number or is repeated along some dimension, as a scale is.
static bool isScale(Value value) {
  return value.getDefiningOp<BroadcastOp>() ||
         matchPattern(value, m_Constant());
}

/// The value under any views, signs and scales.
static Value unscaled(Value value) {
  while (Operation *op = value.getDefiningOp()) {
    bool isProduct = isa<arith::MulFOp>(op);
    if (isView(op) || isa<DetachOp, arith::NegFOp>(op) ||
        (isa<arith::DivFOp>(op) && isScale(op->getOperand(1))) ||
        (isProduct && isScale(op->getOperand(1)) &&
         !isScale(op->getOperand(0))))
      value = op->getOperand(0);
    else if (isProduct && isScale(op->getOperand(0)) &&
             !isScale(op->getOperand(1)))
      value = op->getOperand(1);
    else
      break;
  }
  return value;
}

/// The operands in which the op is linear, or as good as that here: `norm(a)²`
/// is a square of a root, and a root guards its zero with selects.
static ValueRange linearOperandsOf(Operation *op) {
  if (auto product = dyn_cast<MatrixOp>(op))
    return op->getOperands().take_front(
        isa<RnnOp>(op) ? 0 : product.getNumMatrixOperands());
  if (auto reduce = dyn_cast<ReduceOp>(op))
    return op->getOperands().take_front(reduce.getCombiner() == Combiner::Sum);
  if (isa<ConcatOp, arith::MulFOp>(op))
    return op->getOperands();
  if (isa<arith::SelectOp>(op))
    return op->getOperands().drop_front();
  bool isLinear =
      isView(op) ||
      isa<DetachOp, GatherOp, ReverseOp, ReflectPadOp, UnfoldOp, AvgPoolOp,
          ResizeOp, MeanOp, arith::NegFOp, arith::DivFOp, math::SqrtOp>(op);
  return op->getOperands().take_front(isLinear);
}

namespace {
/// The ops from a term down to a value that it is linear in.
using Path = SmallVector<Operation *>;

struct Source {
  bool isSummed() const {
    return llvm::any_of(path,
                        llvm::IsaPred<MatrixOp, ReduceOp, AvgPoolOp, MeanOp>);
  }

  Value value;
  Path path;
};

/// `E(first second)`. Its path ends in the op that multiplies the two, which
/// may be a matrix op that also sums.
struct Moment {
  Value first, second;
  Path path;
};

struct Term {
  explicit Term(Value value);

  /// The op that makes the term, if that multiplies, and its factors' sources.
  Operation *product = nullptr;
  std::vector<Source> left, right;
  std::vector<Moment> moments;
};
} // namespace

static std::vector<Source> sourcesOf(Value value) {
  std::vector<Source> sources{{value, {}}};
  DenseSet<Value> seen{value};
  for (size_t next = 0; next < std::min(sources.size(), kMostSources); ++next) {
    Operation *op = sources[next].value.getDefiningOp();
    if (!op)
      continue;
    Path path = sources[next].path;
    path.push_back(op);
    if (llvm::count_if(path, llvm::IsaPred<MatrixOp>) > kMostProducts)
      continue;
    for (Value operand : linearOperandsOf(op))
      if (seen.insert(operand).second)
        sources.push_back({operand, path});
  }
  return sources;
}

static bool multiplies(Operation *op) {
  return isa_and_present<arith::MulFOp, MatmulOp, ConvolutionOp>(op);
}

static bool isParameter(Value value) {
  return isa_and_present<LoadOp>(value.getDefiningOp()) ||
         (isa<BlockArgument>(value) && Adjoints::isWeight(value));
}

Term::Term(Value value) {
  if (multiplies(value.getDefiningOp())) {
    product = value.getDefiningOp();
    left = sourcesOf(product->getOperand(0));
    right = sourcesOf(product->getOperand(1));
  }
  for (Source &source : sourcesOf(value)) {
    Operation *op = source.value.getDefiningOp();
    if (!multiplies(op))
      continue;
    source.path.push_back(op);
    if (!source.isSummed())
      continue;
    Value first = unscaled(op->getOperand(0));
    Value second = unscaled(op->getOperand(1));
    if (auto size = first.getDefiningOp<math::AbsFOp>();
        size && first == second)
      first = second = unscaled(size.getOperand());
    // A layer is no moment of its input and its weight.
    if (isa<MatrixOp>(op) && isParameter(first) != isParameter(second))
      continue;
    moments.push_back({first, second, source.path});
    // With weights, `w * a * b` is `(w * a) * b`.
    for (auto [inner, other] : {std::pair(first, second), {second, first}})
      if (auto weighted = inner.getDefiningOp<arith::MulFOp>();
          weighted && first != second)
        for (Value factor : llvm::map_range(weighted->getOperands(), unscaled))
          if (factor == other || !isa<MatrixOp>(op))
            moments.push_back({factor, other, source.path});
  }
}

/// The source that makes a factor `E(value)`, or null. Its path must avoid the
/// moment's own product: `f(h) - g(h) * k(h)` is no covariance just because `h`
/// is a product.
static const Source *findMean(ArrayRef<Source> sources, Value value,
                              const Moment &moment) {
  const auto *found = llvm::find_if(sources, [&](const Source &source) {
    return source.value == value && source.isSummed() &&
           !llvm::is_contained(source.path, moment.path.back());
  });
  return found == sources.end() ? nullptr : found;
}

/// The ops within the terms, if those are `E(a b)` and `E(a) E(b)`.
static Path matchCovariance(const Term &joint, const Term &means) {
  for (const Moment &moment : joint.moments) {
    for (auto [a, b] : {std::pair(moment.first, moment.second),
                        {moment.second, moment.first}}) {
      const Source *left = findMean(means.left, a, moment);
      const Source *right = findMean(means.right, b, moment);
      if (!left || !right)
        continue;
      Path ops = moment.path;
      ops.append(left->path);
      ops.append(right->path);
      ops.push_back(means.product);
      return ops;
    }
  }
  return {};
}

/// The ops within the terms, if those are `E(a a)` and `a @ b`.
static Path matchDistance(const Term &square, const Term &cross) {
  if (!isa_and_present<MatrixOp>(cross.product))
    return {};
  auto factors = llvm::map_to_vector(cross.product->getOperands(), unscaled);
  for (const Moment &moment : square.moments) {
    if (moment.first != moment.second ||
        !llvm::is_contained(factors, moment.first))
      continue;
    Path ops = moment.path;
    ops.push_back(cross.product);
    return ops;
  }
  return {};
}

/// The nearest terms of a sum, through any sums among them.
static SetVector<Value> termsOf(Operation *sum) {
  SetVector<Value> parts, terms;
  parts.insert(sum->getResult(0));
  for (size_t next = 0; next < parts.size(); ++next) {
    Operation *op = parts[next].getDefiningOp();
    if (!isa_and_present<arith::AddFOp, arith::SubFOp>(op))
      terms.insert(parts[next]);
    else if (parts.size() < 2 * kMostTerms)
      parts.insert_range(llvm::map_range(op->getOperands(), unscaled));
  }
  return terms;
}

DenseMap<Operation *, Cancellation>
ampc::findCancellations(func::FuncOp function) {
  using enum Cancellation::Kind;
  DenseMap<Operation *, Cancellation> found;
  auto note = [&](const Path &ops, Cancellation cancellation) {
    for (Operation *op : llvm::make_filter_range(ops, llvm::IsaPred<MatrixOp>))
      found.insert({op, cancellation});
  };
  for (Operation &sum : function.getOps()) {
    if (!isa<arith::AddFOp, arith::SubFOp>(sum))
      continue;
    SetVector<Value> values = termsOf(&sum);
    std::vector<Term> terms(values.begin(), values.end());
    for (const Term &first : terms) {
      for (const Term &second : terms) {
        if (&first == &second)
          continue;
        note(matchCovariance(first, second), {Covariance, &sum});
        note(matchDistance(first, second), {Distance, &sum});
      }
    }
  }
  return found;
}
