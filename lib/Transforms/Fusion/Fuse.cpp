#include "KernelBuilder.h"
#include "KernelLibrary.h"
#include "ModuleUtils.h"
#include "ampc/Dialect/Builders/TensorBuilder.h"
#include "ampc/Transforms/Passes.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_FUSE
#include "ampc/Transforms/Passes.h.inc"

static bool isDecomposed(Operation *op) {
  if (auto reduce = dyn_cast<ReduceOp>(op))
    return shapeOf(reduce.getSource()).size() == 2 &&
           reduce.getDims() == ArrayRef<int64_t>(1);
  if (auto loop = dyn_cast<LoopOp>(op))
    return llvm::all_of(llvm::make_pointer_range(*loop.getBody()),
                        isDecomposed);
  if (isa<MatmulOp>(op))
    return shapeOf(op->getResult(0)).size() == 3;
  if (!llvm::all_of(op->getResultTypes(), llvm::IsaPred<RankedTensorType>))
    return false;
  return op->hasTrait<OpTrait::Elementwise>() || isView(op) || isCall(op) ||
         isa<arith::ConstantOp, func::ReturnOp, LoadOp, StoreOp, ConcatOp,
             IotaOp, GatherOp, ScatterAddOp, BlockSumOp, JoinOp, YieldOp>(op);
}

/// A kernel can spell out a splat, but must read any other constant.
static void loadConstants(Block &body, StateTable &states, unsigned &count) {
  for (auto constant :
       llvm::make_early_inc_range(body.getOps<arith::ConstantOp>())) {
    if (isa<SplatElementsAttr>(constant.getValue()))
      continue;
    StateOp state = states.declare(
        Role::Constant, "amp:constant" + Twine(count++), typeOf(constant),
        cast<ElementsAttr>(constant.getValue()));
    constant.replaceAllUsesWith(Value(TensorBuilder(constant).load(state)));
    constant.erase();
  }
}

static LaunchOp launch(OpBuilder &builder, const Group &group,
                       const StoredValues &stored, KernelLibrary &library) {
  auto [kernel, inputs] = buildKernel(group, stored);
  auto scatter = group.roots.front().getDefiningOp<ScatterAddOp>();
  Location loc = builder.getFusedLoc(llvm::map_to_vector(
      group.roots, [](Value root) { return root.getLoc(); }));
  return LaunchOp::create(builder, loc, ValueRange(group.outputs).getTypes(),
                          library.add(std::move(kernel)), group.grid.rows,
                          group.grid.columns, group.blockRows.value_or(1),
                          inputs, scatter ? scatter.getBase() : Value());
}

/// Appends the launches and calls in their new order, and then lets the old
/// tensor ops die.
static void fuse(Block &body, KernelLibrary &library,
                 const FuseOptions &options) {
  eraseDeadOps(body);
  for (LoopOp loop : body.getOps<LoopOp>())
    fuse(*loop.getBody(), library, options);
  StoredValues stored(body, options.unfused,
                      /*packsOperands=*/options.target == "cpu");
  Operation *end = body.getTerminator();
  OpBuilder builder(end);
  SmallVector<std::tuple<Value, Value>> replacements;
  for (const Group &group : formGroups(body, stored, options.target != "cpu")) {
    if (group.call)
      group.call->moveBefore(end);
    else if (!group.outputs.empty())
      llvm::append_range(
          replacements,
          llvm::zip(group.outputs,
                    launch(builder, group, stored, library).getResults()));
  }
  for (auto [root, result] : replacements)
    root.replaceAllUsesWith(result);
  for (StoreOp store : llvm::to_vector(body.getOps<StoreOp>()))
    store->moveBefore(end);
  eraseDeadOps(body);
  for (StridedOp view : llvm::to_vector(body.getOps<StridedOp>()))
    view->moveBefore(*view->user_begin());
}

namespace {
struct FusePass : impl::FuseBase<FusePass> {
  using Base::Base;

  void runOnOperation() override {
    SmallVector<func::FuncOp> functions(getOperation().getOps<func::FuncOp>());
    if (functions.empty())
      return;
    StateTable states(getOperation());
    unsigned constants = 0;
    for (func::FuncOp function : functions) {
      if (!function.getBody().hasOneBlock()) {
        emitError(function.getLoc(), "expected a function with one block");
        return signalPassFailure();
      }
      for (Operation &op : function.front()) {
        if (isDecomposed(&op))
          continue;
        emitError(op.getLoc(), "cannot fuse this ")
            << op.getName() << "; run the passes up to --amp-decompose first";
        return signalPassFailure();
      }
      loadConstants(function.front(), states, constants);
    }
    KernelLibrary library(functions.front());
    for (func::FuncOp function : functions)
      fuse(function.front(), library, {unfused, target});
  }
};
} // namespace
} // namespace ampc
