#include "KernelBuilder.h"
#include "KernelLibrary.h"
#include "ModuleUtils.h"
#include "ampc/Dialect/Builders/TensorBuilder.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Passes.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_FUSE
#include "ampc/Transforms/Passes.h.inc"

/// Turns constants into states. A kernel can hold a splat as a literal, but
/// must read any other constant from memory.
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

/// No buffer holds f64. So each f64 result reaches its users through an i64 of
/// the same bits, which may be stored. Within one kernel the two casts cancel.
static void passF64AsBits(Block &body) {
  for (Operation *op : llvm::to_vector(llvm::make_pointer_range(body))) {
    if (op->getNumResults() != 1 || !isF64(op->getResult(0)) ||
        isa<arith::ConstantOp>(op))
      continue;
    Value number = op->getResult(0);
    auto uses = llvm::to_vector(llvm::make_pointer_range(number.getUses()));
    ImplicitLocOpBuilder b(op->getLoc(), op->getNextNode());
    Value bits = isa<arith::BitcastOp>(op)
                     ? op->getOperand(0)
                     : arith::BitcastOp::create(
                           b, typeOf(number).clone(b.getI64Type()), number);
    for (OpOperand *use : uses)
      use->set(arith::BitcastOp::create(b, number.getType(), bits));
  }
}

static LaunchOp launch(OpBuilder &builder, const Group &group,
                       const StoredValues &stored, KernelLibrary &library) {
  auto [kernel, inputs] = buildKernel(group, stored);
  auto scatter = group.roots.front().getDefiningOp<Scatter>();
  Location loc = builder.getFusedLoc(llvm::map_to_vector(
      group.roots, [](Value root) { return root.getLoc(); }));
  return LaunchOp::create(builder, loc, ValueRange(group.outputs).getTypes(),
                          library.add(std::move(kernel)), group.grid.rows,
                          group.grid.columns, group.blockRows.value_or(1),
                          inputs, scatter ? scatter.getBase() : Value());
}

/// Gives the section of each op, as `names::kSections` counts them, and erases
/// the ops that marked them. Empty if there are none.
static DenseMap<Operation *, int64_t> takeSections(Block &body) {
  DenseMap<Operation *, int64_t> sections;
  if (!findOp<SectionOp>(body))
    return sections;
  int64_t current = names::kKeptSection, count = 0;
  for (Operation &op : llvm::make_early_inc_range(body)) {
    auto marker = dyn_cast<SectionOp>(op);
    if (!marker) {
      sections[&op] = current;
      continue;
    }
    current = marker.getKind() == Section::Recomputed ? count++
              : marker.getKind() == Section::Kept     ? names::kKeptSection
                                                      : names::kBackwardSection;
    marker.erase();
  }
  return sections;
}

/// A value of the backward pass that has joined a kernel of the forward pass,
/// such as a ReLU's mask, belongs where that kernel began.
static void labelSections(Operation *command, const Group &group,
                          const DenseMap<Operation *, int64_t> &sections) {
  int64_t first = sections.lookup(
      group.call ? group.call : group.roots.front().getDefiningOp());
  SmallVector<int64_t> labels(command->getNumResults(), first);
  for (auto [label, output] : llvm::zip(labels, group.outputs))
    if (int64_t own = sections.lookup(output.getDefiningOp());
        own != names::kBackwardSection)
      label = own;
  command->setAttr(names::kSections,
                   DenseI64ArrayAttr::get(command->getContext(), labels));
}

/// Appends the launches and calls in their new order, and then erases the
/// tensor ops that they replace.
static void fuse(Block &body, KernelLibrary &library,
                 const FuseOptions &options) {
  eraseDeadOps(body);
  for (LoopOp loop : body.getOps<LoopOp>())
    fuse(*loop.getBody(), library, options);
  StoredValues stored(body, options.unfused,
                      /*packsOperands=*/!options.target.isGPU());
  DenseMap<Operation *, int64_t> sections = takeSections(body);
  Operation *end = body.getTerminator();
  OpBuilder builder(end);
  SmallVector<std::tuple<Value, Value>> replacements;
  for (const Group &group : formGroups(body, stored, options.target.isGPU())) {
    if (!group.call && group.outputs.empty())
      continue;
    Operation *command =
        group.call ? group.call : launch(builder, group, stored, library);
    command->moveBefore(end);
    llvm::append_range(replacements,
                       llvm::zip(group.outputs, command->getResults()));
    if (!sections.empty())
      labelSections(command, group, sections);
  }
  for (auto [root, result] : replacements)
    root.replaceAllUsesWith(result);
  for (StoreOp store : llvm::to_vector(body.getOps<StoreOp>()))
    store->moveBefore(end);
  eraseDeadOps(body);
  for (StridedOp view : llvm::to_vector(body.getOps<StridedOp>())) {
    assertThat(view->hasOneUse(), "each operand has a view of its own");
    view->moveBefore(*view->user_begin());
  }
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
      if (failed(verifyPhase(Phase::Legalized, function.front())))
        return signalPassFailure();
      loadConstants(function.front(), states, constants);
      passF64AsBits(function.front());
    }
    KernelLibrary library(functions.front());
    for (func::FuncOp function : functions)
      fuse(function.front(), library, {unfused, target});
  }
};
} // namespace
} // namespace ampc
