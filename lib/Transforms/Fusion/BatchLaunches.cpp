#include "ModuleUtils.h"
#include "StoredValues.h"
#include "ampc/Analysis/IndexSpace.h"
#include "ampc/Analysis/LaunchBatches.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Passes.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_BATCHLAUNCHES
#include "ampc/Transforms/Passes.h.inc"

/// Up to this many points, starting a launch costs about as much as its work.
static constexpr uint64_t kSmallLaunch = 1 << 20;
/// The longest row that the threads of a batch's block hold in registers.
static constexpr uint64_t kLongestRow = 8192;

static bool readsAlongRows(GetOp get) {
  return llvm::all_of(
      LinearForm(get.getIndex().getResult(0)).terms, [](auto term) {
        return !term.first.isFunctionOfDim(1) ||
               (isa<AffineDimExpr>(term.first) && term.second == 1);
      });
}

/// The launches of a batch share one block size and the register count of the
/// most demanding kernel. They stage no tiles, and look their pointers up in a
/// table. Among large launches, only flat elementwise kernels and plain
/// reductions lose little by that.
static bool suitsBatch(LaunchOp launch, KernelOp kernel) {
  if (!kernel.getOps<AddToOp>().empty() || launch.getBase())
    return false;
  if (launch.getRows() * launch.getColumns() <= kSmallLaunch)
    return true;
  bool writesPoints = llvm::any_of(kernel.getOps<PutOp>(), [](PutOp put) {
    return put.getIndex().isFunctionOfDim(1);
  });
  if (kernel.getColumns() && writesPoints)
    return false;
  if (!kernel.getOps<RowReduceOp>().empty() &&
      launch.getColumns() > kLongestRow)
    return false;
  return llvm::all_of(kernel.getOps<GetOp>(), readsAlongRows);
}

/// Moves the casts of weights to the start, where they all join one batch.
static void hoistWeightCasts(Block &body, const SymbolTable &symbols) {
  for (LaunchOp launch :
       llvm::to_vector(llvm::reverse(body.getOps<LaunchOp>()))) {
    if (!isWeightCast(launch, symbols) || launch->hasAttr(names::kRecomputed))
      continue;
    launch->moveBefore(&body.front());
    launch.getOperand(0).getDefiningOp()->moveBefore(launch);
  }
}

namespace {
class Batcher {
public:
  Batcher(Block &body, const SymbolTable &symbols)
      : body(body), symbols(symbols) {
    for (LoadOp load : body.getOps<LoadOp>())
      loads[load.getStateAttr()].push_back(load);
  }

  void run() {
    for (Operation &op : llvm::make_early_inc_range(body)) {
      if (auto launch = dyn_cast<LaunchOp>(op))
        add(launch);
      else if (auto view = dyn_cast<StridedOp>(op))
        views[view.getSource().getDefiningOp()].push_back(view);
      else if (!isa<LoadOp>(op))
        finishRun(&op);
    }
  }

private:
  /// The values whose memory the planner could reuse for the launch's results:
  /// a scatter's base, and the old value of each state that the launch updates.
  SmallVector<Value> overwrittenBy(LaunchOp launch) const {
    SmallVector<Value> values;
    if (launch.getBase())
      values.push_back(storageOf(launch.getBase()));
    for (Operation *user : launch->getUsers())
      if (auto store = dyn_cast<StoreOp>(user))
        values.append(loads.lookup(store.getStateAttr()));
    return values;
  }

  void add(LaunchOp launch) {
    launch->removeAttr(names::kBatchSize);
    size_t level = 0;
    for (Value operand : launch->getOperands())
      level = std::max(level, afterMaking.lookup(storageOf(operand)));
    for (Value old : overwrittenBy(launch))
      level = std::max(level, afterReading.lookup(old));

    for (Value operand : launch->getOperands()) {
      size_t &after = afterReading[storageOf(operand)];
      after = std::max(after, level + 1);
    }
    for (Value result : launch.getResults())
      afterMaking[result] = level + 1;
    levels.resize(std::max(levels.size(), level + 1));
    levels[level].push_back(launch);
  }

  void finishRun(Operation *end) {
    for (SmallVector<LaunchOp> &level : levels) {
      SmallVector<LaunchOp> batch, alone;
      for (LaunchOp launch : level) {
        auto kernel = symbols.lookup<KernelOp>(launch.getKernel());
        (suitsBatch(launch, kernel) ? batch : alone).push_back(launch);
      }
      if (auto size = int64_t(batch.size()); size > 1)
        batch.front()->setAttr(names::kBatchSize,
                               Builder(end).getI64IntegerAttr(size));
      for (LaunchOp launch : llvm::concat<LaunchOp>(batch, alone))
        launch->moveBefore(end);
      for (LaunchOp launch : level)
        for (StridedOp view : views.lookup(launch))
          view->moveBefore(end);
    }
    levels.clear();
    afterMaking.clear();
    afterReading.clear();
  }

  Block &body;
  const SymbolTable &symbols;
  DenseMap<Attribute, SmallVector<Value, 1>> loads;
  /// The current run of consecutive launches, by level. No launch depends on
  /// another of its level, so each level can become a batch.
  SmallVector<SmallVector<LaunchOp>> levels;
  /// For each value, the first level that follows the launch which makes it,
  /// and the first that follows every launch which reads it.
  DenseMap<Value, size_t> afterMaking, afterReading;
  /// The views of each launch's results, which must move with it.
  DenseMap<Operation *, SmallVector<StridedOp, 1>> views;
};

struct BatchLaunchesPass : impl::BatchLaunchesBase<BatchLaunchesPass> {
  void runOnOperation() override {
    // A batch's table holds fixed addresses, but the tensors of a lone @forward
    // move from call to call.
    if (findForward(getOperation()))
      return;
    SymbolTable symbols(getOperation());
    for (auto function : getOperation().getOps<func::FuncOp>())
      for (Block &body : function) {
        hoistWeightCasts(body, symbols);
        Batcher(body, symbols).run();
      }
  }
};
} // namespace
} // namespace ampc
