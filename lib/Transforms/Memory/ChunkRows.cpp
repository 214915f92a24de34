// Finds the logits that need never be whole, and how many loops that takes.
//
// The *long* values are the logits and all that is computed from them at their
// size. An *exit* reads a long value and gives none: a row's loss, or a
// gradient of the product's operands. A loop computes exits, and repeats all
// the long values that they need.
//
// An exit's *round* is the number of the first loop that can compute it. It
// rises wherever an op needs something of a loop whole. In a mean of losses,
// each row's weight is known beforehand, so all exits are of round 0. In
// -logsigmoid(sum(logp)) the weights wait for the sum, so the gradients are of
// round 1.

#include "ChunkLoop.h"
#include "ModuleUtils.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Passes.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_CHUNKROWS
#include "ampc/Transforms/Passes.h.inc"

/// Each round costs a product.
static constexpr size_t kMostRounds = 2;

/// All ranks must issue these in one order, whether or not they chunk.
static bool isCollective(Operation *op) {
  return isa<SumRanksOp, StartSumOp, FinishSumOp, StartExchangeOp,
             FinishExchangeOp>(op);
}

/// Only the products of the forward pass have names.
static bool isForwardProduct(Operation *op) {
  return isa<MatmulOp>(op) && op->hasAttr(names::kOpName);
}

/// Moves what needs the loop's results behind it, in the same order.
static void moveReadersBehind(LoopOp loop, Operation *end) {
  SetVector<Operation *> moved;
  auto isLate = [&](Value operand) {
    Operation *op = operand.getDefiningOp();
    return op && (moved.contains(op) || !op->isBeforeInBlock(loop));
  };
  bool movesCollective = false;
  for (Operation &op :
       llvm::make_range(loop->getBlock()->begin(), loop->getIterator())) {
    if (llvm::any_of(op.getOperands(), isLate) ||
        (movesCollective && isCollective(&op))) {
      moved.insert(&op);
      movesCollective |= isCollective(&op);
    }
  }
  for (Operation *op : moved)
    op->moveBefore(end);
}

namespace {
/// Products whose long values meet, such as a student's and a teacher's.
class Head {
public:
  explicit Head(Chunks chunks) : chunks(chunks) {}

  /// Takes in the product, and the others that its long values need. Fails if
  /// something needs any of them whole.
  bool gather(MatmulOp first);
  /// Leaves the old ops dead. Fails if it would take too many rounds.
  bool rewrite(Block &body);

  DenseSet<Operation *> products;

private:
  bool addUsers(MatmulOp product);
  bool findRounds(Block &body);
  bool hasSizeOfLogits(Value value) const {
    return sizeOf(value) * 2 > rows.count * rows.classes;
  }
  bool isWithin(Operation *op, size_t round) const;

  Chunks chunks;
  const Rows &rows = chunks.rows;
  DenseSet<Operation *> exits;
  SetVector<Operation *> longOps;
  /// For each op that depends on the logits, the first loop that can have its
  /// results.
  DenseMap<Operation *, size_t> rounds;
  std::array<SmallVector<Operation *>, kMostRounds> exitsOfRound;
};
} // namespace

bool Head::addUsers(MatmulOp product) {
  products.insert(product);
  size_t next = longOps.size();
  for (longOps.insert(product); next < longOps.size(); ++next) {
    for (OpOperand &use : longOps[next]->getUses()) {
      Operation *user = use.getOwner();
      if (!rows.readsInChunks(use) || isForwardProduct(user))
        return false;
      Rows::Kind kind = rows.kindOf(user);
      if (kind == Rows::Kind::Transpose ||
          (kind == Rows::Kind::Map && !isa<MatmulOp>(user) &&
           rows.isLong(user->getResult(0))))
        longOps.insert(user);
      else
        exits.insert(user);
    }
  }
  return true;
}

bool Head::gather(MatmulOp first) {
  if (!addUsers(first))
    return false;
  SetVector<Operation *> within(longOps);
  for (size_t next = 0; next < within.size(); ++next) {
    for (OpOperand &operand : within[next]->getOpOperands()) {
      Value value = operand.get();
      Operation *op = value.getDefiningOp();
      if (!rows.readsInChunks(operand) || !hasSizeOfLogits(value) ||
          within.contains(op))
        continue;
      if (!op || isa<LoadOp>(op)) {
        // Given logits can be read where they lie, but not padded.
        if (chunks.padding() > 0)
          return false;
      } else if (isWithin(op, 0)) {
        within.insert(op);
      } else if (isForwardProduct(op) && shapeOf(value) == shapeOf(first) &&
                 addUsers(cast<MatmulOp>(op))) {
        within.insert_range(longOps);
      } else {
        return false;
      }
    }
  }
  return true;
}

