// A recurrent layer as products over all its positions, around a loop that does
// only what depends on the iteration before: one product, and the cell.

#include "Cells.h"
#include "ampc/Dialect/Builders/LoopBuilder.h"
#include "ampc/Dialect/Rules/Adjoints.h"

using namespace mlir;
using namespace ampc;
using Keep = LoopBuilder::Keep;

/// Widths are padded to a multiple of this, which aligns every iteration's
/// operands. A padded unit has no weights, so it stays zero in every cell.
static constexpr int64_t kMultiple = LoopOp::kAlignment / 2;

/// Adds zeros to the end of a dimension, or drops its end.
static Tensor resize(Tensor tensor, int64_t dim, int64_t length) {
  int64_t missing = length - shapeOf(tensor)[dim];
  return missing > 0 ? tensor.pad(dim, 0, missing)
                     : tensor.slice(dim, 0, length);
}

/// Resizes the block of rows that each gate has.
static Tensor resizeGates(Tensor rows, int64_t gates, int64_t units) {
  Shape shape(shapeOf(rows));
  int64_t given = shape.front() / gates;
  shape.front() = gates * units;
  if (given == units)
    return rows;
  Tensor blocks = rows.reshape({gates, given, sizeOf(rows) / gates / given});
  return resize(blocks, 1, units).reshape(shape);
}

/// A sequence as one matrix, with a row for each position of each example.
static Tensor flatten(Tensor sequence) {
  int64_t width = shapeOf(sequence).back();
  return sequence.reshape({sizeOf(sequence) / width, width});
}

static Tensor multiply(Tensor lhs, Tensor rhs, Type element) {
  return lhs.getBuilder().matmul(lhs, rhs, element);
}

/// Where a sequence has ended, `otherwise` takes the place of `value`.
static Tensor whileActive(Tensor active, Tensor value, Operand otherwise) {
  return active ? select(active, value, otherwise) : value;
}

namespace {
/// The op's operands, padded. Those that it lacks are null.
struct Layer {
  Layer(RnnOp op, TensorBuilder &b);

  /// Whether this iteration is within each example's length. Null if there are
  /// no lengths.
  Tensor activeIn(LoopBuilder &loop) const {
    return mask ? loop.over(mask).slice(1, 0, 1) : Tensor();
  }
  /// A history holds a carried value before the first iteration and after each
  /// one. `found` gives its value at the start of each iteration, `left` at the
  /// end of each, and `position` the first or last entry in the loop's order.
  Tensor found(Tensor history) const {
    return history.slice(0, reverse, steps);
  }
  Tensor left(Tensor history) const {
    return history.slice(0, !reverse, steps);
  }
  Tensor position(Tensor sequence, bool isLast) const {
    return sequence
        .slice(0, isLast == reverse ? 0 : shapeOf(sequence)[0] - 1, 1)
        .reshape(shapeOf(sequence).drop_front());
  }

  TensorBuilder &b;
  Cell cell;
  bool reverse;
  int64_t steps, batch, gates, units, width;
  /// The types of matrix operands, of other activations, and of the rest.
  Type narrow, stored, wide;
  Tensor input, inputWeight, hiddenWeight, projection, inputBias, hiddenBias;
  Tensor initialHidden, initialCell;
  /// Whether a position is within its sequence. `mask` repeats that along a
  /// last dimension long enough for a loop.
  Tensor mask, active;
};

/// The forward pass. Both the decomposition and the gradient build it, and CSE
/// leaves one copy.
struct Forward {
  explicit Forward(const Layer &layer);

  /// The histories of the hidden state, both as a matrix operand and in its
  /// widest type, and of the cell's memory.
  Tensor hidden, widestHidden, memory;
  /// For each position: the cell's gate sums, and its output before the
  /// projection.
  Gates sums;
  Tensor unprojected;
};

struct Backward {
  /// The gradient of a result that nothing reads is null.
  Backward(const Layer &layer, const Forward &forward, Tensor ofOutput,
           Tensor ofFinalHidden, Tensor ofFinalCell);

  /// For each position: the gradients of the input, hidden and projection
  /// products.
  Tensor ofInputTerms, ofHiddenTerms, ofProjected;
  Tensor ofInitialHidden, ofInitialCell;
};
} // namespace

