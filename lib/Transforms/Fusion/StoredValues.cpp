#include "StoredValues.h"

#include "ModuleUtils.h"
#include "ampc/Analysis/IndexSpace.h"
#include "ampc/Dialect/IR/Names.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace ampc;

// Work is counted in cheap instructions for one element.
static constexpr int kCostlyOp = 10;
/// The most work that is worth recomputing, rather than storing: for each of a
/// value's users, and for each element of a broadcast of it.
static constexpr int kMostSharedWork = 64, kMostBroadcastWork = 8;
/// The same limit for a scalar, which is nearly free to store. Storing it also
/// keeps what differs between layers, such as their dropout streams, out of
/// their kernels, so that equal layers can share one.
static constexpr int kMostSharedScalarWork = 4;
/// Bounds on one expression, which keep kernels and recursion small.
static constexpr int kMostWork = 256;
static constexpr size_t kMostReads = 48;
/// Each op that takes an index apart may multiply the size of its expression.
static constexpr int kMostReindexings = 6;

static bool reindexes(Operation *op) {
  return isa<TransposeOp, BroadcastOp, SliceOp, ConcatOp, GatherOp>(op);
}

bool ampc::isWeightCast(LaunchOp launch, const SymbolTable &symbols) {
  if (launch.getNumOperands() != 1 || launch.getNumResults() != 1)
    return false;
  auto load = launch.getOperand(0).getDefiningOp<LoadOp>();
  if (!load ||
      symbols.lookup<StateOp>(load.getState()).getRole() != Role::Parameter)
    return false;
  auto kernel = symbols.lookup<KernelOp>(launch.getKernel());
  return elementOf(load).isF32() && !kernel.getColumns() &&
         isa<Float16Type, BFloat16Type>(elementOf(launch.getResult(0))) &&
         llvm::none_of(launch->getUsers(), llvm::IsaPred<StoreOp>);
}

bool StoredValues::contains(Value value) const {
  Operation *op = value.getDefiningOp();
  return !op || isa<LoadOp>(op) || isa<Command>(op) || isRoot(value);
}

StoredValues::StoredValues(Block &body, bool isUnfused, bool packsOperands)
    : isUnfused(isUnfused), narrowsInProducts(packsOperands && !isUnfused) {
  if (auto module = body.getParentOp()->getParentOfType<ModuleOp>())
    liveLimit = liveLimitOf(module).value_or(liveLimit);
  for (Operation &op : body)
    pinOperands(&op);
  for (unsigned calls = 0; Operation &op : body) {
    callsBefore[&op] = calls;
    calls += isa<Command>(op);
  }
  // For each recomputed value, the most reindexing ops on any path from it to a
  // stored value.
  DenseMap<Value, int> depths;
  for (Operation &op : body) {
    if (op.getNumResults() != 1 || contains(op.getResult(0)) ||
        isa<StridedOp>(op))
      continue;
    Value value = op.getResult(0);
    int depth = 0;
    for (Value operand : op.getOperands())
      depth = std::max(depth, depths.lookup(operand));
    depth += reindexes(&op);
    if (isa<ReduceOp, BlockSumOp, Scatter>(op) || depth == kMostReindexings ||
        (!isView(&op) && isWorthStoring(value)))
      roots.insert(value);
    else
      depths[value] = depth;
  }
}

// Each of these says whether one kind of library call can read an operand with
// these strides. The stride of a dimension of size one arrives as zero, and is
// set to whatever suits the call.

static bool acceptDense(ArrayRef<int64_t> shape,
                        MutableArrayRef<int64_t> strides) {
  int64_t dense = 1;
  for (size_t dim : llvm::reverse(llvm::seq(shape.size()))) {
    if (shape[dim] > 1 && strides[dim] != dense)
      return false;
    strides[dim] = dense;
    dense *= shape[dim];
  }
  return true;
}

static bool acceptDenseRows(ArrayRef<int64_t> shape,
                            MutableArrayRef<int64_t> strides) {
  // The rows of two sequence positions may not overlap, as attention passes
  // each head on as a matrix.
  if (shape[1] == 1)
    strides[1] = shape.back();
  return acceptDense(shape.take_back(), strides.take_back()) &&
         strides[1] >= shape.back();
}

static bool acceptMatrices(ArrayRef<int64_t> shape,
                           MutableArrayRef<int64_t> strides) {
  int64_t rows = shape[1], columns = shape[2];
  int64_t &rowStride = strides[1], &columnStride = strides[2];
  if (columns == 1)
    columnStride = 1;
  if (rows == 1)
    rowStride = columnStride == 1 ? columns : 1;
  return (columnStride == 1 && rowStride >= columns) ||
         (rowStride == 1 && columnStride >= rows);
}

/// cuDNN moves rows in pieces of 16 bytes, and its operands have 16 bits.
static bool acceptAlignedRows(ArrayRef<int64_t> shape,
                              MutableArrayRef<int64_t> strides) {
  return acceptDenseRows(shape, strides) &&
         llvm::all_of(strides.drop_back(),
                      [](int64_t stride) { return stride % 8 == 0; });
}

