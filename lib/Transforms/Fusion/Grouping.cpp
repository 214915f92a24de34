// Grouping takes the library calls and the roots in program order. Each call is
// a node of a dependency graph. Each root joins the first candidate kernel that
// accepts it, or else starts a new one. Take a softmax between two products,
// over 4096 rows of 1024:
//
//   h = matmul(x, w)   A call: node 0.
//   m = max(h)         A root that requires the grid 4096 x 1024. It cannot
//                      join a call, so it starts node 1.
//   e = exp(h - m)     No root: it is computed wherever it is needed.
//   s = sum(e)         A root that reads h and m. Node 1 makes m, on the same
//                      grid and for the same row, so s joins node 1.
//   p = e / s          A root, since a call reads it. It has an element for
//                      each point of that grid, and joins node 1 too.
//   y = matmul(p, v)   A call: node 2.
//
// So the softmax is one kernel. Only p is read outside it, so m and s are never
// written to memory.
//
// `tryJoin` would refuse a root that read m for another row, as that value is
// in another thread's registers. It would also refuse one that read y, since
// node 1 would then have to run both before and after node 2.

#include "Grouping.h"

#include "llvm/ADT/BitVector.h"

#include <set>

using namespace mlir;
using namespace ampc;

/// Keeps a launch's arguments well inside CUDA's limit of 4 KiB.
static constexpr size_t kMostBuffers = 128;
/// How many of a value's latest readers a new reader tries to join.
static constexpr size_t kSiblingsTried = 8;
/// The longest row that a GPU's thread block can hold in registers.
static constexpr int64_t kLongestHeldRow = 8192;

namespace {
using NodeId = unsigned;

struct Node {
  Group group;
  DenseSet<Value> buffers;
  SetVector<NodeId> predecessors;
  /// Every node that must run before this one.
  llvm::BitVector ancestors;
  /// The kernel that took the column sums which this kernel refused; see
  /// `keepsSumsApart`. That kernel recomputes this one's elementwise values, so
  /// later roots try it first.
  std::optional<NodeId> sumsApart;

  bool follows(NodeId other) const {
    return other < ancestors.size() && ancestors[other];
  }
};

/// What a root or a call reads, and the nodes that must run before it. It is
/// gathered before the root or call is placed in a node.
struct Arrival {
  SetVector<Value> reads;
  SetVector<NodeId> predecessors;
};

class Grouper {
public:
  Grouper(Block &body, const StoredValues &stored, bool isGPU);
  std::vector<Group> schedule();

private:
  void placeCall(Operation *call);
  void placeRoot(Value root, ArrayRef<NodeId> after);
  void read(Arrival &arrival, Value value) const;
  SetVector<NodeId> candidatesFor(Value root, const Arrival &arrival,
                                  int64_t points) const;
  bool keepsSumsApart(const Group &group, Value root) const;
  bool wouldHoldUpReaders(NodeId id, const Arrival &arrival) const;
  bool tryJoin(NodeId id, Value root, const Arrival &arrival);
  void connect(NodeId id, const Arrival &arrival, ValueRange results);

  const StoredValues &stored;
  bool isGPU;
  std::vector<Node> nodes;
  DenseMap<Value, NodeId> producers;
  DenseMap<Value, SmallVector<NodeId>> readers;
  /// The values that must be written to memory, as something other than the
  /// kernel that computes them reads them.
  DenseSet<Value> escaping;
  /// Roots may join only the nodes from this one on. Each call with side
  /// effects closes the nodes before it. So the update cannot delay the step's
  /// status by joining an earlier kernel, and sums over the ranks keep their
  /// order.
  NodeId firstOpen = 0;
};
} // namespace

static bool isStateValue(Value root) {
  return llvm::any_of(root.getUsers(), llvm::IsaPred<StoreOp>);
}