Layer::Layer(RnnOp op, TensorBuilder &b)
    : b(b), cell(op.getCell()), reverse(op.getReverse()),
      steps(shapeOf(op.getInput())[0]), batch(shapeOf(op.getInput())[1]),
      gates(op.getNumGates()),
      units(llvm::alignTo(shapeOf(op.getInitialStates().back())[1], kMultiple)),
      width(llvm::alignTo(shapeOf(op.getOutput())[2], kMultiple)),
      narrow(elementOf(op.getInput())), stored(elementOf(op.getOutput())),
      wide(b.getF32Type()) {
  auto padGates = [&](Value rows) {
    return rows ? resizeGates(b(rows), gates, units) : Tensor();
  };
  inputWeight = padGates(op.getInputWeight());
  hiddenWeight = resize(padGates(op.getHiddenWeight()), 1, width);
  inputBias = padGates(op.getInputBias());
  hiddenBias = padGates(op.getHiddenBias());
  if (op.getProjection())
    projection = resize(resize(b(op.getProjection()), 0, width), 1, units);
  initialHidden = resize(b(op.getInitialStates().front()), 1, width);
  if (cell == Cell::LSTM)
    initialCell = resize(b(op.getInitialStates().back()), 1, units);
  if (Value lengths = op.getLengths()) {
    mask =
        less(b.iota({steps, batch, LoopOp::kAlignment}, 0, elementOf(lengths)),
             b(lengths).reshape({batch, 1}));
    active = mask.slice(2, 0, 1);
  }
  // Padding is zeroed, since it may hold NaN, and a gradient of zero times NaN
  // would still reach the weights.
  input = whileActive(active, b(op.getInput()), 0);
}

/// Splits a product into its gates before adding the bias, so that fusion has
/// no sum of all gates that it might store.
static Gates splitGates(const Layer &layer, LoopBuilder &loop, Tensor product,
                        Tensor bias) {
  if (bias)
    bias = loop.with(bias);
  Gates terms;
  for (int64_t gate : llvm::seq(layer.gates)) {
    int64_t start = gate * layer.units;
    Tensor term = product.slice(1, start, layer.units).widened();
    terms.push_back(bias ? term + bias.slice(0, start, layer.units) : term);
  }
  return terms;
}

static Tensor joinGates(const Layer &layer, Tensor active, const Gates &terms) {
  SmallVector<Value> pieces;
  for (Tensor term : terms)
    pieces.push_back(whileActive(active, term, 0).to(layer.narrow));
  TensorBuilder &b = terms.front().getBuilder();
  if (pieces.size() == 1)
    return b(pieces.front());
  return b.make<JoinOp>(
      typeOf(pieces.front()).clone({layer.batch, layer.gates * layer.units}),
      pieces);
}

