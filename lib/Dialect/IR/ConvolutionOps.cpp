// The convolution's verifier and gradient.

#include "Detail.h"
#include "ampc/Dialect/Rules/Adjoints.h"

using namespace mlir;
using namespace ampc;

ConvolutionOp::Tensors ConvolutionOp::getTensors() {
  if (getKind() == ConvolutionKind::Direct)
    return {getLhs(), getRhs(), getResult()};
  if (getKind() == ConvolutionKind::Transposed)
    return {getResult(), getRhs(), getLhs()};
  return {getLhs(), getResult(), getRhs()};
}

Value ConvolutionOp::solve(TensorBuilder &b, Tensors known, Type result) {
  ConvolutionKind kind = !known.output  ? ConvolutionKind::Direct
                         : !known.input ? ConvolutionKind::Transposed
                                        : ConvolutionKind::Weight;
  auto op = cast<ConvolutionOp>(b.clone(*getOperation()));
  op->setLoc(b.getLoc());
  op.setKind(kind);
  op->setOperands({known.input ? known.input : known.output,
                   known.weight ? known.weight : known.output});
  op->getResult(0).setType(result);
  return op;
}

/// The three tensors enter one sum of products alike. So each operand's
/// gradient is the same convolution, with the result's gradient for the result.
void ConvolutionOp::backpropagate(Adjoints &adjoints, Value gradient) {
  TensorBuilder &b = adjoints.builder;
  Value g = b(gradient).to(elementOf(getLhs()));
  auto contribute = [&](Value operand, Tensors known) {
    Type type = typeOf(operand).clone(Adjoints::gradientType(operand));
    adjoints.add(operand, solve(b, known, type));
  };
  auto [input, weight, output] = getTensors();
  switch (getKind()) {
  case ConvolutionKind::Direct:
    contribute(weight, {input, {}, g});
    return contribute(input, {{}, weight, g});
  case ConvolutionKind::Transposed:
    contribute(weight, {g, {}, output});
    return contribute(output, {g, weight, {}});
  case ConvolutionKind::Weight:
    contribute(output, {input, g, {}});
    return contribute(input, {{}, g, output});
  }
}

static LogicalResult verifySetting(ConvolutionOp op, StringRef what,
                                   ArrayRef<int64_t> numbers, int64_t least) {
  // The libraries take these as 32-bit numbers.
  constexpr int64_t kMost = std::numeric_limits<int32_t>::max();
  size_t axes = shapeOf(op).size() - 2;
  if (numbers.size() == axes && llvm::all_of(numbers, [&](int64_t number) {
        return number >= least && number <= kMost;
      }))
    return success();
  return op.emitOpError("expected ")
         << axes << " " << what << " from " << least << " to " << kMost
         << ", found [" << numbers << "]";
}

LogicalResult ConvolutionOp::verify() {
  constexpr size_t kLeastRank = 3, kMostRank = 5;
  auto [input, weight, output] = getTensors();
  ArrayRef<int64_t> in = shapeOf(input), kernel = shapeOf(weight);
  if (in.size() < kLeastRank || in.size() > kMostRank ||
      kernel.size() != in.size() || shapeOf(output).size() != in.size())
    return emitOpError(
        "expected three tensors of one rank, which is 3, 4 or 5");
  if (failed(verifySetting(*this, "strides", getStrides(), 1)) ||
      failed(verifySetting(*this, "dilations", getDilations(), 1)) ||
      failed(verifySetting(*this, "paddings", getPadding(), 0)) ||
      failed(verifySetting(*this, "end paddings", getEndPadding(),
                           std::numeric_limits<int32_t>::min())))
    return failure();

  auto groups = int64_t(getGroups());
  if (in.back() % groups != 0 || kernel.front() % groups != 0)
    return emitOpError() << groups << " groups do not divide " << in.back()
                         << " channels and " << kernel.front() << " filters";
  Shape expected(kernel);
  expected.back() = in.back() / groups;
  if (failed(expectShape(*this, "a weight", weight, expected)))
    return failure();

  expected = {in.front()};
  for (auto [size, taps, stride, dilation, before, after] :
       llvm::zip(in.drop_front(), kernel.drop_front(), getStrides(),
                 getDilations(), getPadding(), getEndPadding())) {
    int64_t padded = before + size + after;
    if (padded < 1 || taps - 1 > (padded - 1) / dilation)
      return emitOpError("a kernel of ")
             << taps << " with a dilation of " << dilation
             << " does not fit in " << padded << " padded positions";
    expected.push_back((padded - 1 - (taps - 1) * dilation) / stride + 1);
  }
  expected.push_back(kernel.front());
  if (failed(expectShape(*this, "an output", output, expected)))
    return failure();
  return verifyMatrixResult(*this, getResult());
}
