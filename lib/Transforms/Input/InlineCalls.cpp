#include "CallGraph.h"
#include "ampc/Dialect/Builders/TensorBuilder.h"
#include "ampc/Transforms/Passes.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_INLINECALLS
#include "ampc/Transforms/Passes.h.inc"

namespace {
class Inliner {
public:
  explicit Inliner(ModuleOp module) : module(module), states(module) {}

  void run(func::FuncOp entry) {
    remaining.insert(entry);
    remaining.insert_range(findUpdateRules(module));
    // Backward functions join the list as their calls are met.
    for (size_t next = 0; next < remaining.size(); ++next) {
      auto function = cast<func::FuncOp>(remaining[next]);
      for (CallOp call : llvm::to_vector(function.getOps<CallOp>()))
        inlineCall(call, /*mayRecompute=*/function == entry);
    }
    for (auto function :
         llvm::make_early_inc_range(module.getOps<func::FuncOp>()))
      if (!remaining.contains(function))
        function.erase();
  }

private:
  /// Of nested calls to recompute, only the outermost counts.
  void inlineCall(CallOp call, bool mayRecompute) {
    TensorBuilder b(call);
    bool recomputes = mayRecompute && call.getRecompute();
    if (recomputes)
      SectionOp::create(b, Section::Recomputed);
    auto callee = states.lookup<func::FuncOp>(call.getCallee());
    SmallVector<Value> results = b.inlineBody(callee, call.getInputs());
    Block::iterator end = call->getIterator();
    auto copies = llvm::to_vector(llvm::make_pointer_range(llvm::make_range(
        std::prev(end, int64_t(callee.front().getOperations().size()) - 1),
        end)));
    if (call.getBackward()) {
      remaining.insert(states.lookup<func::FuncOp>(*call.getBackward()));
      results = CustomGradientOp::create(b, call.getResultTypes(),
                                         call.getBackwardAttr(),
                                         call.getInputs(), results)
                    .getResults();
    }
    if (recomputes)
      SectionOp::create(b, Section::Kept);
    call.replaceAllUsesWith(results);
    call.erase();

    uint64_t repeat = repeats[callee]++;
    for (Operation *copy : copies) {
      if (auto nested = dyn_cast<CallOp>(copy))
        inlineCall(nested, mayRecompute && !recomputes);
      else
        changeStream(copy, repeat << kRepeatBit);
    }
  }

  /// Each call of a function draws other numbers. A rank's number takes the
  /// bits of the stream below this one.
  static constexpr unsigned kRepeatBit = 44;

  ModuleOp module;
  StateTable states;
  SetVector<Operation *> remaining;
  DenseMap<Operation *, uint64_t> repeats;
};

struct InlineCallsPass : impl::InlineCallsBase<InlineCallsPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    func::FuncOp entry = findEntryPoint(module);
    if (!entry || failed(verifyCallGraph(entry, StateTable(module))))
      return signalPassFailure();
    Inliner(module).run(entry);
  }
};
} // namespace
} // namespace ampc