Forward::Forward(const Layer &layer) {
  Tensor inputTerms =
      multiply(flatten(layer.input), layer.inputWeight.transposeMatrices(),
               layer.stored)
          .reshape({layer.steps, layer.batch, layer.gates * layer.units});

  LoopBuilder loop(layer.b, layer.steps, layer.reverse);
  Tensor active = layer.activeIn(loop);
  Tensor operand =
      loop.carry(layer.initialHidden.to(layer.narrow), Keep::History);
  Tensor widest = operand, remembered;
  // Once a sequence has ended its operand is zeros, which integer products
  // skip.
  bool zeroesOperand = active && !layer.reverse && layer.narrow.isBF16();
  if (!layer.narrow.isF32() &&
      (layer.cell == Cell::GRU || layer.stored.isF32()))
    widest = loop.carry(layer.initialHidden, Keep::History);
  else if (zeroesOperand)
    widest = loop.carry(layer.initialHidden.to(layer.narrow), Keep::History);
  if (layer.cell == Cell::LSTM)
    remembered = loop.carry(layer.initialCell, Keep::History);
  else if (layer.cell == Cell::GRU)
    remembered = widest;

  Tensor product = multiply(
      operand, loop.with(layer.hiddenWeight).transposeMatrices(), layer.wide);
  Gates saved, rounded;
  for (Tensor sum : sumTerms(
           layer.cell,
           {splitGates(layer, loop, loop.over(inputTerms), layer.inputBias),
            splitGates(layer, loop, product, layer.hiddenBias)})) {
    saved.push_back(sum.to(layer.stored));
    rounded.push_back(saved.back().widened());
    loop.collect(saved.back());
  }
  CellState next = advance(layer.cell, rounded, remembered);
  Tensor given;
  if (layer.projection) {
    given = next.hidden.to(layer.narrow);
    loop.collect(given);
    next.hidden =
        multiply(given, loop.with(layer.projection).transposeMatrices(),
                 elementOf(widest));
  }
  next.hidden = whileActive(active, next.hidden.to(elementOf(widest)), widest);
  loop.update(widest, next.hidden);
  if (operand != widest)
    loop.update(operand, whileActive(zeroesOperand ? active : Tensor(),
                                     next.hidden.to(layer.narrow), 0));
  if (layer.cell == Cell::LSTM)
    loop.update(remembered, whileActive(active, next.memory, remembered));
  loop.finish();

  hidden = loop.resultFor(operand);
  widestHidden = loop.resultFor(widest);
  for (Tensor sum : saved)
    sums.push_back(loop.resultFor(sum));
  if (remembered)
    memory = loop.resultFor(remembered);
  if (given)
    unprojected = loop.resultFor(given);
}

/// Each iteration starts by multiplying the gate gradients of the iteration
/// before it by the hidden weight. A single kernel can then add the other
/// contributions to that product, and go back through the cell.
Backward::Backward(const Layer &layer, const Forward &forward, Tensor ofOutput,
                   Tensor ofFinalHidden, Tensor ofFinalCell) {
  auto zeros = [&](int64_t columns, Type element) {
    return layer.b.constant(
        RankedTensorType::get({layer.batch, columns}, element), 0);
  };
  // Whether the hidden state reaches the next one other than through the
  // product: past a sequence's end, or in a GRU. If not, the final state's
  // gradient is simply added to that of the last output.
  bool hasDirectPath = layer.mask || layer.cell == Cell::GRU;
  if (ofFinalHidden && !hasDirectPath) {
    Tensor time = layer.b.iota({layer.steps, 1, 1}, 0, layer.b.getI64Type());
    Tensor contribution =
        select(equal(time, layer.reverse ? 0 : double(layer.steps - 1)),
               ofFinalHidden, 0);
    ofOutput = ofOutput ? ofOutput.widened() + contribution : contribution;
  }

  LoopBuilder loop(layer.b, layer.steps, !layer.reverse);
  Tensor active = layer.activeIn(loop);
  Tensor ofLater =
      loop.carry(zeros(layer.gates * layer.units, layer.narrow), Keep::History);
  Tensor direct, ofCell;
  if (hasDirectPath)
    direct = loop.carry(ofFinalHidden ? ofFinalHidden
                                      : zeros(layer.width, layer.wide),
                        Keep::Last);
  if (layer.cell == Cell::LSTM)
    ofCell = loop.carry(
        ofFinalCell ? ofFinalCell : zeros(layer.units, layer.wide), Keep::Last);

  Tensor ofHidden =
      multiply(ofLater, loop.with(layer.hiddenWeight), layer.wide);
  if (direct)
    ofHidden = ofHidden + direct;
  if (ofOutput)
    ofHidden = ofHidden + whileActive(active, loop.over(ofOutput).widened(), 0);
  Tensor ofGiven = ofHidden, ofProduct;
  if (layer.projection) {
    ofProduct = whileActive(active, ofHidden, 0).to(layer.narrow);
    loop.collect(ofProduct);
    ofGiven = multiply(ofProduct, loop.with(layer.projection), layer.wide);
  }

  Gates sums;
  for (Tensor sum : forward.sums)
    sums.push_back(loop.over(sum).widened());
  CellGradients gradients = retreat(
      layer.cell, sums,
      forward.memory ? loop.over(layer.found(forward.memory)) : Tensor(),
      {ofGiven, ofCell});
  loop.update(ofLater, joinGates(layer, active, gradients.terms.hidden));
  Tensor ofInputSide;
  if (layer.cell == Cell::GRU) {
    ofInputSide = joinGates(layer, active, gradients.terms.input);
    loop.collect(ofInputSide);
  }
  if (ofCell)
    loop.update(ofCell, whileActive(active, gradients.memory, ofCell));
  if (direct)
    loop.update(direct, whileActive(active,
                                    layer.cell == Cell::GRU ? gradients.memory
                                                            : direct.filled(0),
                                    ofHidden));
  loop.finish();

  // This loop runs the other way, so its values after each iteration lie where
  // the forward loop has its values before each. Hence `found`.
  ofHiddenTerms = layer.found(loop.resultFor(ofLater));
  ofInputTerms = ofInputSide ? loop.resultFor(ofInputSide) : ofHiddenTerms;
  if (ofProduct)
    ofProjected = loop.resultFor(ofProduct);
  ofInitialHidden = multiply(layer.position(ofHiddenTerms, /*isLast=*/false),
                             layer.hiddenWeight, layer.wide);
  if (direct)
    ofInitialHidden = ofInitialHidden + loop.resultFor(direct);
  if (ofCell)
    ofInitialCell = loop.resultFor(ofCell);
}

