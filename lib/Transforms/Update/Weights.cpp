#include "Weights.h"

#include "ampc/Dialect/IR/Names.h"
#include "llvm/Support/xxhash.h"

#include <cmath>

using namespace mlir;
using namespace ampc;

/// Rounds up or down at random, so that updates smaller than the type's
/// spacing survive on average. A number that the type holds stays as it is.
static Tensor roundStochastically(Tensor wide, FloatType type, int64_t stream) {
  constexpr double kExponentMask = 0x7f800000;
  // Exponents are clamped to this. Below it, the spacing between neighbouring
  // numbers would itself be a subnormal f32.
  constexpr int kLeastExponent = -100;
  TensorBuilder &b = wide.getBuilder();
  const llvm::fltSemantics &format = type.getFloatSemantics();
  int leastExponent =
      std::max<int>(APFloat::semanticsMinExponent(format), kLeastExponent);
  int fractionBits = int(APFloat::semanticsPrecision(format)) - 1;

  Tensor bits =
      b.make<arith::BitcastOp>(typeOf(wide).clone(b.getI32Type()), wide);
  Tensor binade =
      b.make<arith::BitcastOp>(wide.getType(), bits & kExponentMask);
  Tensor spacing = maximum(binade, std::ldexp(1.0, leastExponent)) *
                   std::ldexp(1.0, -fractionBits);
  Tensor steps = wide / spacing, below = steps.apply<math::FloorOp>();
  Tensor up = less(b.make<RandomOp>(wide.getType(), stream), steps - below);
  return (select(up, below + 1, below) * spacing).to(type);
}

void Weights::redirectReads(Block &body) {
  if (keepsCopies && level >= OptLevel::O2)
    readNarrowCopies(body);
  else if (level == OptLevel::O3)
    readRoundedWeights(body);
}

/// Such a weight is copied in each step anyway, and that copy can narrow it.
static bool isTransposedForConvolutions(arith::TruncFOp cast) {
  return llvm::all_of(cast->getUsers(), [](Operation *user) {
    return isa<TransposeOp>(user) &&
           llvm::all_of(user->getUsers(), llvm::IsaPred<ConvolutionOp>);
  });
}

/// At O2 a copy replaces each cast of a parameter. At O3 the copy is the
/// weight, and the f32 tensor only mirrors it for the host.
void Weights::readNarrowCopies(Block &body) {
  for (LoadOp load : llvm::to_vector(body.getOps<LoadOp>())) {
    StateOp parameter = states.lookup(load.getState());
    if (parameter.getRole() != Role::Parameter || !elementOf(load).isF32())
      continue;
    TensorBuilder b(load);
    auto loadCopy = [&] {
      StateOp copy = states.declare(
          Role::Cache, parameter.getSymName() + names::kNarrowCopySuffix,
          load.getType().clone(narrowType));
      narrowCopies[parameter] = copy;
      return b.load(copy);
    };
    for (Operation *user : llvm::to_vector(load->getUsers()))
      if (auto cast = dyn_cast<arith::TruncFOp>(user);
          cast && elementOf(cast) == narrowType &&
          (level == OptLevel::O3 || !isTransposedForConvolutions(cast)))
        cast.replaceAllUsesWith(loadCopy());
    if (level == OptLevel::O3 && parameter.getOptimizer())
      load.replaceAllUsesWith(loadCopy().widened());
  }
}

/// At O3 without copies, the weight is what the f32 tensor rounds to.
void Weights::readRoundedWeights(Block &body) {
  for (LoadOp load : llvm::to_vector(body.getOps<LoadOp>())) {
    if (!states.lookup(load.getState()).getOptimizer() ||
        !elementOf(load).isF32())
      continue;
    TensorBuilder b(load);
    b.setInsertionPointAfter(load);
    Tensor narrow = b(load).to(narrowType);
    load.getResult().replaceUsesWithIf(narrow.widened(), [&](OpOperand &use) {
      auto cast = dyn_cast<arith::TruncFOp>(use.getOwner());
      return !cast || elementOf(cast) != narrowType;
    });
  }
}

StateOp Weights::masterOf(StateOp parameter) const {
  StateOp copy = narrowCopies.lookup(parameter);
  return copy && level == OptLevel::O3 ? copy : parameter;
}

