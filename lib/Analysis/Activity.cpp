#include "ampc/Analysis/Activity.h"

#include "ampc/Dialect/IR/Names.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace ampc;

Activity::Activity(Operation *module) {
  SymbolTable symbols(module);
  for (StringRef name : {names::kForward, names::kTrain})
    if (auto function = symbols.lookup<func::FuncOp>(name))
      for (BlockArgument input : function.getArguments())
        if (function.getArgAttr(input.getArgNumber(), names::kWantsGradient))
          active.insert(input);
  module->walk([&](Operation *op) {
    if (auto load = dyn_cast<LoadOp>(op)) {
      if (symbols.lookup<StateOp>(load.getState()).getOptimizer())
        active.insert(load);
      return;
    }
    if (isa<DetachOp>(op) ||
        llvm::none_of(op->getOperands(), [&](Value v) { return isActive(v); }))
      return;
    for (Value result : op->getResults())
      if (isa<FloatType>(getElementTypeOrSelf(result)))
        active.insert(result);
  });
}