Grouper::Grouper(Block &body, const StoredValues &stored, bool isGPU)
    : stored(stored), isGPU(isGPU) {
  SmallVector<StoreOp> stores(body.getOps<StoreOp>());
  for (StoreOp store : stores)
    escaping.insert(store.getValue());
  for (Operation &op : body) {
    if (isa<Command>(op))
      placeCall(&op);
    else if (op.getNumResults() == 1 && stored.isRoot(op.getResult(0)) &&
             !isStateValue(op.getResult(0)))
      placeRoot(op.getResult(0), {});
  }
  for (Value result : body.getTerminator()->getOperands())
    escaping.insert(storageOf(result));

  // A state's new value is placed after every reader of its old value, so that
  // it can be written in place. Scalar states go last, since the updates of the
  // other states read them.
  DenseMap<Attribute, SmallVector<Value, 1>> loads;
  for (LoadOp load : body.getOps<LoadOp>())
    loads[load.getStateAttr()].push_back(load);
  for (bool scalars : {false, true}) {
    for (StoreOp store : stores) {
      if ((sizeOf(store.getValue()) == 1) != scalars)
        continue;
      SmallVector<NodeId> after;
      for (Value load : loads.lookup(store.getStateAttr()))
        after.append(readers.lookup(load));
      placeRoot(store.getValue(), after);
    }
  }
}

void Grouper::read(Arrival &arrival, Value value) const {
  arrival.reads.insert(value);
  if (auto producer = producers.find(value); producer != producers.end())
    arrival.predecessors.insert(producer->second);
}

void Grouper::placeCall(Operation *call) {
  Arrival arrival;
  for (Value operand : call->getOperands())
    read(arrival, storageOf(operand));
  nodes.emplace_back().group.call = call;
  connect(nodes.size() - 1, arrival, call->getResults());
  if (!isMemoryEffectFree(call))
    firstOpen = nodes.size();
}

static std::optional<int64_t> blockRowsOf(Value root) {
  if (auto sum = root.getDefiningOp<BlockSumOp>())
    return sum.getBlockRows();
  return std::nullopt;
}

void Grouper::placeRoot(Value root, ArrayRef<NodeId> after) {
  std::optional<Grid> required = requiredGrid(root);
  Grid grid = required.value_or(Grid{1, sizeOf(root)});
  Arrival arrival;
  for (auto [value, index] : Footprint(stored, root, grid).reads)
    read(arrival, value);
  arrival.predecessors.insert_range(after);

  if (auto scatter = root.getDefiningOp<Scatter>()) {
    read(arrival, storageOf(scatter.getBase()));
  } else if (!stored.isUnfused) {
    for (NodeId id : candidatesFor(root, arrival, grid.points()))
      if (id >= firstOpen && tryJoin(id, root, arrival))
        return;
  }
  for (NodeId id : arrival.predecessors)
    if (blockRowsOf(root) && keepsSumsApart(nodes[id].group, root))
      nodes[id].sumsApart = nodes.size();
  nodes.emplace_back().group = {
      nullptr, {root}, {}, grid, required.has_value(), blockRowsOf(root)};
  connect(nodes.size() - 1, arrival, root);
}

/// The nodes that the root might join, best first: those that make what it
/// reads, and then its siblings, which read the same large tensors.
SetVector<NodeId> Grouper::candidatesFor(Value root, const Arrival &arrival,
                                         int64_t points) const {
  // Try the producer with the most ancestors first. It runs latest anyway, so
  // joining it delays the fewest other results.
  SmallVector<std::pair<size_t, NodeId>> feeding;
  for (NodeId id : arrival.predecessors)
    feeding.emplace_back(nodes[id].ancestors.count(), id);
  llvm::sort(feeding, std::greater());
  SetVector<NodeId> candidates;
  for (NodeId id : llvm::make_second_range(feeding)) {
    if (nodes[id].sumsApart && points >= nodes[id].group.grid.points())
      candidates.insert(*nodes[id].sumsApart);
    candidates.insert(id);
  }

  // A sibling qualifies only if the root already waits for all of that
  // sibling's predecessors. Otherwise joining would delay the root and its
  // readers.
  auto isAwaited = [&](NodeId awaited) {
    return llvm::any_of(arrival.predecessors, [&](NodeId id) {
      return id == awaited || nodes[id].follows(awaited);
    });
  };
  auto consider = [&](NodeId id) {
    if (isStateValue(root) || llvm::all_of(nodes[id].predecessors, isAwaited))
      candidates.insert(id);
  };
  for (Value value : arrival.reads) {
    auto found = readers.find(value);
    if (found != readers.end() && sizeOf(value) * 4 >= points)
      llvm::for_each(
          llvm::reverse(ArrayRef(found->second).take_back(kSiblingsTried)),
          consider);
  }
  // Also try the latest node, if the root is a scalar or the same kernel feeds
  // both. Scalars always cost less together, and two results of one kernel,
  // such as partial sums, often need the same finishing work.
  auto feedsLatest = [&](NodeId id) {
    return !nodes[id].group.call && nodes.back().predecessors.contains(id);
  };
  if (!nodes.empty() &&
      (points == 1 || llvm::any_of(arrival.predecessors, feedsLatest)))
    consider(nodes.size() - 1);
  // In a loop's body, another launch costs more than any delay, so the latest
  // node is always tried.
  if (!nodes.empty() && isa<LoopOp>(root.getParentBlock()->getParentOp()))
    candidates.insert(nodes.size() - 1);
  return candidates;
}

