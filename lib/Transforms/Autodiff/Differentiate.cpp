#include "Backpropagate.h"
#include "ModuleUtils.h"
#include "ampc/ABI/Repairs.h"
#include "ampc/Analysis/Activity.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/Rules/Adjoints.h"
#include "ampc/Transforms/Passes.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_DIFFERENTIATE
#include "ampc/Transforms/Passes.h.inc"

using StateGradients = llvm::MapVector<Attribute, Tensor>;

static double scaleOf(Operation *op, const Repairs &repairs) {
  auto name = op->getAttrOfType<StringAttr>(names::kOpName);
  if (!name || !elementOf(op->getOperand(0)).isF16())
    return 1;
  return std::ldexp(1, repairs.exponentOf(name.str()));
}

/// Carries the gradients in `adjoints` back to the arguments and the states.
static LogicalResult backpropagate(Block &body, const Activity &activity,
                                   const Repairs &repairs, Adjoints &adjoints,
                                   StateGradients &gradients) {
  for (Operation *op :
       llvm::to_vector(llvm::make_pointer_range(llvm::reverse(body)))) {
    if (!hasGradient(op, adjoints,
                     [&](Value value) { return activity.isActive(value); }))
      continue;
    llvm::SaveAndRestore scaled(adjoints.opScale, scaleOf(op, repairs));
    if (auto load = dyn_cast<LoadOp>(op)) {
      adjoints.builder.setLoc(load.getLoc());
      Tensor &sum = gradients[load.getStateAttr()];
      sum = sum ? sum + adjoints.total(load) : adjoints.total(load);
    } else if (failed(backpropagate(op, adjoints))) {
      return failure();
    }
  }
  return success();
}

static NamedAttribute gradientOf(Builder &builder, size_t number) {
  return builder.getNamedAttr(names::kGradientOf,
                              builder.getI64IntegerAttr(int64_t(number)));
}

static LogicalResult differentiateStep(func::FuncOp train,
                                       const Activity &activity,
                                       const Repairs &repairs) {
  Operation *end = train.front().getTerminator();
  Value loss = end->getOperand(0);
  if (!activity.isActive(loss))
    return emitError(loss.getLoc(), "the loss depends on no trained parameter");

  TensorBuilder b(end);
  Adjoints adjoints(b);
  if (findOp<SectionOp>(train.front()))
    SectionOp::create(b, Section::Backward);
  Value seed = SeedOp::create(b);
  adjoints.lossScale = seed;
  adjoints.add(loss, seed);
  StateGradients gradients;
  if (failed(
          backpropagate(train.front(), activity, repairs, adjoints, gradients)))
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
  return success();
}

static LogicalResult differentiateForward(func::FuncOp forward,
                                          const Activity &activity,
                                          const Repairs &repairs) {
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
  if (failed(backpropagate(forward.front(), activity, repairs, adjoints, none)))
    return failure();

  b.setLoc(end->getLoc());
  SmallVector<AddedResult> gradients;
  for (BlockArgument input : inputs)
    if (Tensor gradient =
            activity.isActive(input) ? adjoints.total(input) : Tensor())
      gradients.push_back(
          {gradient.widened(), gradientOf(b, input.getArgNumber())});
  returnAlso(forward, gradients);
  return success();
}

namespace {
struct DifferentiatePass : impl::DifferentiateBase<DifferentiatePass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    func::FuncOp entry = findEntryPoint(module);
    if (!entry)
      return signalPassFailure();
    Repairs repairs;
    for (const std::string &subject : scale) {
      if (!repairs.add({subject, Repair::Scale})) {
        module.emitError(
            "expected scale=OP:EXPONENT, with an exponent from 0 to ")
            << Repairs::kMostExponent << ", found \"" << subject << '"';
        return signalPassFailure();
      }
    }
    Activity activity(module);
    if (failed(findForward(module)
                   ? differentiateForward(entry, activity, repairs)
                   : differentiateStep(entry, activity, repairs)))
      return signalPassFailure();
    eraseCustomGradients(module);
    eraseDeadOps(entry.front());
  }
};
} // namespace
} // namespace ampc
