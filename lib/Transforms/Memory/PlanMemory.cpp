#include "Fusion/StoredValues.h"
#include "Packing.h"
#include "ampc/Analysis/LaunchBatches.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Memory/Liveness.h"
#include "ampc/Transforms/Passes.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_PLANMEMORY
#include "ampc/Transforms/Passes.h.inc"

/// What cuBLASLt's fastest kernels ask for; also a whole number of cache lines.
static constexpr int64_t kAlignment = 256;

namespace {
class Planner {
public:
  Planner(Block &body, const SymbolTable &symbols);
  /// Returns the bytes of arena that the body needs.
  int64_t plan();
  /// Writes the buffer assignment to the ops. This body's part of the arena
  /// starts at `start`.
  void writePlaces(int64_t start);

private:
  bool isLastReader(Operation *op, Value value) const;
  Value findDonor(OpResult result) const;
  bool canOverwrite(Value next, ArrayRef<Value> olds) const;
  void placeYielded(LoopOp loop);
  void placeInResult(Value returned, int64_t number);
  void allocateBucket(FinishSumOp finish);
  void placeInBucket(Value piece, int64_t offset);
  void allocate(OpResult result);

  Block &body;
  const SymbolTable &symbols;
  DenseMap<Operation *, unsigned> times;
  DenseMap<Value, unsigned> lastReads;
  DenseMap<Attribute, SmallVector<Value, 1>> loads;
  DenseMap<Value, Attribute> fixedPlaces;
  DenseMap<Value, size_t> allocationOf;
  /// The offset of each tensor within its gradient bucket, which is one
  /// allocation.
  DenseMap<Value, int64_t> offsetsInBucket;
  std::vector<Allocation> allocations;
  /// The planner of each loop's body, and the allocation that it works in.
  std::vector<std::pair<std::unique_ptr<Planner>, size_t>> loops;
};
} // namespace

static bool computes(Operation &op) {
  return op.getNumResults() > 0 && !isa<LoadOp, StridedOp>(op);
}

Planner::Planner(Block &body, const SymbolTable &symbols)
    : body(body), symbols(symbols) {
  for (auto [position, op] : llvm::enumerate(body)) {
    unsigned time = times.try_emplace(&op, position).first->second;
    for (LaunchOp member : batchAt(&op))
      times[member] = time;
    if (LoopOp other = loopBeside(&op))
      times[other] = time;
    for (Value operand : op.getOperands())
      lastReads[storageOf(operand)] = time;
    if (auto load = dyn_cast<LoadOp>(op))
      loads[load.getStateAttr()].push_back(load);
  }
}

/// Whether no other op reads the value later, or in the same batch.
bool Planner::isLastReader(Operation *op, Value value) const {
  return lastReads.lookup(value) <= times.lookup(op) &&
         llvm::none_of(value.getUsers(), [&](Operation *user) {
           return user != op && times.lookup(user) == times.lookup(op);
         });
}

/// Whether `next` can be computed in the memory that holds `olds`.
bool Planner::canOverwrite(Value next, ArrayRef<Value> olds) const {
  if (auto sum = next.getDefiningOp<AddProductOp>())
    return olds == ArrayRef<Value>(sum.getBase()) && sum.getBase().hasOneUse();
  auto launch = next.getDefiningOp<LaunchOp>();
  if (!launch || fixedPlaces.contains(next))
    return false;
  for (Value old : olds) {
    if (!isLastReader(launch, old))
      return false;
    for (OpOperand &input : launch.getInputsMutable())
      if (input.get() == old &&
          !readsInPlace(input, cast<OpResult>(next), symbols))
        return false;
  }
  return true;
}

/// Lets each value that the loop's body yields be computed directly in the
/// loop's buffer for it, unless that would overwrite something that this
/// iteration still reads.
void Planner::placeYielded(LoopOp loop) {
  Builder builder(loop);
  for (OpOperand &yielded : body.getTerminator()->getOpOperands()) {
    unsigned number = yielded.getOperandNumber();
    Value next = yielded.get();
    if (loop.isOverwritten(number)
            ? canOverwrite(next, {body.getArgument(number)})
            : canOverwrite(next, {}))
      fixedPlaces[next] = builder.getDictionaryAttr(builder.getNamedAttr(
          YieldOp::kPlace, builder.getI64IntegerAttr(number)));
  }
}

/// The computed tensor that `value` is the whole of, or null.
static OpResult wholeResult(Value value) {
  auto tensor = dyn_cast<OpResult>(storageOf(value));
  bool isWhole =
      tensor && computes(*tensor.getOwner()) && sizeOf(tensor) == sizeOf(value);
  return isWhole ? tensor : OpResult();
}

static bool hasOneReader(Value value) {
  return value.hasOneUse() && storageOf(value).hasOneUse();
}

/// The tensor that `result` starts as a copy of: the base of a scatter, the
/// first value of a loop's running sum, or what an exchange is receiving.
/// Otherwise null.
static Value baseOf(OpResult result) {
  unsigned number = result.getResultNumber();
  if (auto finish = dyn_cast<FinishExchangeOp>(result.getOwner()))
    return finish.getPending()[number];
  if (auto loop = dyn_cast<LoopOp>(result.getOwner()))
    return loop->hasAttr(names::kChunks) && loop.isOverwritten(number)
               ? loop.getInitial()[number]
               : Value();
  auto launch = dyn_cast<LaunchOp>(result.getOwner());
  return launch && number == 0 ? launch.getBase() : Value();
}