/// The grid that the group would have with the root in it, if there is one.
static std::optional<Grid> sharedGrid(const Group &group, Value root) {
  if (group.call || group.roots.front().getDefiningOp<Scatter>())
    return std::nullopt;
  // On the CPU, only a kernel of one point keeps subnormal numbers.
  if (readsF64(root) && group.grid.points() > 1)
    return std::nullopt;
  if (group.blockRows && blockRowsOf(root) &&
      group.blockRows != blockRowsOf(root))
    return std::nullopt;
  if (std::optional<Grid> required = requiredGrid(root)) {
    bool fits = group.isFixed ? *required == group.grid
                              : required->points() == group.grid.points();
    return fits ? required : std::nullopt;
  }
  if (sizeOf(root) == group.grid.points() ||
      (group.isFixed &&
       (sizeOf(root) == group.grid.rows || unpadded(root, group.grid))))
    return group.grid;
  return std::nullopt;
}

/// Whether `root` would put column sums and the reduction of a long row into
/// one GPU kernel. A block that sweeps a long row has no registers for column
/// sums, and would read and write each of them once for every row.
bool Grouper::keepsSumsApart(const Group &group, Value root) const {
  auto reduces = [](Value value) { return value.getDefiningOp<ReduceOp>(); };
  return isGPU && group.grid.columns > kLongestHeldRow &&
         requiredGrid(root) == group.grid &&
         (blockRowsOf(root) ? llvm::any_of(group.roots, reduces)
                            : reduces(root) && group.blockRows);
}

/// Whether the kernel would have to wait for a further library call, though
/// others already read its large results. All their operands would stay alive
/// meanwhile.
bool Grouper::wouldHoldUpReaders(NodeId id, const Arrival &arrival) const {
  constexpr int64_t kFewestPoints = 1 << 16;
  const Node &node = nodes[id];
  auto isLaterCall = [&](NodeId other) {
    return other > id && nodes[other].group.call && !node.follows(other);
  };
  return node.group.grid.points() >= kFewestPoints &&
         llvm::any_of(arrival.predecessors, isLaterCall) &&
         llvm::any_of(node.group.roots,
                      [&](Value root) { return escaping.contains(root); });
}

bool Grouper::tryJoin(NodeId id, Value root, const Arrival &arrival) {
  Node &node = nodes[id];
  std::optional<Grid> grid = sharedGrid(node.group, root);
  if (!grid || keepsSumsApart(node.group, root) ||
      node.buffers.size() + arrival.reads.size() >= kMostBuffers)
    return false;
  // A path that leaves the kernel and comes back would be a cycle.
  if (llvm::any_of(arrival.predecessors,
                   [&](NodeId other) { return nodes[other].follows(id); }))
    return false;
  if (wouldHoldUpReaders(id, arrival))
    return false;
  // A value of this kernel is in a register only at the grid point that
  // computes it, so the root must read it at that very point. A column sum is
  // never complete within its kernel.
  Footprint footprint(stored, root, *grid);
  for (auto [value, index] : footprint.reads)
    if (producers.lookup_or(value, ~0U) == id &&
        (blockRowsOf(value) || index != footprint.space.positionOf(value)))
      return false;

  Group &group = node.group;
  group.roots.push_back(root);
  group.grid = *grid;
  group.isFixed |= requiredGrid(root).has_value();
  if (!group.blockRows)
    group.blockRows = blockRowsOf(root);
  connect(id, arrival, root);
  return true;
}

