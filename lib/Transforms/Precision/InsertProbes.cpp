#include "Measurements.h"
#include "ModuleUtils.h"
#include "Update/StepStatus.h"
#include "ampc/Analysis/Activity.h"
#include "ampc/Analysis/Ranges.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/IR/Origin.h"
#include "ampc/Dialect/Rules/Adjoints.h"
#include "ampc/Transforms/Precision/Widths.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_INSERTPROBES
#include "ampc/Transforms/Passes.h.inc"

namespace {
struct Label {
  ProbeRole role;
  StringRef op, subject{};
  bool isNarrow = false;
};

class Prober {
public:
  Prober(func::FuncOp function, const InsertProbesOptions &options)
      : function(function), options(options), ranges(function),
        activity(function->getParentOp()),
        states(function->getParentOfType<ModuleOp>()),
        b(function.getLoc(), function.getContext()) {}

  void run() {
    Block &body = function.front();
    SmallVector<Operation *> ops(llvm::make_pointer_range(body));
    for (BlockArgument input : body.getArguments()) {
      auto name = function.getArgAttrOfType<StringAttr>(input.getArgNumber(),
                                                        names::kName);
      probeGiven(input, "input",
                 name ? name.str()
                      : "input " + std::to_string(input.getArgNumber()));
    }
    for (Operation *op : ops) {
      b.setLoc(op->getLoc());
      if (auto load = dyn_cast<LoadOp>(op))
        probeGiven(load,
                   stringifyRole(states.lookup(load.getState()).getRole()),
                   load.getState());
      else if (auto matrixOp = dyn_cast<MatrixOp>(op))
        probeMatrixOp(matrixOp);
      else if (isa<func::ReturnOp>(op))
        probeOutcomes(op);
      else if (options.everyOp && !onlyMovesElements(op) && !isa<DetachOp>(op))
        probeOtherOp(op);
    }
    for (StoreOp store : llvm::make_early_inc_range(body.getOps<StoreOp>())) {
      if (function.getName() == names::kTrain && isFloat(store.getValue()))
        probeNonFiniteElements(store);
      store.erase();
    }
  }

private:
  /// The value without the taps that this pass has put on it. The analyses ran
  /// before those were added.
  static Value untapped(Value value) {
    while (auto tap = value.getDefiningOp<TapOp>())
      value = tap.getSource();
    return value;
  }

  void probe(Value value, Label label) {
    if (!isFloat(value))
      return;
    Range range = ranges.of(untapped(value));
    ProbeOp::create(b, value, label.role, label.op, label.subject,
                    label.isNarrow, /*gradient=*/false,
                    b.getDenseF64ArrayAttr({range.low, range.high}));
  }

  Value tap(Value value, Label label) {
    if (!activity.isActive(untapped(value)))
      return value;
    return TapOp::create(b, value, label.role, label.op, label.subject,
                         label.isNarrow);
  }

  void tapAllUses(Value value, Label label) {
    if (Value tapped = tap(value, label); tapped != value)
      value.replaceUsesWithIf(tapped, [&](OpOperand &use) {
        return use.getOwner() != tapped.getDefiningOp() &&
               !isa<ProbeOp>(use.getOwner());
      });
  }

  void probeGiven(Value value, StringRef kind, StringRef name) {
    if (value.use_empty())
      return;
    // An input has no line in the user's model, so its first reader's serves.
    if (isa<BlockArgument>(value))
      b.setLoc((*llvm::min_element(value.getUsers(), [](auto *a, auto *z) {
                 return a->isBeforeInBlock(z);
               }))->getLoc());
    b.setInsertionPointAfterValue(value);
    // An argument with a declared range is a large constant.
    if (options.everyOp)
      probe(value, declaredRange(value) == Range()
                       ? Label{ProbeRole::Given, kind, name}
                       : Label{ProbeRole::Constant, "constant"});
    tapAllUses(value, {ProbeRole::Outcome, kind, name});
  }