static bool accepts(OperandLayout::Strides kind, ArrayRef<int64_t> shape,
                    MutableArrayRef<int64_t> strides) {
  using enum OperandLayout::Strides;
  switch (kind) {
  case Dense:
    return acceptDense(shape, strides);
  case DenseRows:
    return acceptDenseRows(shape, strides);
  case AlignedRows:
    return acceptAlignedRows(shape, strides);
  case Matrices:
    return acceptMatrices(shape, strides);
  case Any:
    break;
  }
  return true;
}

void StoredValues::pinOperands(Operation *op) {
  if (auto command = dyn_cast<Command>(op)) {
    for (OpOperand &operand : op->getOpOperands())
      pinView(operand, command.getOperandLayout(operand));
  } else if (isa<YieldOp>(op)) {
    for (OpOperand &operand : op->getOpOperands()) {
      if (operand.get().getDefiningOp<JoinOp>())
        roots.insert(operand.get());
      else if (!operand.get().getDefiningOp<AddProductOp>())
        pinCopy(operand);
    }
  } else if (isa<Scatter>(op)) {
    pinView(op->getOpOperand(0));
  } else if (isa<StoreOp>(op)) {
    pinCopy(op->getOpOperand(0));
  } else if (isa<func::ReturnOp>(op)) {
    // A returned state is copied, since the step may overwrite the state before
    // the host gets its results.
    for (OpOperand &operand : op->getOpOperands()) {
      if (stripViews(operand.get()).getDefiningOp<LoadOp>())
        pinCopy(operand);
      else
        pinView(operand);
    }
  }
}

/// Gives the operand a tensor of its own. The copy costs nothing when it lands
/// in the kernel that computes its source.
void StoredValues::pinCopy(OpOperand &operand) {
  OpBuilder builder(operand.getOwner());
  Value source = operand.get();
  operand.set(ReshapeOp::create(builder, operand.getOwner()->getLoc(),
                                source.getType(), source));
  roots.insert(operand.get());
}

/// The f32 state or input that `value` is a cast of, or null.
static Value narrowedSource(Value value) {
  auto cast = value.getDefiningOp<arith::TruncFOp>();
  if (!cast || !elementOf(cast.getIn()).isF32())
    return {};
  auto input = dyn_cast<BlockArgument>(cast.getIn());
  Operation *parent = cast->getParentOp();
  bool isGiven =
      input ? isa<func::FuncOp>(parent) || parent->hasAttr(names::kChunks)
            : isa<LoadOp>(cast.getIn().getDefiningOp());
  return isGiven ? cast.getIn() : Value();
}

/// Makes the operand a stored tensor, or a strided view of one. It follows the
/// operand's chain of views back to the earliest tensor that the user can read
/// through strides, and stores that. So a matrix and its transpose need at most
/// one copy.
void StoredValues::pinView(OpOperand &operand, OperandLayout layout) {
  Value viewed = operand.get(), source = viewed;
  ArrayRef<int64_t> shape = shapeOf(viewed);
  IndexSpace space(viewed.getContext(), shape);
  AffineExpr index = space.flat();
  SmallVector<int64_t> strides;
  int64_t offset = 0;
  int depth = 0;
  for (Operation *view = viewed.getDefiningOp();
       isView(view) && depth < kMostReindexings;
       view = view->getOperand(0).getDefiningOp()) {
    depth += reindexes(view);
    index = space.throughView(view, index);
    LinearForm form(index);
    SmallVector<int64_t> factors;
    for (unsigned dim : llvm::seq(shape.size()))
      factors.push_back(form.factorOf(space.dim(dim)));
    if (llvm::all_of(llvm::make_first_range(form.terms),
                     llvm::IsaPred<AffineDimExpr>) &&
        form.constant * (bytesOf(viewed) / sizeOf(viewed)) % layout.alignment ==
            0 &&
        accepts(layout.strides, shape, factors)) {
      source = view->getOperand(0);
      strides = factors;
      offset = form.constant;
    }
  }

  if (Value wide = narrowedSource(source); wide && narrowsInProducts &&
                                           isa<MatmulOp>(operand.getOwner()) &&
                                           operand.getOperandNumber() == 1) {
    if (source == viewed)
      strides = computeSuffixProduct(shape);
    source = wide;
  }

  if (source != viewed) {
    OpBuilder builder(operand.getOwner());
    operand.set(StridedOp::create(builder, viewed.getLoc(), viewed.getType(),
                                  source, offset, strides));
  }
  if (!contains(source))
    roots.insert(source);
}

namespace {
/// The cost of recomputing a value from stored ones: its work for each element,
/// and the tensors and bytes that it reads.
struct Recipe {
  Recipe(const StoredValues &stored, Value value)
      : stored(stored), size(sizeOf(value)) {
    expand(value.getDefiningOp(), 0);
  }

