// A trained head's logits may all lie near -60, where bf16's numbers are a
// quarter apart. With m for any vector, and best the mean of the weight's
// columns,
//
//   h W = h (W - m) + h · m
//
// The first term is small, and so are the columns of W that carried the offset,
// so both keep their digits in 16 bits. The second is one f32 for each row.

#include "ModuleUtils.h"
#include "ampc/Analysis/IndexSpace.h"
#include "ampc/Dialect/Builders/TensorBuilder.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Precision/Widths.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_CENTERLOGITS
#include "ampc/Transforms/Passes.h.inc"

/// The f32 value that a matrix operand was rounded from, or else that operand.
static Tensor unrounded(TensorBuilder &b, Value narrow) {
  if (auto cast = narrow.getDefiningOp<arith::TruncFOp>())
    return b(cast.getIn());
  Operation *view = narrow.getDefiningOp();
  if (!isView(view))
    return b(narrow).widened();
  Value source = unrounded(b, view->getOperand(0));
  Operation *wide = b.clone(*view);
  wide->setOperand(0, source);
  wide->getResult(0).setType(typeOf(narrow).clone(b.getF32Type()));
  return b(wide->getResult(0));
}

/// The mean of a few evenly spaced classes, which lie along `dim`. It serves as
/// well as the mean of all, and saves a pass over the weight.
static Tensor sampleMean(Tensor weight, int64_t dim) {
  constexpr int64_t kMostSamples = 32;
  Shape shape(shapeOf(weight));
  int64_t samples = std::min(kMostSamples, shape[dim]);
  int64_t spacing = shape[dim] / samples;
  Shape groups = shape;
  groups[dim] = samples;
  groups.insert(groups.begin() + dim + 1, spacing);
  shape[dim] = 1;
  Tensor sum = weight.slice(dim, 0, samples * spacing)
                   .reshape(groups)
                   .slice(dim + 1, spacing / 2, 1)
                   .reduce(Combiner::Sum, {dim, dim + 1});
  return sum.reshape(shape) / double(samples);
}

/// Whether nothing reads a 16-bit value but one product and that one's
/// gradient. Only the ops of the forward pass have names.
static bool servesOnly(Value narrow, MatmulOp product) {
  return llvm::all_of(narrow.getUsers(), [&](Operation *user) {
    if (isa<TransposeOp>(user))
      return servesOnly(user->getResult(0), product);
    return user == product ||
           (isa<MatmulOp>(user) && !user->hasAttr(names::kOpName));
  });
}

static void addToRows(MatmulOp product, Tensor offsets) {
  TensorBuilder &b = offsets.getBuilder();
  auto uses = llvm::to_vector(llvm::make_pointer_range(product->getUses()));
  b.setInsertionPointAfter(product);
  Tensor logits = b(product).widened() + offsets;
  for (OpOperand *use : uses) {
    if (auto cast = dyn_cast<arith::ExtFOp>(use->getOwner()))
      cast.replaceAllUsesWith(Value(logits));
    else if (!isa<CheckOp>(use->getOwner()))
      use->set(logits.to(elementOf(product)));
  }
}

static void center(MatmulOp product, bool isRelative, Target target) {
  // The weight is centered as it lies in memory.
  auto transpose = product.getRhs().getDefiningOp<TransposeOp>();
  Value stored = transpose ? transpose.getSource() : product.getRhs();
  int64_t classes = transpose ? 0 : 1;
  TensorBuilder b(product);

  // A GPU keeps a 16-bit copy for the backward pass anyway, and a centered one
  // can take its place: a softmax's gradient sums to zero over the classes. The
  // CPU's backward pass reads the f32 weight, and needs no copy.
  if (auto cast = stored.getDefiningOp<arith::TruncFOp>();
      cast && isRelative && target.isGPU() && servesOnly(cast, product)) {
    b.setInsertionPoint(cast);
    Tensor weight = b(cast.getIn());
    cast.getInMutable().assign(weight - sampleMean(weight, classes));
    return;
  }

  Tensor weight = unrounded(b, stored), mean = sampleMean(weight, classes);
  Tensor centered = (weight - mean).to(elementOf(stored));
  product.getRhsMutable().assign(transpose ? centered.transposeMatrices()
                                           : centered);
  if (!isRelative)
    addToRows(product,
              (unrounded(b, product.getLhs()) * mean.reshape({sizeOf(mean)}))
                  .reduceRows(Combiner::Sum));
}

namespace {
struct CenterLogitsPass : impl::CenterLogitsBase<CenterLogitsPass> {
  using Base::Base;

  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      for (Block &body : function) {
        bool hasChanged = false;
        for (MatmulOp op : llvm::to_vector(body.getOps<MatmulOp>())) {
          auto kind = dyn_cast_if_present<StringAttr>(op->removeAttr(kLogits));
          if (!kind || elementOf(op.getRhs()).isF32() ||
              typeOf(op).getRank() != 2)
            continue;
          center(op, kind == kRelativeLogits, target);
          hasChanged = true;
        }
        if (hasChanged)
          eraseDeadOps(body);
      }
    }
  }
};
} // namespace
} // namespace ampc
