#include "ampc/Dialect/Builders/TensorBuilder.h"
#include "ampc/Transforms/Passes.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_ASSIGNLAYOUT
#include "ampc/Transforms/Passes.h.inc"

/// Sizes are padded to a multiple of this, which is 16 bytes of 16-bit
/// elements.
static constexpr int64_t kMultiple = 8;
/// Padding a shorter dimension gains less than the copy costs.
static constexpr int64_t kShortestPadded = 64;

namespace {
/// One dimension of a tensor.
struct Axis {
  Value tensor;
  int64_t dim;

  /// The same dimension of the view's source, if the tensor is a view that
  /// keeps it whole.
  std::optional<Axis> inSource() const {
    if (auto transpose = tensor.getDefiningOp<TransposeOp>())
      return Axis{transpose.getSource(), transpose.getPermutation()[dim]};
    auto reshape = tensor.getDefiningOp<ReshapeOp>();
    if (!reshape)
      return std::nullopt;
    ArrayRef<int64_t> from = shapeOf(reshape.getSource());
    ArrayRef<int64_t> kept = shapeOf(tensor).drop_front(dim);
    if (from.take_back(kept.size()) != kept)
      return std::nullopt;
    return Axis{reshape.getSource(), int64_t(from.size() - kept.size())};
  }

  bool liesAlongMemory() const {
    std::optional<Axis> source = inSource();
    return source ? source->liesAlongMemory()
                  : dim == typeOf(tensor).getRank() - 1;
  }

  /// Pads beneath the views, so that a matrix and its transpose share the copy.
  Tensor padded(TensorBuilder &b, int64_t extra) const {
    std::optional<Axis> source = inSource();
    if (!source || extra == 0)
      return b(tensor).pad(dim, 0, extra);
    Tensor longer = source->padded(b, extra);
    if (auto transpose = tensor.getDefiningOp<TransposeOp>())
      return longer.transpose(transpose.getPermutation());
    Shape shape(shapeOf(tensor));
    shape[dim] += extra;
    return longer.reshape(shape);
  }
};
} // namespace

/// How much to add to a size that these two axes share.
static int64_t paddingOf(Axis first, Axis second) {
  int64_t size = shapeOf(first.tensor)[first.dim];
  if (size < kShortestPadded ||
      !(first.liesAlongMemory() || second.liesAlongMemory()))
    return 0;
  return int64_t(llvm::alignTo(size, kMultiple)) - size;
}

static void padProduct(MatmulOp op) {
  ArrayRef<int64_t> shape = shapeOf(op);
  if (shape.size() != 3 || shape.front() != 1 || elementOf(op.getLhs()).isF32())
    return;
  Value lhs = op.getLhs(), rhs = op.getRhs();
  int64_t rows = paddingOf({lhs, 1}, {op, 1});
  int64_t depth = paddingOf({lhs, 2}, {rhs, 1});
  int64_t columns = paddingOf({rhs, 2}, {op, 2});
  if (rows + depth + columns == 0)
    return;

  TensorBuilder b(op);
  lhs = Axis{Axis{lhs, 1}.padded(b, rows), 2}.padded(b, depth);
  rhs = Axis{Axis{rhs, 1}.padded(b, depth), 2}.padded(b, columns);
  Tensor product = b.matmul(lhs, rhs, elementOf(op));
  product.getDefiningOp()->setAttrs(op->getAttrs());
  op.replaceAllUsesWith(
      Value(product.slice(1, 0, shape[1]).slice(2, 0, shape[2])));
  op.erase();
}

/// For FP8, cuBLASLt insists on rows that are multiples of 16 bytes.
static void padScaledProduct(ScaledMatmulOp op) {
  auto missing = [](int64_t size) {
    return int64_t(llvm::alignTo(size, 16)) - size;
  };
  RankedTensorType type = op.getType();
  int64_t depth = missing(shapeOf(op.getLhs())[1]),
          columns = missing(type.getDimSize(1));
  if (depth + columns == 0)
    return;
  TensorBuilder b(op);
  Value lhs = b(op.getLhs()).pad(1, 0, depth);
  Value rhs = b(op.getRhs()).pad(1, 0, depth).pad(0, 0, columns);
  Value wide =
      ScaledMatmulOp::create(b, type.clone({shapeOf(lhs)[0], shapeOf(rhs)[0]}),
                             lhs, op.getLhsScale(), rhs, op.getRhsScale());
  op.replaceAllUsesWith(Value(b(wide).slice(1, 0, type.getDimSize(1))));
  op.erase();
}

static void padChannels(ConvolutionOp op) {
  // cuDNN has kernels for a network's first layer that take four channels.
  constexpr int64_t kImageChannels = 4;
  if (op.getGroups() != 1 || elementOf(op.getLhs()).isF32())
    return;
  auto [input, weight, output] = op.getTensors();
  int64_t last = op.getType().getRank() - 1;
  auto missing = [](int64_t size, int64_t multiple) {
    return int64_t(llvm::alignTo(size, multiple)) - size;
  };
  int64_t channels = shapeOf(input).back(), filters = shapeOf(output).back();
  int64_t moreChannels = missing(
      channels, channels <= kImageChannels ? kImageChannels : kMultiple);
  int64_t moreFilters = missing(filters, kMultiple);
  if (moreChannels + moreFilters == 0)
    return;

  TensorBuilder b(op);
  Value result = op.getResult();
  Shape shape(shapeOf(result));
  // Pads an operand. For the result it only grows `shape` and gives null, which
  // tells `solve` which tensor to compute.
  auto grow = [&](Value tensor, int64_t first, int64_t final) -> Value {
    if (tensor != result)
      return b(tensor).pad(0, 0, first).pad(last, 0, final);
    shape.front() += first;
    shape.back() += final;
    return {};
  };
  ConvolutionOp::Tensors known{grow(input, 0, moreChannels),
                               grow(weight, moreFilters, moreChannels),
                               grow(output, 0, moreFilters)};
  Tensor wide = b(op.solve(b, known, op.getType().clone(shape)));
  result.replaceAllUsesWith(wide.slice(0, 0, shapeOf(result).front())
                                .slice(last, 0, shapeOf(result).back()));
  op.erase();
}

static void narrowResult(ConvolutionOp op) {
  Type narrow = elementOf(op.getLhs());
  if (elementOf(op) == narrow)
    return;
  op.getResult().setType(op.getType().clone(narrow));
  TensorBuilder b(op);
  b.setInsertionPointAfter(op);
  Value wide = b(op).widened();
  op.getResult().replaceAllUsesExcept(wide, wide.getDefiningOp());
}

namespace {
struct AssignLayoutPass : impl::AssignLayoutBase<AssignLayoutPass> {
  void runOnOperation() override {
    getOperation().walk(padProduct);
    getOperation().walk(padScaledProduct);
    getOperation().walk(padChannels);
    getOperation().walk(narrowResult);
  }
};
} // namespace
} // namespace ampc