/// The type whose values a master weight takes, which at O3 has 16 bits.
Type Weights::precisionOf(Value master) const {
  return level == OptLevel::O3 && elementOf(master).isF32() ? Type(narrowType)
                                                            : elementOf(master);
}

/// The f32 master weight of a 16-bit parameter, or null if it gets none. A
/// custom optimizer may have a moment of that name for its own use.
StateOp Weights::addedMasterOf(StateOp parameter) {
  auto type = cast<RankedTensorType>(parameter.getType());
  if (level == OptLevel::O3 || type.getElementType().isF32())
    return {};
  if (shards.splits(parameter))
    type = shards.partOf(type);
  std::string name = (parameter.getSymName() + control::kMasterSuffix).str();
  if (!states.lookup(name))
    addedMasters[parameter] = states.declare(
        Role::Moment, name, type.clone(Float32Type::get(module.getContext())));
  return addedMasters.lookup(parameter);
}

Tensor Weights::load(TensorBuilder &b, StateOp parameter) {
  Tensor weight = b.load(masterOf(parameter));
  if (shards.splits(parameter))
    weight = shards.partOf(weight);
  // A master counts only where it rounds to the parameter. So it may start as
  // zeros, and the host's writes to the parameter hold.
  if (StateOp added = addedMasterOf(parameter)) {
    Tensor master = b.load(added), wide = weight.widened();
    return select(equal(master.to(elementOf(weight)).widened(), wide), master,
                  wide);
  }
  return weight.to(precisionOf(weight));
}

void Weights::store(StateOp parameter, Tensor next, Tensor applied) {
  TensorBuilder &b = applied.getBuilder();
  Type held = precisionOf(b.load(masterOf(parameter)));
  if (StateOp added = addedMasterOf(parameter)) {
    b.store(added, select(applied, next, b.load(added)));
  } else if (!held.isF32()) {
    // By name, so that a parameter's stream is the same in every program.
    auto stream =
        int64_t(llvm::xxh3_64bits(parameter.getSymName()) | 1ULL << 63);
    next = roundStochastically(next, cast<FloatType>(held), stream);
  }
  if (shards.splits(parameter))
    ungathered[parameter] = next.to(held);
  else
    storeRounded(parameter, next.to(held), applied);
}

void Weights::storeRounded(StateOp parameter, Tensor next, Tensor applied) {
  TensorBuilder &b = applied.getBuilder();
  StateOp copy = narrowCopies.lookup(parameter), master = masterOf(parameter);
  Tensor old = b.load(master);
  Tensor kept = select(applied, next.to(elementOf(old)), old);
  b.store(master, kept);
  if (master == copy)
    b.store(parameter, select(applied, next.widened(), b.load(parameter)));
  else if (copy)
    b.store(copy, kept.to(narrowType));
}

Tensor Weights::gather(Tensor applied, Operation *earliest) {
  TensorBuilder &b = applied.getBuilder();
  SmallVector<Tensor> parts;
  SmallVector<Type> wholes;
  for (auto [parameter, part] : ungathered) {
    parts.push_back(part);
    wholes.push_back(parameter.getType());
  }
  // The one travels in the last bucket.
  wholes.push_back(RankedTensorType::get({shards.count()}, b.getF32Type()));
  parts.push_back(b.constant(shards.partOf(wholes.back()), 1));
  SmallVector<Tensor> gathered = shards.allGather(b, parts, wholes, earliest);
  for (auto [entry, next] : llvm::zip(ungathered.takeVector(), gathered))
    storeRounded(entry.first, next, applied);
  return gathered.back().slice(0, 0, 1).reshape({});
}

void Weights::buildRefresh() {
  if (narrowCopies.empty())
    return;
  auto builder = OpBuilder::atBlockEnd(module.getBody());
  auto refresh = func::FuncOp::create(builder, module.getLoc(), names::kRefresh,
                                      builder.getFunctionType({}, {}));
  builder.setInsertionPointToEnd(refresh.addEntryBlock());
  TensorBuilder b(func::ReturnOp::create(builder, module.getLoc()));
  for (auto [parameter, copy] : narrowCopies)
    b.store(copy, b.load(parameter).to(narrowType));
}
