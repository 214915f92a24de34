#include "Fusion/StoredValues.h"
#include "ModuleUtils.h"
#include "RecomputePlanner.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Memory/Liveness.h"
#include "ampc/Transforms/Passes.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_RECOMPUTE
#include "ampc/Transforms/Passes.h.inc"

/// Statistics and partial sums are cheap to keep, and some are read only at the
/// end of the step, which would repeat their section once more.
static constexpr int64_t kKeptFraction = 16;

static ArrayRef<int64_t> sectionsOf(Operation *op) {
  auto sections = op->getAttrOfType<DenseI64ArrayAttr>(names::kSections);
  return sections ? sections.asArrayRef() : ArrayRef<int64_t>();
}

/// The recomputed section that holds all of a command, if it can be repeated.
/// A kernel that spans two sections would tie the later to the earlier.
static std::optional<int64_t> repeatableSectionOf(Operation *op) {
  ArrayRef<int64_t> sections = sectionsOf(op);
  if (sections.empty() || sections.front() < 0 || !llvm::all_equal(sections) ||
      !isMemoryEffectFree(op))
    return std::nullopt;
  return sections.front();
}

static int64_t bytesIn(ValueRange values) {
  return llvm::sum_of(llvm::map_range(values, bytesOf));
}

/// Whether it is a launch whose results do not depend on which of them it
/// writes. The order of a sum might.
static bool isPointwise(Operation *op, const SymbolTable &symbols) {
  auto launch = dyn_cast<LaunchOp>(op);
  return launch &&
         llvm::none_of(symbols.lookup<KernelOp>(launch.getKernel()).getOps(),
                       [](Operation &inner) {
                         return isa<RowReduceOp, ColumnSumOp, AddToOp>(inner);
                       });
}

/// Replaces a pointwise launch by one without the results that nothing reads.
static void dropUnreadResults(LaunchOp launch, SymbolTable &symbols) {
  auto kernel = symbols.lookup<KernelOp>(launch.getKernel());
  std::string name = (kernel.getSymName() + "_writing").str();
  llvm::BitVector unread(kernel.getBody()->getNumArguments());
  SmallVector<Value> read;
  for (OpResult result : launch.getResults()) {
    if (result.use_empty()) {
      unread.set(launch.getInputs().size() + result.getResultNumber());
    } else {
      read.push_back(result);
      name += "_" + std::to_string(result.getResultNumber());
    }
  }
  if (unread.none())
    return;
  if (!symbols.lookup(name)) {
    KernelOp part = kernel.clone();
    part.setSymName(name);
    for (unsigned buffer : unread.set_bits())
      for (Operation *put : llvm::make_early_inc_range(
               part.getBody()->getArgument(buffer).getUsers()))
        put->erase();
    part.getBody()->eraseArguments(unread);
    for (Operation &op :
         llvm::make_early_inc_range(llvm::reverse(*part.getBody())))
      if (op.getNumResults() > 0 && op.use_empty())
        op.erase();
    symbols.insert(part, kernel->getIterator());
  }
  OpBuilder builder(launch);
  auto fewer =
      LaunchOp::create(builder, launch.getLoc(), ValueRange(read).getTypes(),
                       launch.getOperands(), launch->getAttrs());
  fewer.setKernel(name);
  for (auto [old, result] : llvm::zip(read, fewer.getResults()))
    old.replaceAllUsesWith(result);
  launch.erase();
}

namespace {
class Recomputer {
public:
  Recomputer(Block &body, SymbolTable &symbols, Target target);

  void dropSections();
  void dropWeightCopies();
  void fit(int64_t limit);
  void repeatCommands();

private:
  void addCommand(Operation *op);
  void addResults(Operation *op, bool isMadeOfSmall, int64_t largest);
  bool staysWithin(Value value, int64_t section) const;
  bool isForward(Operation *op) const { return positions.at(op) < planner.cut; }

