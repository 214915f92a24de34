#include "ModuleUtils.h"
#include "StepStatus.h"
#include "ampc/Transforms/Passes.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_REPORTFAULTS
#include "ampc/Transforms/Passes.h.inc"

/// Moves an op and all that it needs to the front of their block.
static void hoist(Operation *last) {
  Block &body = *last->getBlock();
  DenseSet<Operation *> needed{last};
  for (Operation *op :
       llvm::to_vector(llvm::make_pointer_range(llvm::reverse(body)))) {
    if (!needed.contains(op))
      continue;
    for (Value operand : op->getOperands())
      needed.insert(operand.getDefiningOp());
    op->moveBefore(&body.front());
  }
}

namespace {
struct ReportFaultsPass : impl::ReportFaultsBase<ReportFaultsPass> {
  void runOnOperation() override {
    func::FuncOp forward = findForward(getOperation());
    if (!forward)
      return;
    bool isChecked = findOp<CheckOp>(forward.front());
    if (!isChecked && !findOp<AssertOp>(forward.front()))
      return;
    TensorBuilder b(forward.front().getTerminator());
    Faults faults = takeAssertions(b);
    Tensor isFinite = takeChecks(b);
    Tensor symptom = select(isFinite, faults.first.filled(AMPC_HEALTHY),
                            AMPC_FORWARD_NOT_FINITE);
    PublishOp publish =
        publishFields(b, faults, {{runtime::StatusField::Symptom, symptom}});
    // The host waits for the status, so it is published before the rest of the
    // pass runs. With overflow checks it stays last: they finish late anyway,
    // and publishing would stop later ops from fusing into the kernels before
    // it.
    if (!isChecked)
      hoist(publish);

    StateTable states(getOperation());
    for (StoreOp store : llvm::to_vector(forward.getOps<StoreOp>())) {
      StateOp buffer = states.lookup(store.getState());
      b.store(buffer, select(equal(faults.first, 0) & isFinite,
                             b(store.getValue()), b.load(buffer)));
      store.erase();
    }
  }
};
} // namespace
} // namespace ampc