/// Lets a returned tensor be computed directly in the host's output buffer, if
/// it is returned whole.
void Planner::placeInResult(Value returned, int64_t number) {
  OpResult tensor = wholeResult(returned);
  if (!tensor || fixedPlaces.contains(tensor))
    return;
  Builder builder(tensor.getContext());
  fixedPlaces[tensor] = builder.getDictionaryAttr(builder.getNamedAttr(
      names::kResultPlace, builder.getI64IntegerAttr(number)));
  if (Value base = baseOf(tensor); base && hasOneReader(base))
    placeInResult(base, number);
}

/// Lets a gradient be computed directly in the latest bucket, unless something
/// other than the sum over the ranks reads it.
void Planner::placeInBucket(Value piece, int64_t offset) {
  OpResult tensor = wholeResult(piece);
  if (!tensor || !hasOneReader(piece) || allocationOf.contains(tensor))
    return;
  allocationOf[tensor] = allocations.size() - 1;
  offsetsInBucket[tensor] = offset;
  unsigned &first = allocations.back().first;
  first = std::min(first, times[tensor.getOwner()]);
  if (Value base = baseOf(tensor))
    placeInBucket(base, offset);
}

void Planner::allocateBucket(FinishSumOp finish) {
  StartSumOp start = finish.getStart();
  Allocation &bucket =
      allocations.emplace_back(Allocation{0, times[start], times[finish]});
  for (auto [piece, pending, sum] :
       llvm::zip(start.getPieces(), start.getSums(), finish.getSums())) {
    for (Value held : {pending, sum}) {
      allocationOf[held] = allocations.size() - 1;
      offsetsInBucket[held] = bucket.bytes;
    }
    placeInBucket(piece, bucket.bytes);
    bucket.last = std::max(bucket.last, lastReads.lookup(sum));
    bucket.bytes += int64_t(llvm::alignTo(bytesOf(sum), kAlignment));
  }
}

/// The operand whose memory the result takes over, or null.
Value Planner::findDonor(OpResult result) const {
  Operation *op = result.getOwner();
  Value donor = baseOf(result);
  if (auto view = donor ? donor.getDefiningOp<StridedOp>() : nullptr;
      view && view.getOffset() == 0)
    donor = view.getSource();
  if (donor &&
      llvm::count(llvm::map_range(op->getOperands(), storageOf), donor) > 1)
    return {};
  if (auto launch = dyn_cast<LaunchOp>(op); launch && !donor)
    donor = findOverwritten(launch, symbols)[result.getResultNumber()];
  bool isFree = donor && allocationOf.contains(donor) &&
                !offsetsInBucket.contains(donor) && isLastReader(op, donor);
  return isFree ? donor : Value();
}

void Planner::allocate(OpResult result) {
  unsigned time = times[result.getOwner()];
  unsigned last = lastReads.lookup_or(result, time);
  if (Value donor = findDonor(result)) {
    size_t index = allocationOf[donor];
    allocations[index].last = last;
    allocationOf[result] = index;
    return;
  }
  allocationOf[result] = allocations.size();
  allocations.push_back(
      {int64_t(llvm::alignTo(bytesOf(result), kAlignment)), time, last});
}

int64_t Planner::plan() {
  for (StoreOp store : body.getOps<StoreOp>())
    if (canOverwrite(store.getValue(), loads.lookup(store.getStateAttr())))
      fixedPlaces[store.getValue()] = store.getStateAttr();
  if (auto loop = dyn_cast<LoopOp>(body.getParentOp()))
    placeYielded(loop);
  if (auto function = dyn_cast<func::FuncOp>(body.getParentOp());
      function && (function.getName() == names::kForward ||
                   function.getName() == names::kBackward))
    for (OpOperand &result : body.getTerminator()->getOpOperands())
      placeInResult(result.get(), result.getOperandNumber());
  for (FinishSumOp finish : body.getOps<FinishSumOp>())
    allocateBucket(finish);
  for (Operation &op : llvm::make_filter_range(body, computes))
    for (OpResult result : op.getResults())
      if (!fixedPlaces.contains(result) && !allocationOf.contains(result))
        allocate(result);
  for (LoopOp loop : body.getOps<LoopOp>()) {
    auto inner = std::make_unique<Planner>(*loop.getBody(), symbols);
    allocations.push_back({inner->plan(), times[loop], times[loop]});
    loops.emplace_back(std::move(inner), allocations.size() - 1);
  }
  return pack(allocations);
}

void Planner::writePlaces(int64_t start) {
  for (auto &[inner, allocation] : loops)
    inner->writePlaces(start + allocations[allocation].offset);
  Builder builder(body.getParentOp());
  for (Operation &op : llvm::make_filter_range(body, computes)) {
    SmallVector<Attribute> places;
    for (Value result : op.getResults()) {
      Attribute state = fixedPlaces.lookup(result);
      assertThat(state || allocationOf.contains(result),
                 "every result has a buffer");
      places.push_back(state ? state
                             : builder.getI64IntegerAttr(
                                   start +
                                   allocations[allocationOf[result]].offset +
                                   offsetsInBucket.lookup(result)));
    }
    op.setAttr(names::kBufferAssignment, builder.getArrayAttr(places));
  }
}

namespace {
struct PlanMemoryPass : impl::PlanMemoryBase<PlanMemoryPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    SymbolTable symbols(module);
    int64_t bytes = 0;
    for (auto function : module.getOps<func::FuncOp>()) {
      for (Block &body : function) {
        if (failed(verifyPhase(Phase::Fused, body)))
          return signalPassFailure();
        Planner planner(body, symbols);
        bytes = std::max(bytes, planner.plan());
        planner.writePlaces(0);
      }
    }
    module->setAttr(names::kArenaBytes,
                    Builder(module).getI64IntegerAttr(bytes));
  }
};
} // namespace
} // namespace ampc