Value RnnOp::decompose(TensorBuilder &b) {
  Layer layer(*this, b);
  Forward forward(layer);
  for (auto [state, history] :
       llvm::zip(getFinalStates(),
                 std::array{forward.widestHidden, forward.memory})) {
    Tensor last = layer.position(history, /*isLast=*/true);
    state.replaceAllUsesWith(resize(last, 1, shapeOf(state)[1]).widened());
  }
  Tensor output =
      layer.left(layer.stored.isF32() ? forward.widestHidden : forward.hidden);
  return whileActive(layer.active, resize(output, 2, shapeOf(getOutput())[2]),
                     0);
}

void RnnOp::backpropagate(Adjoints &adjoints, Value gradient) {
  TensorBuilder &b = adjoints.builder;
  Layer layer(*this, b);
  Forward forward(layer);
  auto ofFinal = [&](size_t state, int64_t columns) {
    Tensor total = state < getFinalStates().size()
                       ? adjoints.total(getFinalStates()[state])
                       : Tensor();
    return total ? resize(total, 1, columns) : total;
  };
  Tensor ofOutput = gradient ? resize(b(gradient), 2, layer.width) : Tensor();
  Tensor ofFinalHidden = ofFinal(0, layer.width);
  Backward backward(layer, forward, ofOutput, ofFinalHidden,
                    ofFinal(1, layer.units));

  auto addUnpadded = [&](Value operand, Tensor contribution,
                         int64_t gates = 1) {
    ArrayRef<int64_t> shape = shapeOf(operand);
    contribution = resizeGates(contribution, gates, shape.front() / gates);
    adjoints.add(operand, resize(contribution, shape.size() - 1, shape.back()));
  };
  auto addWeight = [&](Value weight, Value bias, Tensor operand,
                       Tensor ofProduct, int64_t gates) {
    if (bias)
      addUnpadded(bias, flatten(ofProduct).widened().reduce(Combiner::Sum, {0}),
                  gates);
    addUnpadded(weight,
                multiply(flatten(ofProduct).transposeMatrices(),
                         flatten(operand), Adjoints::gradientType(weight)),
                gates);
  };
  addWeight(getHiddenWeight(), getHiddenBias(), layer.found(forward.hidden),
            backward.ofHiddenTerms, layer.gates);
  addWeight(getInputWeight(), getInputBias(), layer.input,
            backward.ofInputTerms, layer.gates);
  if (getProjection())
    addWeight(getProjection(), {}, forward.unprojected, backward.ofProjected,
              1);
  addUnpadded(getInitialStates().front(), backward.ofInitialHidden);
  if (backward.ofInitialCell)
    addUnpadded(getInitialStates().back(), backward.ofInitialCell);
  adjoints.add(getInput(),
               multiply(flatten(backward.ofInputTerms), layer.inputWeight,
                        Adjoints::gradientType(getInput()))
                   .reshape(shapeOf(getInput())));
}
