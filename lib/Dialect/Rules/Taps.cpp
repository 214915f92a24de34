#include "Taps.h"

#include "Picking.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace ampc;

/// A kernel unrolls up to this many reads for each result. More become a
/// reduction.
static constexpr int64_t kMostTerms = 16;

void Axis::add(int64_t result, int64_t position, float weight) {
  SmallVectorImpl<Tap> &list = taps[result];
  if (!list.empty() && list.back().position == position)
    list.back().weight += weight;
  else if (weight != 0)
    list.push_back({int32_t(position), weight});
}

Axis Axis::transposed() const {
  Axis readers(dim, resultSize(), sourceSize);
  for (auto [result, list] : llvm::enumerate(taps))
    for (Tap tap : list)
      readers.add(tap.position, int64_t(result), tap.weight);
  return readers;
}

int64_t Axis::width() const {
  size_t most = 1;
  for (ArrayRef<Tap> list : taps)
    most = std::max(most, list.size());
  return int64_t(most);
}

Axes ampc::transposed(ArrayRef<Axis> axes) {
  Axes readers;
  for (const Axis &axis : axes)
    readers.push_back(axis.transposed());
  return readers;
}

SmallVector<ArrayRef<Axis>> ampc::passesOver(ArrayRef<Axis> axes) {
  double terms = 1, positions = 1;
  bool areAdjacent = true;
  for (auto [number, axis] : llvm::enumerate(axes)) {
    terms *= double(axis.width());
    positions *= double(std::max(axis.sourceSize, axis.resultSize()));
    areAdjacent &= axis.dim == axes.front().dim + int64_t(number);
  }
  if (areAdjacent && terms <= kMostTerms && positions <= INT32_MAX)
    return {axes};
  SmallVector<ArrayRef<Axis>> passes;
  for (const Axis &axis : llvm::reverse(axes))
    passes.emplace_back(axis);
  return passes;
}

Neighbourhood::Neighbourhood(TensorBuilder &builder,
                             ArrayRef<int64_t> sourceShape, ArrayRef<Axis> axes)
    : b(builder), axes(axes), resultShape(sourceShape),
      outer(llvm::product_of(sourceShape.take_front(axes.front().dim))),
      inner(llvm::product_of(sourceShape.drop_front(axes.back().dim + 1))) {
  for (const Axis &axis : axes)
    resultShape[axis.dim] = axis.resultSize();
  if (axes.size() == 1 && axes.front().width() > kMostTerms)
    tapsInTerm = axes.front().width();
}

Shape Neighbourhood::shapeAlong(size_t axis, int64_t taps) const {
  Shape shape(axes.size() + 3, 1);
  shape[axis + 1] = axes[axis].resultSize();
  shape.end()[-2] = taps;
  return shape;
}

Neighbourhood::Term Neighbourhood::termOf(size_t axis, int64_t firstTap) const {
  // The table holds positions times this stride, which saves the kernel a
  // multiplication.
  int64_t stride = 1;
  for (const Axis &later : axes.drop_front(axis + 1))
    stride *= later.sourceSize;
  SmallVector<int32_t> positions;
  SmallVector<float> weights;
  for (ArrayRef<Tap> list : axes[axis].taps) {
    for (int64_t tap : llvm::seq(firstTap, firstTap + tapsInTerm)) {
      Tap filler{list.empty() ? 0 : list.back().position, 0};
      Tap chosen = size_t(tap) < list.size() ? list[tap] : filler;
      positions.push_back(int32_t(chosen.position * stride));
      weights.push_back(chosen.weight);
    }
  }
  auto table = [&](auto numbers, Type element) {
    auto type = RankedTensorType::get(shapeAlong(axis, tapsInTerm), element);
    return b(
        arith::ConstantOp::create(b, DenseElementsAttr::get(type, numbers)));
  };
  return {table(ArrayRef(positions), b.getI32Type()),
          table(ArrayRef(weights), b.getF32Type()),
          llvm::is_contained(weights, 0.0F)};
}

SmallVector<Neighbourhood::Term> Neighbourhood::terms() const {
  SmallVector<Term> terms;
  for (size_t axis : llvm::seq(axes.size())) {
    SmallVector<Term> own;
    for (int64_t tap : llvm::seq(axes[axis].width() / tapsInTerm))
      own.push_back(termOf(axis, tap));
    SmallVector<Term> crossed;
    for (const Term &first : terms)
      for (const Term &second : own)
        crossed.push_back({first.positions + second.positions,
                           first.weights * second.weights,
                           first.hasGaps || second.hasGaps});
    terms = axis == 0 ? own : crossed;
  }
  return terms;
}

Tensor Neighbourhood::read(Tensor source, const Term &term) const {
  Shape shape(shapeOf(term.positions));
  shape.front() = outer;
  shape.back() = inner;
  Tensor rows = source.reshape({outer, sizeOf(source) / outer / inner, inner});
  Tensor positions = term.positions.broadcast(shape).reshape(
      {outer, sizeOf(term.positions), inner});
  return gather(rows, positions, 1).reshape(shape);
}

Tensor Neighbourhood::resultPositions() const {
  Shape shape{1};
  for (const Axis &axis : axes)
    shape.push_back(axis.resultSize());
  shape.append({1, 1});
  return b.iota({llvm::product_of(shape)}, 0, b.getI32Type()).reshape(shape);
}

Tensor Neighbourhood::reduce(Tensor taps, Combiner combiner) const {
  if (tapsInTerm == 1)
    return taps;
  Shape shape(shapeOf(taps));
  shape.end()[-2] = 1;
  return taps.reduce(combiner, {int64_t(shape.size()) - 2}).reshape(shape);
}

Tensor Neighbourhood::finish(Tensor combined) const {
  Shape shape(shapeOf(combined));
  shape.front() = outer;
  shape.back() = inner;
  return combined.broadcast(shape).reshape(resultShape);
}

Tensor ampc::sumTaps(Tensor source, ArrayRef<Axis> axes) {
  for (ArrayRef<Axis> pass : passesOver(axes)) {
    Neighbourhood around(source.getBuilder(), shapeOf(source), pass);
    Tensor sum;
    for (const Neighbourhood::Term &term : around.terms()) {
      Tensor contribution = around.read(source, term);
      if (!matchPattern(term.weights, m_OneFloat()))
        contribution = contribution * term.weights;
      // A missing tap has a weight of zero. It is masked, since zero times an
      // infinity would put a NaN into a result that does not read that element.
      if (term.hasGaps)
        contribution = select(equal(term.weights, 0), 0, contribution);
      sum = sum ? sum + contribution : contribution;
    }
    source = around.finish(around.reduce(sum, Combiner::Sum));
  }
  return source;
}