  void probeMatrixOp(MatrixOp op) {
    StringRef kind = plainNameOf(op);
    StringRef name = op->getAttrOfType<StringAttr>(names::kOpName);
    // An op that is 16-bit in the input IR counts as wide here, since no repair
    // could widen it.
    Width width = elementOf(op->getOperand(0)).isF32()
                      ? widthOf(op).value_or(Width::Wide)
                      : Width::Wide;
    bool narrows = width != Width::Wide;
    b.setInsertionPoint(op);
    for (OpOperand &operand : matrixOperandsOf(op)) {
      probe(withoutPadding(operand), {ProbeRole::Operand, kind, name, narrows});
      bool narrowsGradient = !Adjoints::isWeight(operand.get()) ||
                             writesOperandType(op, options.target);
      operand.set(tap(operand.get(), {ProbeRole::Operand, kind, name,
                                      narrows && narrowsGradient}));
    }
    b.setInsertionPointAfter(op);
    Value result = op->getResult(0);
    probe(result, {ProbeRole::Product, kind, name, width == Width::Narrow});
    tapAllUses(result, {ProbeRole::Product, kind, name, narrows});
  }

  void probeOtherOp(Operation *op) {
    if (op->getNumResults() != 1)
      return;
    Value result = op->getResult(0);
    bool isConstant = isa<arith::ConstantOp>(op);
    if (isConstant && ranges.of(result).isBounded())
      return;
    Label label{isConstant ? ProbeRole::Constant : ProbeRole::Computed,
                plainNameOf(op)};
    // These ops pass their gradient on without changing its size, so their
    // operands need no taps.
    if (!isa<arith::AddFOp, arith::SubFOp, arith::NegFOp, SliceOp>(op)) {
      b.setInsertionPoint(op);
      for (OpOperand &operand : op->getOpOperands())
        operand.set(tap(operand.get(), label));
    }
    b.setInsertionPointAfter(op);
    probe(result, label);
  }

  void probeOutcomes(Operation *end) {
    b.setInsertionPoint(end);
    if (function.getName() == names::kTrain) {
      b.setLoc(end->getOperand(0).getLoc());
      return probe(end->getOperand(0), {ProbeRole::Outcome, "loss"});
    }
    detachOutputs(function, options.unusedOutputs);
  }

  /// Probes only the elements of a buffer that this step makes non-finite. A
  /// healthy step may keep the infinities and NaNs that a buffer already had.
  void probeNonFiniteElements(StoreOp store) {
    TensorBuilder atEnd(function.front().getTerminator());
    atEnd.setLoc(store.getLoc());
    Tensor old = atEnd.load(states.lookup(store.getState()));
    Tensor next = atEnd(store.getValue()).widened();
    ProbeOp::create(atEnd, select(becomesNonFinite(old, next), next, 0),
                    ProbeRole::Outcome, "buffer", store.getState(),
                    /*narrow=*/false, /*gradient=*/false, /*range=*/nullptr);
  }

  func::FuncOp function;
  const InsertProbesOptions &options;
  Ranges ranges;
  Activity activity;
  StateTable states;
  ImplicitLocOpBuilder b;
};

struct InsertProbesPass : impl::InsertProbesBase<InsertProbesPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    func::FuncOp function = findEntryPoint(module);
    if (!function)
      return signalPassFailure();
    chooseWidths(module, {OptLevel::O2, dtype, target, {}, {}});
    for (Operation &op : llvm::make_early_inc_range(function.front()))
      if (isa<AssertOp>(op))
        op.erase();
    Prober(function, {everyOp, dtype, target, llvm::to_vector(unusedOutputs)})
        .run();
    module->setAttr(names::kNarrowLimit,
                    Builder(module).getF64FloatAttr(
                        overflowLimitOf(getFloatType(&getContext(), dtype))));
  }
};
} // namespace
} // namespace ampc
