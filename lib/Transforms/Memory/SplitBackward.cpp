#include "ModuleUtils.h"
#include "SavedValues.h"
#include "ampc/Dialect/Builders/TensorBuilder.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Passes.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_SPLITBACKWARD
#include "ampc/Transforms/Passes.h.inc"

/// Saved values are aligned as the arena's tensors are.
static constexpr int64_t kAlignment = 256;

namespace {
/// Copies the backward pass of a joint function into a function of its own.
class BackwardBuilder {
public:
  explicit BackwardBuilder(func::FuncOp joint)
      : joint(joint), backward(createEmpty(joint)),
        b(backward.front().getTerminator()) {}

  void addInput(Value value, StringRef key, int64_t number) {
    copies.map(value, appendArgument(backward, value.getType(), value.getLoc(),
                                     {key, b.getI64IntegerAttr(number)}));
  }
  void addGradient(BlockArgument gradient, int64_t output, bool isUsed) {
    gradients[gradient] = isUsed;
    if (isUsed)
      addInput(gradient, names::kGradientOf, output);
  }
  void build(unsigned outputs);

private:
  static func::FuncOp createEmpty(func::FuncOp joint);
  Value copyOf(Value value);
  void copy(Operation *op);

  func::FuncOp joint, backward;
  TensorBuilder b;
  IRMapping copies;
  DenseSet<Operation *> forward;
  /// Each value that depends on the gradients of outputs, and whether one of
  /// those outputs is used. Such values are linear in the gradients, so one
  /// that depends only on unused outputs is zero.
  DenseMap<Value, bool> gradients;
};
} // namespace

func::FuncOp BackwardBuilder::createEmpty(func::FuncOp joint) {
  OpBuilder builder(joint.getContext());
  builder.setInsertionPointAfter(joint);
  auto function =
      func::FuncOp::create(builder, joint.getLoc(), names::kBackward,
                           builder.getFunctionType({}, {}));
  builder.setInsertionPointToEnd(function.addEntryBlock());
  func::ReturnOp::create(builder, joint.getLoc());
  return function;
}

/// A value is recomputed just before its first use, so that its life is short.
Value BackwardBuilder::copyOf(Value value) {
  if (copies.contains(value))
    return copies.lookup(value);
  if (gradients.contains(value))
    copies.map(value, Value(b.constant(typeOf(value), 0)));
  else if (auto input = dyn_cast<BlockArgument>(value))
    addInput(input, names::kInput, input.getArgNumber());
  else
    copy(value.getDefiningOp());
  return copies.lookup(value);
}

void BackwardBuilder::copy(Operation *op) {
  for (Value operand : op->getOperands())
    copyOf(operand);
  Operation *copy = b.clone(*op, copies);
  if (isa<Command>(op) && forward.contains(op))
    copy->setAttr(names::kRecomputed, b.getUnitAttr());
}

void BackwardBuilder::build(unsigned outputs) {
  forward = findForwardOps(joint.front(), outputs);
  for (Operation &op : joint.front().without_terminator()) {
    std::optional<bool> isUsed;
    for (Value operand : op.getOperands())
      if (auto found = gradients.find(operand); found != gradients.end())
        isUsed = isUsed.value_or(false) || found->second;
    if (!isUsed)
      continue;
    for (Value result : op.getResults())
      gradients[result] = *isUsed;
    if (*isUsed)
      copy(&op);
  }

  SmallVector<AddedResult> results;
  for (OpOperand &result :
       joint.front().getTerminator()->getOpOperands().drop_front(outputs))
    if (gradients.lookup_or(result.get(), true))
      results.push_back(
          {copyOf(result.get()),
           {names::kGradientOf, joint.getResultAttr(result.getOperandNumber(),
                                                    names::kGradientOf)}});
  returnAlso(backward, results);
  eraseDeadOps(backward.front());

  llvm::BitVector unread(backward.getNumArguments());
  for (BlockArgument input : backward.getArguments())
    unread[input.getArgNumber()] =
        input.use_empty() &&
        !backward.getArgAttr(input.getArgNumber(), names::kGradientOf);
  (void)backward.eraseArguments(unread);
}

static void split(func::FuncOp joint, ArrayRef<int64_t> unusedOutputs,
                  const SavingOptions &options) {
  llvm::BitVector addedArguments(joint.getNumArguments()),
      addedResults(joint.getNumResults());
  for (unsigned i : llvm::seq(joint.getNumArguments()))
    addedArguments[i] = bool(joint.getArgAttr(i, names::kGradientOf));
  for (unsigned i : llvm::seq(joint.getNumResults()))
    addedResults[i] = bool(joint.getResultAttr(i, names::kGradientOf));
  unsigned outputs = joint.getNumResults() - addedResults.count();

  eraseDeadOps(joint.front());
  BackwardBuilder backward(joint);
  for (unsigned i : addedArguments.set_bits()) {
    int64_t output =
        joint.getArgAttrOfType<IntegerAttr>(i, names::kGradientOf).getInt();
    backward.addGradient(joint.getArgument(i), output,
                         !llvm::is_contained(unusedOutputs, output));
  }
  SmallVector<AddedResult> saved;
  int64_t offset = 0;
  for (Value value : chooseSavedValues(joint, outputs, options)) {
    backward.addInput(value, names::kSavedAt, offset);
    saved.push_back(
        {value, {names::kSavedAt, Builder(joint).getI64IntegerAttr(offset)}});
    offset += int64_t(llvm::alignTo(bytesOf(value), kAlignment));
  }
  backward.build(outputs);

  joint.front().getTerminator()->eraseOperands(addedResults);
  (void)joint.eraseResults(addedResults);
  returnAlso(joint, saved);
  eraseDeadOps(joint.front());
  (void)joint.eraseArguments(addedArguments);
}

namespace {
struct SplitBackwardPass : impl::SplitBackwardBase<SplitBackwardPass> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp forward = findForward(getOperation());
    if (!forward)
      return;
    if (failed(verifyPhase(Phase::Legalized, forward.front())))
      return signalPassFailure();
    if (takesGradients(forward))
      split(forward, unusedOutputs,
            {target, savedShare, liveLimitOf(getOperation())});
    if (StateOp counter =
            StateTable(getOperation()).lookup(control::kCounter)) {
      TensorBuilder b(forward.front().getTerminator());
      b.store(counter, b.load(counter) + 1);
    }
  }
};
} // namespace
} // namespace ampc
