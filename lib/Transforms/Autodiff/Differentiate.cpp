#include "ModuleUtils.h"
#include "ampc/Analysis/Activity.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/Rules/Adjoints.h"
#include "ampc/Transforms/Passes.h"
#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_DIFFERENTIATE
#include "ampc/Transforms/Passes.h.inc"

using StateGradients = llvm::MapVector<Attribute, Tensor>;

/// Carries the gradients in `adjoints` back to the arguments and the states.
static LogicalResult backpropagate(Block &body, const Activity &activity,
                                   Adjoints &adjoints,
                                   StateGradients &gradients) {
  TensorBuilder &b = adjoints.builder;
  for (Operation *op :
       llvm::to_vector(llvm::make_pointer_range(llvm::reverse(body)))) {
    if (llvm::none_of(op->getResults(), [&](Value result) {
          return activity.isActive(result) && adjoints.contains(result);
        }))
      continue;
    // Backward ops answer to the source line of their forward op.
    b.setLoc(op->getLoc());
    Tensor gradient = adjoints.total(op->getResult(0));
    if (auto load = dyn_cast<LoadOp>(op)) {
      Tensor &sum = gradients[load.getStateAttr()];
      sum = sum ? sum + gradient : gradient;
      continue;
    }
    auto rule = dyn_cast<Differentiable>(op);
    if (!rule)
      return emitError(op->getLoc())
             << op->getName() << " has no gradient rule";
    rule.backpropagate(adjoints, gradient);
  }
  return success();
}

static NamedAttribute gradientOf(Builder &builder, size_t number) {
  return builder.getNamedAttr(names::kGradientOf,
                              builder.getI64IntegerAttr(int64_t(number)));
}

static LogicalResult differentiateStep(func::FuncOp train,
                                       const Activity &activity) {
  Operation *end = train.front().getTerminator();
  Value loss = end->getOperand(0);
  if (!activity.isActive(loss))
    return emitError(loss.getLoc(), "the loss depends on no trained parameter");

  TensorBuilder b(end);
  Adjoints adjoints(b);
  Value seed = SeedOp::create(b);
  adjoints.add(loss, seed);
  StateGradients gradients;
  if (failed(backpropagate(train.front(), activity, adjoints, gradients)))
    return failure();

  b.setLoc(loss.getLoc());
  SmallVector<AddedResult> ofArguments;
  for (BlockArgument input : train.getArguments()) {
    if (!activity.isActive(input))
      continue;
    Tensor gradient = adjoints.total(input);
    ofArguments.push_back(
        {gradient ? gradient.widened()
                  : b.constant(typeOf(input).clone(b.getF32Type()), 0),
         gradientOf(b, input.getArgNumber())});
  }
  if (!ofArguments.empty())
    returnAlso(train, ofArguments);
  UpdateOp::create(
      b, loss, seed,
      b.getArrayAttr(llvm::to_vector(llvm::make_first_range(gradients))),
      llvm::to_vector_of<Value>(llvm::make_second_range(gradients)));
  eraseDeadOps(train.front());
  return success();
}

static LogicalResult differentiateForward(func::FuncOp forward,
                                          const Activity &activity) {
  Operation *end = forward.front().getTerminator();
  SmallVector<BlockArgument> inputs(forward.getArguments());
  TensorBuilder b(end);
  Adjoints adjoints(b);
  for (auto [number, output] : llvm::enumerate(end->getOperands()))
    if (activity.isActive(output))
      adjoints.add(output,
                   appendArgument(forward, typeOf(output).clone(b.getF32Type()),
                                  output.getLoc(), gradientOf(b, number)));
  StateGradients none;
  if (failed(backpropagate(forward.front(), activity, adjoints, none)))
    return failure();

  b.setLoc(end->getLoc());
  SmallVector<AddedResult> gradients;
  for (BlockArgument input : inputs)
    if (Tensor gradient =
            activity.isActive(input) ? adjoints.total(input) : Tensor())
      gradients.push_back(
          {gradient.widened(), gradientOf(b, input.getArgNumber())});
  returnAlso(forward, gradients);
  eraseDeadOps(forward.front());
  return success();
}

namespace {
struct DifferentiatePass : impl::DifferentiateBase<DifferentiatePass> {
  void runOnOperation() override {
    if (func::FuncOp forward = findForward(getOperation())) {
      if (failed(differentiateForward(forward, Activity(getOperation()))))
        signalPassFailure();
      return;
    }
    func::FuncOp train = findTrain(getOperation());
    if (!train || failed(differentiateStep(train, Activity(getOperation()))))
      signalPassFailure();
  }
};
} // namespace
} // namespace ampc
