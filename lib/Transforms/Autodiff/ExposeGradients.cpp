#include "ModuleUtils.h"
#include "Update/StepStatus.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Passes.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_EXPOSEGRADIENTS
#include "ampc/Transforms/Passes.h.inc"

namespace {
struct ExposeGradientsPass : impl::ExposeGradientsBase<ExposeGradientsPass> {
  void runOnOperation() override {
    if (findForward(getOperation()))
      return;
    UpdateOp update = findUpdate(getOperation());
    if (!update)
      return signalPassFailure();
    auto train = update->getParentOfType<func::FuncOp>();
    eraseUpdate(getOperation());
    StateTable states(getOperation());
    states.declareCounter(control::kSeed);
    states.declareCounter(control::kCounter);
    checkBuffers(update);

    TensorBuilder b(update);
    SmallVector<Tensor> gradients;
    SmallVector<AddedResult> outputs;
    auto expose = [&](Value value, const Twine &name) {
      outputs.push_back({value, {names::kName, b.getStringAttr(name)}});
    };
    for (auto [name, gradient] :
         llvm::zip(update.getParameters().getAsValueRange<FlatSymbolRefAttr>(),
                   update.getGradients())) {
      gradients.push_back(b(gradient));
      expose(gradient, name + ":gradient");
    }
    for (StoreOp store : llvm::make_early_inc_range(train.getOps<StoreOp>())) {
      if (states.lookup(store.getState()).getRole() == Role::Buffer)
        expose(store.getValue(), store.getState() + ":next");
      store.erase();
    }
    returnAlso(train, outputs);

    StepStatus status(b, update);
    status.judge(sumOfSquares(b, gradients));
    status.publish();
    update.erase();
    eraseDeadOps(train.front());
  }
};
} // namespace
} // namespace ampc
