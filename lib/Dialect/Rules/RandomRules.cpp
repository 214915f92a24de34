// The generator of ABI/Random.h, as tensor arithmetic that fuses.

#include "ampc/ABI/Random.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/Rules/Adjoints.h"
#include "ampc/Dialect/Rules/Dropout.h"

using namespace mlir;
using namespace ampc;

template <typename Word>
static Tensor mix(const random::Mixer<Word> &mixer, Tensor x) {
  for (auto [shift, factor] : llvm::zip(mixer.shifts, mixer.factors))
    x = (x ^ shiftRight(x, shift)) *
        x.getBuilder().integer(elementOf(x), factor);
  return x ^ shiftRight(x, mixer.shifts[2]);
}

Value RandomKeyOp::decompose(TensorBuilder &b) {
  Type i64 = b.getI64Type();
  Tensor seed = b.make<LoadOp>(getType(), control::kSeed);
  Tensor counter = b.make<LoadOp>(getType(), control::kCounter);
  Tensor step =
      mix(random::mix64, seed + counter * b.integer(i64, random::kGoldenRatio));
  return mix(random::mix64,
             step + b.integer(i64, random::kGoldenRatio * (getStream() + 1)));
}

namespace {
/// Each element's group of random numbers and its position in that group, all
/// i32. If the group is a shift of an amp.iota, the code generator sees that
/// neighbouring lanes share it, and hashes it once.
struct Places {
  /// The high half is null where it is known to be zero.
  Tensor groupLow, groupHigh, place;
};
} // namespace

static Tensor lowHalf(Tensor number) {
  return number.to(number.getBuilder().getI32Type());
}

static Places placesAt(Tensor index, bool isLong) {
  return {lowHalf(shiftRight(index, random::kGroupBits)),
          isLong ? lowHalf(shiftRight(index, 32 + random::kGroupBits))
                 : Tensor(),
          lowHalf(index) & (random::kGroupSize - 1)};
}

static Places placesIn(TensorBuilder &b, Value whole) {
  int64_t size = sizeOf(whole);
  return placesAt(b.iota({size}, 0, b.getI64Type()).reshape(shapeOf(whole)),
                  size >> (32 + random::kGroupBits));
}

/// `Group::draw` before its last shift.
static Tensor drawWords(Tensor key, const Places &places) {
  TensorBuilder &b = key.getBuilder();
  auto word = [&](uint32_t bits) { return b.integer(b.getI32Type(), bits); };
  auto foldDown = [](Tensor product) {
    return product ^ shiftRight(product, random::kFoldShift);
  };
  Tensor hash = mix(random::mix32, places.groupLow ^ lowHalf(key));
  Tensor sum = hash + lowHalf(shiftRight(key, 32));
  if (places.groupHigh)
    sum = sum + places.groupHigh;
  Tensor salt = foldDown(sum * word(random::mix32.factors[0]));
  Tensor salted = salt ^ (places.place * word(random::kGoldenRatio32));
  return foldDown(salted * (hash | 1)) * word(random::mix32.factors[1]);
}

Value RandomOp::decompose(TensorBuilder &b) {
  Tensor key = b.make<RandomKeyOp>(getStream());
  Tensor words = drawWords(key, placesIn(b, getResult()));
  return shiftRight(words, 32 - random::kUniformBits).widened() *
         (1.0 / (1 << random::kUniformBits));
}

static Tensor drop(Tensor x, Tensor key, double rate, const Places &places) {
  TensorBuilder &b = x.getBuilder();
  uint32_t least = random::leastKept(float(rate));
  // Dropout multiplies rather than selects, so that a NaN in a dropped element
  // is still noticed.
  if (least >> random::kUniformBits)
    return x * 0;
  Tensor words = drawWords(key, places);
  Tensor bound =
      b.integer(b.getI32Type(), least << (32 - random::kUniformBits));
  Tensor kept = b.make<arith::CmpIOp>(arith::CmpIPredicate::uge, Value(words),
                                      Value(bound.broadcast(shapeOf(x))));
  return x * select(kept, x.filled(1 / (1 - rate)), 0);
}

static Tensor drop(DropoutOp op, Tensor x) {
  TensorBuilder &b = x.getBuilder();
  Tensor key = b.make<RandomKeyOp>(op.getStream());
  return drop(x, key, op.getRate().convertToDouble(), placesIn(b, x));
}

Value DropoutOp::decompose(TensorBuilder &b) {
  return drop(*this, b(getSource()));
}

void DropoutOp::backpropagate(Adjoints &adjoints, Value gradient) {
  adjoints.add(getSource(), drop(*this, adjoints.builder(gradient)));
}

Tensor ampc::dropRows(Tensor rows, Tensor key, double rate, Tensor index) {
  ArrayRef<int64_t> shape = shapeOf(rows);
  if (shape.back() % random::kGroupSize != 0)
    return drop(rows, key, rate, placesAt(index, /*isLong=*/true));

  TensorBuilder &b = rows.getBuilder();
  int64_t last = int64_t(shape.size()) - 1;
  Tensor column = b.iota(shape, last, b.getI64Type());
  Tensor group = shiftRight(index.slice(last, 0, 1), random::kGroupBits) +
                 shiftRight(column, random::kGroupBits);
  return drop(rows, key, rate,
              {lowHalf(group), lowHalf(shiftRight(group, 32)),
               lowHalf(column) & (random::kGroupSize - 1)});
}