  /// `route` stands for the views passed on the way: a value that is reached
  /// by two routes is computed at two positions.
  void expand(Operation *op, size_t route) {
    if (isa<TransposeOp, SliceOp, GatherOp>(op))
      route = llvm::hash_combine(route, op);
    if (isa<GatherOp, math::ExpOp, math::ExpM1Op, math::LogOp, math::Log1pOp,
            math::PowFOp, math::TanhOp, math::ErfOp, math::SinOp, math::CosOp>(
            op))
      work += kCostlyOp;
    else if (!isView(op) && !isa<arith::ConstantOp>(op))
      ++work;
    for (auto [position, operand] : llvm::enumerate(op->getOperands())) {
      size_t next = isa<ConcatOp>(op)
                        ? size_t(llvm::hash_combine(route, op, position))
                        : route;
      if (work > kMostWork || !visited.insert({operand, next}).second)
        continue;
      if (!stored.contains(operand))
        expand(operand.getDefiningOp(), next);
      else if (reads.insert(operand).second)
        bytes += bytesOf(operand) / sizeOf(operand) *
                 std::min(sizeOf(operand), size);
    }
  }

  /// Whether an op after `op` uses a full-size tensor that this recipe reads or
  /// computes.
  bool isNeededAfter(Operation *op) const {
    auto usedLater = [&](Value part) {
      return sizeOf(part) == size &&
             !isa_and_present<BroadcastOp, arith::ConstantOp>(
                 part.getDefiningOp()) &&
             llvm::any_of(part.getUsers(), [&](Operation *user) {
               return op->isBeforeInBlock(user);
             });
    };
    return llvm::any_of(llvm::make_first_range(visited), usedLater);
  }

  const StoredValues &stored;
  int64_t size, bytes = 0;
  int work = 0;
  DenseSet<std::pair<Value, size_t>> visited;
  DenseSet<Value> reads;
};

/// How often each element of a value would be computed.
struct Demand {
  Demand(const StoredValues &stored, Value value) { count(stored, value); }

  void count(const StoredValues &stored, Value value) {
    for (Operation *user :
         SmallPtrSet<Operation *, 4>(llvm::from_range, value.getUsers())) {
      // A broadcast along rows repeats no work: a value that is the same for a
      // whole row is computed once for that row.
      if (isa<BroadcastOp>(user) && sizeOf(value) > 1 &&
          shapeOf(value).back() > 1)
        repeated = true;
      if (isa<GatherOp>(user) && user->getOperand(0) == value)
        repeated = true;
      if (isView(user) && !stored.isRoot(user->getResult(0)))
        count(stored, user->getResult(0));
      else
        ++users;
    }
  }

  int users = 0;
  bool repeated = false;
};
} // namespace

/// The value's last user, if a library call comes between the two. Otherwise
/// null.
Operation *StoredValues::distantLastUser(Value value) const {
  Operation *last =
      *llvm::max_element(value.getUsers(), [](Operation *lhs, Operation *rhs) {
        return lhs->isBeforeInBlock(rhs);
      });
  return callsBefore.lookup(last) > callsBefore.lookup(value.getDefiningOp())
             ? last
             : nullptr;
}

bool StoredValues::isWorthStoring(Value value) const {
  if (value.getDefiningOp()->getNumOperands() == 0 || isF64(value))
    return false;
  // What tensor ops take from f64 arithmetic is computed once, on its own.
  if (readsF64(value) && llvm::any_of(value.getUsers(), [](Operation *user) {
        return !isa<arith::BitcastOp>(user) || !isF64(user->getResult(0));
      }))
    return true;
  if (isUnfused || value.getDefiningOp()->hasAttr(names::kStored))
    return true;
  Recipe recipe(*this, value);
  Demand demand(*this, value);
  if (recipe.work > kMostWork || recipe.reads.size() > kMostReads)
    return true;
  // Under a budget, time counts for less than a tensor that would fill a good
  // part of it.
  constexpr int64_t kLargestShare = 4;
  bool isAffordable = bytesOf(value) < liveLimit / kLargestShare;
  if (isAffordable && demand.repeated && recipe.work > kMostBroadcastWork)
    return true;
  if (demand.users < 2)
    return false;
  if (isAffordable && recipe.work > (sizeOf(value) == 1 ? kMostSharedScalarWork
                                                        : kMostSharedWork))
    return true;
  // Recompute if that reads no more bytes than the stored value has. The slack
  // of an eighth allows for a bias or a row's statistics.
  if (recipe.bytes <= bytesOf(value) + bytesOf(value) / 8)
    return false;
  // A mask for the backward pass, such as a ReLU's, is stored only if its
  // source can then be freed.
  auto isLarge = [&](Value read) { return sizeOf(read) >= sizeOf(value); };
  if (elementOf(value).isInteger(1) &&
      llvm::count_if(recipe.reads, isLarge) == 1)
    if (Operation *last = distantLastUser(value))
      return !recipe.isNeededAfter(last);
  // A function of a single tensor is recomputed. Storing it would keep both in
  // memory, and save nothing.
  return recipe.reads.size() > 1;
}