void Grouper::connect(NodeId id, const Arrival &arrival, ValueRange results) {
  Node &node = nodes[id];
  for (Value value : arrival.reads) {
    if (!node.buffers.insert(value).second)
      continue;
    readers[value].push_back(id);
    escaping.insert(value);
  }
  for (Value result : results) {
    producers[result] = id;
    node.buffers.insert(result);
  }

  llvm::BitVector gained(nodes.size());
  for (NodeId other : arrival.predecessors) {
    if (other == id || node.follows(other))
      continue;
    node.predecessors.insert(other);
    gained |= nodes[other].ancestors;
    gained.set(other);
  }
  if (gained.none())
    return;
  node.ancestors |= gained;
  if (node.group.roots.size() > 1)
    for (Node &later : nodes)
      if (later.follows(id))
        later.ancestors |= gained;
}

/// Chooses a grid for a group whose roots require none. Dividing the column to
/// get an index is costly, and long rows are cheap. So this takes the grid on
/// which the fewest indices divide the column, and of those the widest.
static Grid chooseGrid(const StoredValues &stored, const Group &group) {
  constexpr int64_t kFewestColumns = 4;
  auto dividedIndices = [](const Footprint &footprint) {
    auto dividesColumn = [](AffineExpr index) {
      return llvm::any_of(LinearForm(index).terms, [](auto term) {
        return !isa<AffineDimExpr>(term.first) && term.first.isFunctionOfDim(1);
      });
    };
    return llvm::count_if(footprint.positions, dividesColumn) +
           llvm::count_if(llvm::make_second_range(footprint.reads),
                          dividesColumn);
  };

  Grid best = group.grid;
  Footprint flat(stored, group.roots, best);
  auto fewest = dividedIndices(flat);
  std::set<int64_t, std::greater<>> widths;
  for (Value value : flat.reindexed)
    for (size_t dims : llvm::seq_inclusive<size_t>(0, shapeOf(value).size()))
      widths.insert(llvm::product_of(shapeOf(value).take_back(dims)));
  for (int64_t columns : widths) {
    if (fewest == 0 || columns < kFewestColumns)
      break;
    if (best.points() % columns != 0)
      continue;
    Grid grid{best.points() / columns, columns};
    if (auto count = dividedIndices(Footprint(stored, group.roots, grid));
        count < fewest) {
      best = grid;
      fewest = count;
    }
  }
  return best;
}

/// Orders the nodes. It keeps the program's order as far as the joins allow,
/// since that order keeps few tensors alive.
std::vector<Group> Grouper::schedule() {
  std::vector<SmallVector<NodeId>> successors(nodes.size());
  std::vector<size_t> waiting;
  std::set<NodeId> ready;
  for (auto [id, node] : llvm::enumerate(nodes)) {
    for (NodeId other : node.predecessors)
      successors[other].push_back(id);
    waiting.push_back(node.predecessors.size());
    if (node.predecessors.empty())
      ready.insert(id);
  }

  std::vector<Group> order;
  while (!ready.empty()) {
    NodeId id = ready.extract(ready.begin()).value();
    for (NodeId next : successors[id])
      if (--waiting[next] == 0)
        ready.insert(next);
    Group &group = order.emplace_back(std::move(nodes[id].group));
    group.outputs = llvm::filter_to_vector(
        group.roots, [&](Value root) { return escaping.contains(root); });
    if (!group.call && !group.isFixed)
      group.grid = chooseGrid(stored, group);
  }
  assertThat(order.size() == nodes.size(), "fusion makes no cycle");
  return order;
}

std::vector<Group> ampc::formGroups(Block &body, const StoredValues &stored,
                                    bool isGPU) {
  return Grouper(body, stored, isGPU).schedule();
}
