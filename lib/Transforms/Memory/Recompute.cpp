#include "Fusion/StoredValues.h"
#include "ModuleUtils.h"
#include "ampc/Dialect/IR/Names.h"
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

namespace {
class Recomputer {
public:
  Recomputer(Block &body, Operation *backwardStart)
      : body(body), backwardStart(backwardStart),
        status(findOp<PublishOp>(body)) {}

  void run() {
    chooseDropped();
    for (Operation &op :
         llvm::make_range(backwardStart->getIterator(), body.end()))
      for (OpOperand &operand : op.getOpOperands())
        if (dropped.contains(operand.get()))
          operand.set(repeat(operand.get(), beforeViewsOf(&op)));
    eraseDeadOps(body);
  }

private:
  void chooseDropped() {
    auto forward = llvm::make_range(body.begin(), backwardStart->getIterator());
    DenseMap<int64_t, int64_t> largest;
    for (Operation &op : forward)
      if (std::optional<int64_t> section = repeatableSectionOf(&op))
        for (Value result : op.getResults())
          largest[*section] = std::max(largest[*section], bytesOf(result));
    for (Operation &op : forward)
      if (std::optional<int64_t> section = repeatableSectionOf(&op))
        for (Value result : op.getResults())
          if (bytesOf(result) * kKeptFraction >= largest[*section] &&
              staysWithin(result, *section))
            dropped.insert(result);
  }

  /// Whether only its own section and the backward pass read the value.
  bool staysWithin(Value value, int64_t section) const {
    return llvm::all_of(value.getUsers(), [&](Operation *user) {
      if (auto view = dyn_cast<StridedOp>(user))
        return staysWithin(view, section);
      if (user->isBeforeInBlock(backwardStart))
        return llvm::is_contained(sectionsOf(user), section);
      return !isa<StoreOp, func::ReturnOp>(user) &&
             (!status || user->isBeforeInBlock(status));
    });
  }

  /// Copies the commands that lead to `value` from kept ones, unless the
  /// backward pass has done so already.
  Value repeat(Value value, Operation *place) {
    SetVector<Operation *> needed;
    auto need = [&](Value operand) {
      if (dropped.contains(operand) && !copies.contains(operand))
        needed.insert(operand.getDefiningOp());
    };
    need(value);
    for (size_t next = 0; next < needed.size(); ++next)
      for (Value operand : needed[next]->getOperands())
        need(storageOf(operand));
    SmallVector<Operation *> commands(needed.getArrayRef());
    llvm::sort(commands, [](Operation *lhs, Operation *rhs) {
      return lhs->isBeforeInBlock(rhs);
    });
    OpBuilder builder(place);
    for (Operation *command : commands) {
      for (Value operand : command->getOperands())
        if (auto view = operand.getDefiningOp<StridedOp>())
          builder.clone(*view, copies);
      builder.clone(*command, copies);
    }
    return copies.lookup(value);
  }

  Block &body;
  Operation *backwardStart, *status;
  DenseSet<Value> dropped;
  IRMapping copies;
};

struct RecomputePass : impl::RecomputeBase<RecomputePass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      for (Block &body : function) {
        auto start = llvm::find_if(body, [](Operation &op) {
          ArrayRef<int64_t> sections = sectionsOf(&op);
          return !sections.empty() && llvm::all_equal(sections) &&
                 sections.front() == names::kBackwardSection;
        });
        if (start != body.end())
          Recomputer(body, beforeViewsOf(&*start)).run();
        for (Operation &op : body)
          op.removeDiscardableAttr(names::kSections);
      }
    }
  }
};
} // namespace
} // namespace ampc