  Block &body;
  SymbolTable &symbols;
  Target target;
  Operation *status;
  RecomputePlanner planner;
  /// The planner's commands and tensors, and their numbers.
  SmallVector<Operation *> ops;
  SmallVector<Value> values;
  DenseMap<Operation *, unsigned> positions;
  DenseMap<Value, unsigned> numbers;
  /// The statistics, and what is computed from them alone.
  DenseSet<Value> small;
};
} // namespace

Recomputer::Recomputer(Block &body, SymbolTable &symbols, Target target)
    : body(body), symbols(symbols), target(target),
      status(findOp<PublishOp>(body)) {
  for (Operation &op : body)
    if (!isa<LoadOp, StridedOp>(op))
      addCommand(&op);
  planner.dropped.resize(values.size());
  auto *start = llvm::find_if(ops, [](Operation *op) {
    ArrayRef<int64_t> sections = sectionsOf(op);
    return !sections.empty() && llvm::all_equal(sections) &&
           sections.front() == names::kBackwardSection;
  });
  if (start == ops.end())
    planner.cutAtPeak();
  else
    planner.cut = start - ops.begin();
}

void Recomputer::addCommand(Operation *op) {
  positions[op] = ops.size();
  ops.push_back(op);
  RecomputePlanner::Command &command = planner.commands.emplace_back();
  command.cost = arithmeticCostOf(op, target) +
                 double(bytesIn(op->getOperands()) + bytesIn(op->getResults()));
  if (auto loop = dyn_cast<LoopOp>(op))
    command.scratchBytes = bytesIn(findLiveAtPeak(*loop.getBody(), symbols));
  for (Value old : findTakenOver(op, symbols))
    command.scratchBytes -= planner.tensors[numbers.at(old)].bytes;
  int64_t largest = 0;
  bool readsLarge = false;
  for (Value stored : llvm::map_range(op->getOperands(), storageOf)) {
    if (!isComputed(stored))
      continue;
    command.operands.push_back(numbers.at(stored));
    largest = std::max(largest, bytesOf(stored));
    readsLarge |= !small.contains(stored);
  }
  // A product's result may be far smaller than an operand, and still be large.
  addResults(op, largest > 0 && !readsLarge && isa<LaunchOp>(op),
             isa<LaunchOp>(op) ? largest : 0);
}

void Recomputer::addResults(Operation *op, bool isMadeOfSmall,
                            int64_t largest) {
  int64_t largestOperand = largest;
  for (Value result : op->getResults())
    largest = std::max(largest, bytesOf(result));
  for (Value result : op->getResults()) {
    if (bytesOf(result) * kKeptFraction < largest ||
        (isMadeOfSmall && bytesOf(result) <= largestOperand))
      small.insert(result);
    SmallVector<OpOperand *> reads = readsOf(result);
    // The update may overwrite the states that a repeated command would read.
    bool isReadByUpdate = status && !reads.empty() &&
                          !reads.back()->getOwner()->isBeforeInBlock(status);
    numbers[result] = values.size();
    planner.commands.back().results.push_back(values.size());
    values.push_back(result);
    planner.tensors.push_back(
        {.bytes = isHandedOver(reads) ? 0 : bytesOf(result),
         .command = positions.at(op),
         .mayBeDropped = isMemoryEffectFree(op) && !isHandedOver(reads) &&
                         !isReadByUpdate && !small.contains(result)});
  }
}

/// Whether only its own section and the backward pass read the value.
bool Recomputer::staysWithin(Value value, int64_t section) const {
  return llvm::all_of(readsOf(value), [&](OpOperand *read) {
    Operation *user = read->getOwner();
    if (isForward(user))
      return llvm::is_contained(sectionsOf(user), section);
    return !isa<StoreOp, func::ReturnOp>(user) &&
           (!status || user->isBeforeInBlock(status));
  });
}