bool Head::findRounds(Block &body) {
  auto givesChunks = [&](Operation *op) {
    Rows::Kind kind = rows.kindOf(op);
    return kind == Rows::Kind::Map ||
           (kind == Rows::Kind::Transpose && longOps.contains(op));
  };
  std::optional<size_t> ofCollectives;
  for (Operation &op : body) {
    std::optional<size_t> round;
    if (products.contains(&op))
      round = 0;
    if (isCollective(&op))
      round = ofCollectives;
    bool joins = exits.contains(&op) || givesChunks(&op);
    for (OpOperand &operand : op.getOpOperands()) {
      Operation *source = operand.get().getDefiningOp();
      if (auto known = rounds.find(source); known != rounds.end()) {
        bool waits =
            givesChunks(source) && !(joins && rows.readsInChunks(operand));
        round = std::max(round.value_or(0), known->second + waits);
      }
    }
    if (!round)
      continue;
    if (isCollective(&op))
      ofCollectives = round;
    if (exits.contains(&op)) {
      if (*round >= kMostRounds)
        return false;
      exitsOfRound[*round].push_back(&op);
    }
    rounds[&op] = *round + (exits.contains(&op) && !givesChunks(&op));
  }
  return true;
}

bool Head::isWithin(Operation *op, size_t round) const {
  if (longOps.contains(op))
    return true;
  if (rows.kindOf(op) != Rows::Kind::Map)
    return false;
  if (auto known = rounds.find(op); known != rounds.end())
    if (known->second == round)
      return true;
  return isa<arith::ConstantOp, BroadcastOp, IotaOp>(op) ||
         (!isa<MatmulOp>(op) && !exits.contains(op) &&
          hasSizeOfLogits(op->getResult(0)));
}

bool Head::rewrite(Block &body) {
  if (!findRounds(body))
    return false;
  for (auto [round, ofRound] : llvm::enumerate(exitsOfRound)) {
    if (ofRound.empty())
      continue;
    Operation *end =
        (*llvm::max_element(ofRound, [](Operation *lhs, Operation *rhs) {
          return lhs->isBeforeInBlock(rhs);
        }))->getNextNode();
    LoopOp loop = computeInChunks(chunks, ofRound, end, [&](Operation *op) {
      return isWithin(op, round);
    });
    moveReadersBehind(loop, end);
  }
  return true;
}

namespace {
struct ChunkRowsPass : impl::ChunkRowsBase<ChunkRowsPass> {
  using Base::Base;

  /// Each chunk reads the weight and its gradient once more, which so many rows
  /// make up for. It must also be large enough to fill the device.
  int64_t fewestRows(int64_t classes) const {
    if (rows > 0)
      return rows;
    auto [least, elements] = target.getValue().isGPU()
                                 ? std::pair(2048, 1 << 26)
                                 : std::pair(512, 1 << 22);
    return std::max<int64_t>(least, elements / classes);
  }

  std::optional<Chunks> chooseChunks(MatmulOp product) const {
    // A position of a loop takes a multiple of 16 bytes, even of booleans.
    constexpr int64_t kRowUnit = LoopOp::kAlignment;
    ArrayRef<int64_t> shape = shapeOf(product);
    if (!isForwardProduct(product) || shape.size() != 2 ||
        shape[1] < 2 * shapeOf(product.getLhs())[1])
      return std::nullopt;
    int64_t most = shape[0] / fewestRows(shape[1]);
    if (most < 2)
      return std::nullopt;
    int64_t count = most;
    for (int64_t fewer = most; fewer > most / 2 && fewer > 1; --fewer) {
      if (shape[0] % (fewer * kRowUnit) == 0) {
        count = fewer;
        break;
      }
    }
    auto length = int64_t(
        llvm::alignTo(llvm::divideCeilSigned(shape[0], count), kRowUnit));
    return Chunks{.rows = {shape[0], shape[1]},
                  .count = llvm::divideCeilSigned(shape[0], length),
                  .length = length,
                  .alignsProducts = target.getValue().isGPU()};
  }

  void chunk(Block &body) const {
    DenseSet<Operation *> done;
    for (MatmulOp product : llvm::to_vector(body.getOps<MatmulOp>())) {
      std::optional<Chunks> chunks = chooseChunks(product);
      if (!chunks || done.contains(product))
        continue;
      if (Head head(*chunks); head.gather(product) && head.rewrite(body))
        done.insert_range(head.products);
    }
    if (!done.empty())
      eraseDeadOps(body);
  }

  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (!takesGradients(function))
        for (Block &body : function)
          chunk(body);
  }
};
} // namespace
} // namespace ampc
