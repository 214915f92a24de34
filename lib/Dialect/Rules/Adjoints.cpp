#include "ampc/Dialect/Rules/Adjoints.h"

#include "ampc/Dialect/IR/Names.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace ampc;

void Adjoints::add(Value value, Value contribution) {
  assertThat(shapeOf(contribution) == shapeOf(value),
             "a gradient has the shape of its value");
  if (opScale != 1) {
    contribution = builder(contribution).widened() * (1 / opScale);
    unscaled.insert(value);
  }
  contributions[value].push_back(contribution);
}

Tensor Adjoints::total(Value value) {
  auto found = contributions.find(value);
  if (found == contributions.end())
    return {};
  Tensor sum = builder(found->second.front());
  for (Value contribution : llvm::drop_begin(found->second))
    sum = sum.widened() + builder(contribution).widened();
  if (opScale != 1)
    sum = sum.widened() * opScale;
  Operation *op = value.getDefiningOp();
  if (unscaled.contains(value) &&
      isa_and_present<ReshapeOp, TransposeOp, BroadcastOp, SliceOp,
                      arith::TruncFOp>(op)) {
    unscaled.insert(op->getOperand(0));
    return sum.widened();
  }
  return sum.to(gradientType(value));
}

void Adjoints::addEagerly(Value value, Value contribution) {
  // Limits how far the gradient is pushed back. A mask may be a sum over all
  // earlier layers, and walking that for each layer would take quadratic time.
  constexpr size_t kMostSteps = 16;
  if (opScale != 1)
    contribution = builder(contribution).widened() * (1 / opScale);
  llvm::SaveAndRestore<double> withoutScale(opScale, 1);
  SmallVector<std::pair<Value, Value>> reached{{value, contribution}};
  for (size_t next = 0; next < reached.size(); ++next) {
    auto [tensor, gradient] = reached[next];
    Operation *op = tensor.getDefiningOp();
    if (next >= kMostSteps || sizeOf(tensor) < sizeOf(value) ||
        !isa_and_present<arith::AddFOp, arith::SelectOp, ReshapeOp,
                         BroadcastOp>(op)) {
      addToRunningSum(tensor, gradient);
      continue;
    }
    Adjoints step(builder);
    cast<Differentiable>(op).backpropagate(step, builder(gradient).widened());
    for (Value operand : SetVector<Value>(llvm::from_range, op->getOperands()))
      if (Tensor total = step.total(operand))
        reached.emplace_back(operand, total);
  }
}

void Adjoints::addToRunningSum(Value value, Value contribution) {
  if (Tensor earlier = total(value)) {
    auto sum = arith::AddFOp::create(builder, earlier.widened(),
                                     builder(contribution).widened());
    sum->setDiscardableAttr(names::kStored, builder.getUnitAttr());
    contribution = sum;
  }
  contributions[value] = {contribution};
}

static bool isWeightArgument(BlockArgument input) {
  auto function = dyn_cast<func::FuncOp>(input.getOwner()->getParentOp());
  return function && function.getArgAttr(input.getArgNumber(), names::kWeight);
}

bool Adjoints::isWeight(Value value) {
  SetVector<Value> sources;
  sources.insert(value);
  for (size_t next = 0; next < sources.size(); ++next) {
    Operation *op = sources[next].getDefiningOp();
    if (!op) {
      if (!isWeightArgument(cast<BlockArgument>(sources[next])))
        return false;
    } else if (op->hasTrait<OpTrait::Elementwise>() ||
               isa<LoadOp, arith::ConstantOp, ReshapeOp, TransposeOp,
                   BroadcastOp, SliceOp, ConcatOp, ReduceOp, ReverseOp>(op)) {
      sources.insert_range(op->getOperands());
    } else {
      return false;
    }
  }
  return true;
}

Type Adjoints::gradientType(Value value) {
  return isWeight(value) ? Float32Type::get(value.getContext())
                         : elementOf(value);
}
