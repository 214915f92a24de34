#include "ModuleUtils.h"
#include "ampc/Analysis/IndexSpace.h"
#include "ampc/Dialect/Builders/TensorBuilder.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Precision/Widths.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_ASSIGNPRECISION
#include "ampc/Transforms/Passes.h.inc"

/// Whether casting a view's whole source costs no more than casting the view.
static bool castsAtSource(Operation *view) {
  auto slice = dyn_cast<SliceOp>(view);
  if (!slice)
    return true;
  int64_t covered = 0;
  for (Operation *user : slice.getSource().getUsers())
    if (isa<SliceOp>(user))
      covered += sizeOf(user->getResult(0));
  return covered >= sizeOf(slice.getSource());
}

namespace {
/// Makes one 16-bit copy of each value, right after the value's definition.
class Narrower {
public:
  explicit Narrower(FloatType type) : type(type) {}

  Value narrow(Value wide) {
    if (Value known = twins.lookup(wide))
      return known;
    Value twin = makeTwin(wide);
    twins[wide] = twin;
    return twin;
  }

private:
  Value makeTwin(Value wide) {
    OpBuilder builder(wide.getContext());
    builder.setInsertionPointAfterValue(wide);
    Type narrowType = typeOf(wide).clone(type);
    Operation *producer = wide.getDefiningOp();
    if (!isView(producer) || !castsAtSource(producer))
      return builder.createOrFold<arith::TruncFOp>(wide.getLoc(), narrowType,
                                                   wide);
    Value source = narrow(producer->getOperand(0));
    builder.setInsertionPointAfter(producer);
    Operation *view = builder.clone(*producer);
    view->setOperand(0, source);
    view->getResult(0).setType(narrowType);
    return view->getResult(0);
  }

  FloatType type;
  DenseMap<Value, Value> twins;
};

struct AssignPrecisionPass : impl::AssignPrecisionBase<AssignPrecisionPass> {
  using Base::Base;

  static void assign(MatrixOp op, Narrower &narrower) {
    for (OpOperand &operand : matrixOperandsOf(op))
      operand.set(narrower.narrow(operand.get()));
    if (widthOf(op) == Width::Wide_Result)
      return;

    Value result = op->getResult(0);
    result.setType(typeOf(result).clone(elementOf(op->getOperand(0))));
    TensorBuilder b(op);
    b.setInsertionPointAfter(op);
    Value wide = b(result).widened();
    result.replaceAllUsesExcept(wide, wide.getDefiningOp());
  }

  void runOnOperation() override {
    chooseWidths(getOperation(), {level, dtype, target, {}, {}});
    SmallVector<Attribute> narrowed;
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      for (Block &block : function) {
        Narrower narrower(getFloatType(&getContext(), dtype));
        for (MatrixOp op : block.getOps<MatrixOp>()) {
          if (!willBeNarrowed(op))
            continue;
          assign(op, narrower);
          if (Attribute name = op->getAttr(names::kOpName))
            narrowed.push_back(name);
        }
        eraseDeadOps(block);
      }
    }
    if (!narrowed.empty())
      getOperation()->setAttr(names::kNarrowOps,
                              ArrayAttr::get(&getContext(), narrowed));
  }
};
} // namespace
} // namespace ampc
