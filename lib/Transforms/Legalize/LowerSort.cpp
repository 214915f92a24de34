#include "ampc/Dialect/Rules/SortKeys.h"
#include "ampc/Transforms/Passes.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_LOWERSORT
#include "ampc/Transforms/Passes.h.inc"

namespace {
/// The library call that sorts `op`'s source. CSE later leaves one call for a
/// sort's values, its positions and its gradient.
class RowSort {
public:
  template <typename Op>
  RowSort(TensorBuilder &b, Op op, int64_t kept)
      : b(b), dims(llvm::to_vector(llvm::seq(op.getType().getRank()))) {
    std::rotate(&dims[op.getDim()], &dims[op.getDim()] + 1, dims.end());
    Tensor keys =
        sortKeysOf(b(op.getSource()), op.getDescending()).transpose(dims);
    shape = Shape(shapeOf(keys));
    int64_t rows = sizeOf(keys) / shape.back();
    order =
        b.make<SortRowsOp>(RankedTensorType::get({rows, kept}, b.getI32Type()),
                           keys.reshape({rows, shape.back()}));
  }

  Tensor positions() const { return restored(order); }

  /// One flat scatter takes the rows in turn, and so stays within the cache.
  Tensor places() const {
    ArrayRef<int64_t> matrix = shapeOf(order);
    Type i32 = b.getI32Type(), i64 = b.getI64Type();
    Tensor flat = b.iota(matrix, 0, i64) * double(shape.back()) + order.to(i64);
    Tensor beyond =
        b.constant(RankedTensorType::get({llvm::product_of(shape)}, i32),
                   double(matrix[1]));
    Tensor places = b.make<ScatterCombineOp>(
        ScatterKind::Min, beyond, flat.reshape({sizeOf(order)}),
        b.iota(matrix, 1, i32).reshape({sizeOf(order)}), 0);
    return restored(places.reshape({matrix[0], shape.back()}));
  }

private:
  /// Gives a matrix of rows the source's dimensions again.
  Tensor restored(Tensor matrix) const {
    Shape split(shape);
    split.back() = shapeOf(matrix).back();
    return matrix.reshape(split).transpose(invertPermutationVector(dims));
  }

  TensorBuilder &b;
  /// The source's dimensions with the sorted one last, and their sizes.
  Shape dims, shape;
  Tensor order;
};

struct LowerSortPass : impl::LowerSortBase<LowerSortPass> {
  void runOnOperation() override {
    getOperation().walk([](Operation *op) {
      TensorBuilder b(op);
      auto positionsFor = [&](auto sort) {
        return RowSort(b, sort, shapeOf(sort)[sort.getDim()]).positions();
      };
      Value lowered =
          TypeSwitch<Operation *, Value>(op)
              .Case([&](SortOp sort) {
                return b.make<GatherOp>(sort.getType(), sort.getSource(),
                                        positionsFor(sort), sort.getDim());
              })
              .Case([&](ArgSortOp sort) {
                return positionsFor(sort).to(elementOf(sort));
              })
              .Case([&](SortPlacesOp sort) {
                return RowSort(b, sort, int64_t(sort.getKept())).places();
              })
              .Default([](Operation *) { return Value(); });
      if (!lowered)
        return;
      op->getResult(0).replaceAllUsesWith(lowered);
      op->erase();
    });
  }
};
} // namespace
} // namespace ampc