void Recomputer::dropSections() {
  ArrayRef<Operation *> forward = ArrayRef(ops).take_front(planner.cut);
  DenseMap<int64_t, int64_t> largest;
  for (Operation *op : forward)
    if (std::optional<int64_t> section = repeatableSectionOf(op))
      for (Value result : op->getResults())
        largest[*section] = std::max(largest[*section], bytesOf(result));
  for (Operation *op : forward)
    if (std::optional<int64_t> section = repeatableSectionOf(op))
      for (Value result : op->getResults())
        if (bytesOf(result) * kKeptFraction >= largest[*section] &&
            staysWithin(result, *section))
          planner.dropped.set(numbers.at(result));
}

/// A copy of a weight in a library's layout takes one pass to make again. That
/// pays where the batch is so small that the copies rival the activations.
void Recomputer::dropWeightCopies() {
  constexpr int64_t kLeastShare = 8, kFewestBytes = 1 << 20;
  SmallVector<Value> copies;
  for (LaunchOp launch : body.getOps<LaunchOp>()) {
    // On CUDA, --amp-batch-launches makes one launch of the plain casts.
    if (launch.getNumResults() != 1 || launch.getNumOperands() == 0 ||
        (target.isGPU() && isWeightCast(launch, symbols)))
      continue;
    Value copy = launch.getResult(0);
    if (isForward(launch) && planner.tensors[numbers.at(copy)].mayBeDropped &&
        bytesOf(copy) >= kFewestBytes &&
        llvm::all_of(launch.getOperands(), [](Value operand) {
          return operand.getDefiningOp<LoadOp>();
        }))
      copies.push_back(copy);
  }
  if (!copies.empty() &&
      bytesIn(copies) * kLeastShare >= bytesIn(findLiveAtPeak(body, symbols)))
    for (Value copy : copies)
      planner.dropped.set(numbers.at(copy));
}

void Recomputer::fit(int64_t limit) {
  for (auto [op, command] : llvm::zip(ops, planner.commands))
    command.repeatsInPart = isPointwise(op, symbols);
  planner.fit({.live = limit});
}

void Recomputer::repeatCommands() {
  if (planner.dropped.none())
    return;
  IRMapping copies;
  SmallVector<LaunchOp> divisible;
  for (auto [position, reader] : planner.simulate().repeats) {
    Operation *command = ops[position];
    OpBuilder builder(beforeViewsOf(ops[reader]));
    for (Value operand : command->getOperands())
      if (auto view = operand.getDefiningOp<StridedOp>())
        builder.clone(*view, copies);
    Operation *repeat = builder.clone(*command, copies);
    repeat->setAttr(names::kRecomputed, builder.getUnitAttr());
    if (planner.commands[position].repeatsInPart)
      divisible.push_back(cast<LaunchOp>(repeat));
    for (Value result : command->getResults())
      if (!planner.dropped[numbers.at(result)])
        copies.erase(result);
  }
  for (Operation *reader : ArrayRef(ops).drop_front(planner.cut)) {
    for (OpOperand &operand : reader->getOpOperands()) {
      Operation *view = operand.get().getDefiningOp<StridedOp>();
      OpOperand &read = view ? view->getOpOperand(0) : operand;
      read.set(copies.lookupOrDefault(read.get()));
    }
  }
  for (LaunchOp repeat : divisible)
    dropUnreadResults(repeat, symbols);
  eraseDeadOps(body);
}

namespace {
struct RecomputePass : impl::RecomputeBase<RecomputePass> {
  using Base::Base;

  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    std::optional<int64_t> limit = liveLimitOf(getOperation());
    // A region has chosen what to save by now.
    if (symbols.lookup(names::kBackward))
      limit.reset();
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      for (Block &body : function) {
        if (failed(verifyPhase(Phase::Fused, body)))
          return signalPassFailure();
        Recomputer recomputer(body, symbols, target);
        recomputer.dropSections();
        recomputer.dropWeightCopies();
        if (limit)
          recomputer.fit(*limit);
        recomputer.repeatCommands();
        for (Operation &op : body)
          op.removeDiscardableAttr(names::kSections);
      }
    }
  }
};
} // namespace
} // namespace ampc
