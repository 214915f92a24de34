// Chooses which tensors of a forward pass to drop and make again.
//
// The planner sees a list of commands, with a cut between the two passes. A
// dropped tensor is freed after its last reader before the cut. Just before its
// first reader behind the cut, its command runs again, after those of any
// dropped operands. So each command is repeated at most once.

#ifndef AMPC_LIB_TRANSFORMS_MEMORY_RECOMPUTEPLANNER_H
#define AMPC_LIB_TRANSFORMS_MEMORY_RECOMPUTEPLANNER_H

#include "ampc/ABI/Target.h"
#include "mlir/IR/Operation.h"
#include "llvm/ADT/BitVector.h"

namespace ampc {

/// The time that an op's matrix arithmetic takes, counted in the bytes that the
/// target would move meanwhile.
double arithmeticCostOf(mlir::Operation *op, Target target);

class RecomputePlanner {
public:
  struct Tensor {
    int64_t bytes = 0;
    unsigned command = 0;
    bool mayBeDropped = false;
  };
  struct Command {
    /// The bytes that it moves, and its `arithmeticCostOf`.
    double cost = 0;
    /// What it needs while it runs, less what its results take over.
    int64_t scratchBytes = 0;
    /// Whether a repeat writes only the results that it is made for.
    bool repeatsInPart = false;
    llvm::SmallVector<unsigned, 4> operands, results;
  };
  struct Limits {
    /// Of the bytes alive at any time, and with `holdsKept` of those kept
    /// across the cut.
    int64_t live = INT64_MAX, kept = INT64_MAX;
  };
  struct Outcome {
    int64_t peak() const;

    /// The most bytes that are alive while each command runs, or those that are
    /// repeated for it.
    std::vector<int64_t> live;
    /// The tensors that are kept across the cut, and their bytes.
    llvm::BitVector isKept;
    int64_t keptBytes = 0;
    /// Each repeated command, in order, with the one that it precedes.
    std::vector<std::pair<unsigned, unsigned>> repeats;
    double cost = 0;
  };

  /// Puts the cut where the tensors that may be dropped take the most bytes.
  void cutAtPeak();
  Outcome simulate() const;
  /// Adds to `dropped` until the limits hold, or nothing more would help.
  void fit(Limits given);

  std::vector<Tensor> tensors;
  std::vector<Command> commands;
  /// The first command of the backward pass.
  unsigned cut = 0;
  /// Whether what is kept stays until the end, and not just its last reader.
  bool holdsKept = false;
  llvm::BitVector dropped;

private:
  std::vector<unsigned> findLastReaders() const;
  void addRepeats(unsigned reader, llvm::BitVector &isRepeated,
                  Outcome &outcome) const;
  void dropUnread(const Outcome &outcome);
  double costOfDropping(unsigned tensor,
                        const llvm::BitVector &isRepeated) const;
  bool meetsLimits(const Outcome &outcome) const;
  bool helps(const Outcome &before, const Outcome &after) const;
  bool dropCheapest(Outcome &best);
  double excessOf(const Outcome &outcome) const;
  int64_t lowerBound() const;
  void anneal(Outcome &best);
  void takeBackNeedless(Outcome &best, const llvm::BitVector &required);

  Limits limits;
  int64_t mostScratch = 0;
};

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_MEMORY_RECOMPUTEPLANNER_H
