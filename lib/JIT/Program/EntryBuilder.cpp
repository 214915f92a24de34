// One runtime command for each op of a planned function that does work.

#include "Loops.h"
#include "ProgramBuilder.h"
#include "ampc/Analysis/LaunchBatches.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/IR/Ops.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using ampc::runtime::Address;
using ampc::runtime::Strided;

namespace ampc {
namespace {

class EntryBuilder {
public:
  EntryBuilder(func::FuncOp function, const Numbering &numbering,
               runtime::Entry &entry)
      : function(function), numbering(numbering), commands(entry.commands),
        notes(entry.notes) {}

  FailureOr<BaseLives> build();

private:
  void add(LoadOp op);
  void add(StridedOp op);
  void add(LaunchOp op);
  void add(MatmulOp op);
  void add(LinearOp op);
  void add(AddProductOp op);
  void add(ScaledMatmulOp op);
  void add(FlashAttentionOp op);
  void add(FlashAttentionGradOp op);
  void add(ConvolutionOp op);
  void add(SortRowsOp op);
  void add(LoopOp op);
  void add(YieldOp op);
  void add(PublishOp op);
  void add(StartSumOp op);
  void add(FinishSumOp op);
  void add(StartExchangeOp op);
  void add(FinishExchangeOp op);
  void add(StoreOp op);
  void add(func::ReturnOp op);

  void translate(Operation *op);
  std::vector<runtime::Command> getIteration(LoopOp op, int64_t iteration);
  runtime::Loop enterLoop(LoopOp op);
  void placeResults(Operation *op);
  void copy(Value from, Address to);
  Address getDense(Value tensor);
  template <size_t Rank>
  Strided<Rank> getStrided(Value tensor);
  runtime::Launch getLaunch(LaunchOp op, uint32_t kernel);
  runtime::Matmul getProduct(Value lhs, Value rhs, Value out);
  template <typename FlashOp>
  runtime::Attention getAttention(FlashOp op);
  runtime::SumPhase getSumPhase(Operation *op);
  runtime::ExchangePhase getExchangePhase(StartExchangeOp op, bool finishes);
  void reject(const Twine &problem);

  func::FuncOp function;
  const Numbering &numbering;
  std::vector<runtime::Command> &commands;
  std::vector<runtime::Note> &notes;
  DenseMap<Value, Address> addresses;
  /// Where the iteration that is being translated leaves each value that it
  /// yields.
  SmallVector<Address> yielded;
  /// The launches that a batch has taken, and the second loops of pairs.
  DenseSet<Operation *> batched;
  BaseLives lives;
  Operation *current = nullptr;
  bool rejected = false;
};

} // namespace

static SmallVector<int64_t> stridesOf(Value tensor) {
  if (auto view = tensor.getDefiningOp<StridedOp>())
    return llvm::to_vector(view.getStrides());
  return computeSuffixProduct(shapeOf(tensor));
}

static bool isDense(Value tensor) {
  for (auto [size, stride, dense] :
       llvm::zip_equal(shapeOf(tensor), stridesOf(tensor),
                       computeSuffixProduct(shapeOf(tensor))))
    if (size > 1 && stride != dense)
      return false;
  return true;
}

/// The one of `addresses` that a place such as `{result = 0}` names.
static std::optional<Address> numberedPlace(Attribute place, StringRef key,
                                            ArrayRef<Address> addresses) {
  auto keyed = dyn_cast<DictionaryAttr>(place);
  auto number = keyed ? keyed.getAs<IntegerAttr>(key) : nullptr;
  if (!number || size_t(number.getInt()) >= addresses.size())
    return std::nullopt;
  return addresses[number.getInt()];
}

void EntryBuilder::reject(const Twine &problem) {
  if (!std::exchange(rejected, true))
    current->emitOpError(problem);
}

Address EntryBuilder::getDense(Value tensor) {
  if (!isDense(tensor))
    reject("needs a dense operand, but was given a strided view");
  assertThat(rejected || addresses.contains(tensor),
             "a tensor is placed before it is read");
  return addresses.lookup(tensor);
}

template <size_t Rank>
Strided<Rank> EntryBuilder::getStrided(Value tensor) {
  // A view that narrows is read in the type of its source.
  auto view = tensor.getDefiningOp<StridedOp>();
  Type stored = elementOf(view ? view.getSource() : tensor);
  Strided<Rank> strided{addresses.lookup(tensor),
                        convertElementType(stored).value_or(AMPC_F32)};
  llvm::copy(stridesOf(tensor), strided.strides.begin());
  return strided;
}

void EntryBuilder::placeResults(Operation *op) {
  auto places = op->getAttrOfType<ArrayAttr>(names::kBufferAssignment);
  if (!places || places.size() != op->getNumResults())
    return reject("has no planned place for each result");
  for (auto [result, place] : llvm::zip_equal(op->getResults(), places)) {
    auto state = dyn_cast<FlatSymbolRefAttr>(place);
    if (auto offset = dyn_cast<IntegerAttr>(place))
      addresses[result] = {0, offset.getInt()};
    else if (state && numbering.states.contains(state.getValue()))
      addresses[result] = {numbering.states.lookup(state.getValue()), 0};
    else if (auto next = numberedPlace(place, YieldOp::kPlace, yielded))
      addresses[result] = *next;
    else if (auto returned =
                 numberedPlace(place, names::kResultPlace, numbering.results))
      addresses[result] = *returned;
    else
      reject("has a place that is not an offset, a state or a result");
    if (op->getParentOp() == function)
      lives.begin.try_emplace(addresses[result].base, commands.size());
  }
}

void EntryBuilder::copy(Value from, Address to) {
  if (Address source = getDense(from); source != to)
    commands.emplace_back(runtime::Copy{source, to, bytesOf(from)});
}

void EntryBuilder::add(LoadOp op) {
  addresses[op] = {numbering.states.lookup(op.getState()), 0};
}

void EntryBuilder::add(StridedOp op) {
  Value source = op.getSource();
  Address address = getDense(source);
  address.offset +=
      int64_t(op.getOffset()) * (bytesOf(source) / sizeOf(source));
  addresses[op] = address;
}

runtime::Launch EntryBuilder::getLaunch(LaunchOp op, uint32_t kernel) {
  placeResults(op);
  if (op.getBase())
    copy(op.getBase(), addresses.lookup(op.getResult(0)));
  runtime::Launch launch{.kernel = kernel,
                         .rows = int64_t(op.getRows()),
                         .columns = int64_t(op.getColumns()),
                         .blockRows = int64_t(op.getBlockRows()),
                         .arguments = {},
                         .scalars = op.getScalars().vec()};
  for (Value input : op.getInputs())
    launch.arguments.push_back(getDense(input));
  for (Value output : op.getOutputs())
    launch.arguments.push_back(getDense(output));
  return launch;
}

void EntryBuilder::add(LaunchOp op) {
  if (batched.contains(op))
    return;
  SmallVector<LaunchOp> members = batchAt(op);
  if (members.empty()) {
    commands.emplace_back(
        getLaunch(op, numbering.kernels.lookup(op.getKernelAttr())));
    return;
  }
  ArrayAttr kernels = kernelsOf(members);
  runtime::LaunchBatch batch{numbering.kernels.lookup(kernels), {}};
  for (LaunchOp member : members) {
    batched.insert(member);
    batch.launches.push_back(getLaunch(
        member, llvm::find(kernels, member.getKernelAttr()) - kernels.begin()));
  }
  commands.emplace_back(std::move(batch));
}

runtime::Matmul EntryBuilder::getProduct(Value lhs, Value rhs, Value out) {
  runtime::Matmul product;
  product.batch = shapeOf(out)[0];
  product.m = shapeOf(out)[1];
  product.n = shapeOf(out)[2];
  product.k = shapeOf(lhs)[2];
  product.lhs = getStrided<3>(lhs);
  product.rhs = getStrided<3>(rhs);
  product.out = getStrided<3>(out);
  return product;
}

void EntryBuilder::add(MatmulOp op) {
  if (typeOf(op).getRank() != 3)
    return reject("must have exactly one batch dimension");
  placeResults(op);
  commands.emplace_back(getProduct(op.getLhs(), op.getRhs(), op));
}

void EntryBuilder::add(LinearOp op) {
  placeResults(op);
  runtime::Matmul product = getProduct(op.getLhs(), op.getRhs(), op.getOut());
  product.bias = getDense(op.getBias());
  if (op.getBeforeGelu())
    product.beforeGelu = getDense(op.getBeforeGelu());
  commands.emplace_back(product);
}

void EntryBuilder::add(AddProductOp op) {
  placeResults(op);
  copy(op.getBase(), addresses.lookup(op));
  runtime::Matmul product = getProduct(op.getLhs(), op.getRhs(), op);
  product.accumulates = true;
  commands.emplace_back(product);
}

void EntryBuilder::add(ScaledMatmulOp op) {
  placeResults(op);
  auto getOperand = [&](Value bytes, Value scale) {
    return runtime::ScaledMatmul::Operand{
        getDense(bytes), isa<Float8E5M2Type>(elementOf(bytes)),
        scale ? std::optional(getDense(scale)) : std::nullopt};
  };
  commands.emplace_back(runtime::ScaledMatmul{
      .m = shapeOf(op)[0],
      .n = shapeOf(op)[1],
      .k = shapeOf(op.getLhs())[1],
      .lhs = getOperand(op.getLhs(), op.getLhsScale()),
      .rhs = getOperand(op.getRhs(), op.getRhsScale()),
      .out = getDense(op),
      .outType = convertElementType(elementOf(op)).value_or(AMPC_F32)});
}

template <typename FlashOp>
runtime::Attention EntryBuilder::getAttention(FlashOp op) {
  ArrayRef<int64_t> query = shapeOf(op.getQuery());
  ArrayRef<int64_t> value = shapeOf(op.getValue());
  runtime::Attention attention;
  attention.batch = query[0];
  attention.queries = query[1];
  attention.heads = query[2];
  attention.keyWidth = query[3];
  attention.keys = value[1];
  attention.valueWidth = value[3];
  attention.scale = float(op.getScale().convertToDouble());
  attention.dropout = float(op.getDropout().convertToDouble());
  attention.causal = op.getCausal();
  attention.query = getStrided<4>(op.getQuery());
  attention.key = getStrided<4>(op.getKey());
  attention.value = getStrided<4>(op.getValue());
  attention.out = getStrided<4>(op.getOut());
  attention.statistics = getDense(op.getStatistics());
  attention.groupSize = query[2] / value[2];
  attention.softCap = float(op.getSoftCap().convertToDouble());
  attention.lookback = op.getLookback();
  attention.lookahead = op.getLookahead();
  attention.hasFlatRows = op.getFlatRows();
  if (op.getMask()) {
    attention.mask = getStrided<4>(op.getMask());
    for (size_t dim : {0, 1, 2})
      if (shapeOf(op.getMask())[dim] == 1)
        attention.mask->strides[dim] = 0;
  }
  if (op.getLengths())
    attention.lengths = getDense(op.getLengths());
  if (op.getRandomKey())
    attention.randomKey = getDense(op.getRandomKey());
  return attention;
}

void EntryBuilder::add(FlashAttentionOp op) {
  placeResults(op);
  commands.emplace_back(getAttention(op));
}

void EntryBuilder::add(FlashAttentionGradOp op) {
  placeResults(op);
  commands.emplace_back(runtime::AttentionGradient{
      .forward = getAttention(op),
      .outGradient = getStrided<4>(op.getOutGradient()),
      .queryGradient = getStrided<4>(op.getQueryGradient()),
      .keyGradient = getStrided<4>(op.getKeyGradient()),
      .valueGradient = getStrided<4>(op.getValueGradient()),
      .maskGradient = op.getMaskGradient()
                          ? std::optional(getDense(op.getMaskGradient()))
                          : std::nullopt});
}

void EntryBuilder::add(ConvolutionOp op) {
  using Direction = runtime::Convolution::Direction;
  placeResults(op);
  auto [input, weight, output] = op.getTensors();
  runtime::Convolution convolution;
  convolution.direction = op == output.getDefiningOp() ? Direction::Output
                          : op == input.getDefiningOp()
                              ? Direction::InputGradient
                              : Direction::WeightGradient;
  convolution.type =
      convertElementType(elementOf(op.getLhs())).value_or(AMPC_F32);
  convolution.resultType = convertElementType(elementOf(op)).value_or(AMPC_F32);
  convolution.batch = shapeOf(input).front();
  convolution.inputChannels = shapeOf(input).back();
  convolution.outputChannels = shapeOf(output).back();
  convolution.groups = int64_t(op.getGroups());
  for (auto [axis, stride] : llvm::enumerate(op.getStrides()))
    convolution.axes.push_back({.input = shapeOf(input)[1 + axis],
                                .kernel = shapeOf(weight)[1 + axis],
                                .output = shapeOf(output)[1 + axis],
                                .stride = stride,
                                .dilation = op.getDilations()[axis],
                                .padding = op.getPadding()[axis]});
  convolution.input = getDense(input);
  convolution.weight = getDense(weight);
  convolution.output = getDense(output);
  commands.emplace_back(std::move(convolution));
}

void EntryBuilder::add(SortRowsOp op) {
  placeResults(op);
  Value keys = op.getKeys();
  commands.emplace_back(runtime::Sort{
      .rows = shapeOf(keys)[0],
      .length = shapeOf(keys)[1],
      .kept = shapeOf(op)[1],
      .keyType = elementOf(keys).isInteger(64) ? AMPC_I64 : AMPC_I32,
      .keys = getDense(keys),
      .order = getDense(op)});
}

std::vector<runtime::Command> EntryBuilder::getIteration(LoopOp op,
                                                         int64_t iteration) {
  auto at = [&](Value stack, Value element, int64_t position) {
    Address address = getDense(stack);
    address.offset += position * bytesOf(element);
    return address;
  };
  Block &body = *op.getBody();
  int64_t isReverse = op.getReverse();
  int64_t position =
      isReverse ? int64_t(op.getCount()) - 1 - iteration : iteration;
  size_t carried = op.getInitial().size();
  for (auto [i, operand, argument] :
       llvm::enumerate(op.getOperands(), body.getArguments())) {
    Address address = i < carried
                          ? at(op.getResult(i), argument,
                               op.isOverwritten(i) ? 0 : position + isReverse)
                      : i < carried + op.getSequences().size()
                          ? at(operand, argument, position)
                          : getDense(operand);
    addresses[argument] = address;
  }
  yielded.clear();
  for (auto [i, result, next] :
       llvm::enumerate(op.getResults(), body.getTerminator()->getOperands()))
    yielded.push_back(at(result, next,
                         op.isOverwritten(i) ? 0
                         : i < carried       ? position + 1 - isReverse
                                             : position));

  std::vector<runtime::Command> outer = std::exchange(commands, {});
  for (Operation &inner : body)
    translate(&inner);
  current = op;
  return std::exchange(commands, std::move(outer));
}

/// Copies the initial values into place, and returns the command that follows.
runtime::Loop EntryBuilder::enterLoop(LoopOp op) {
  placeResults(op);
  std::vector<runtime::Command> second = getIteration(op, 1),
                                first = getIteration(op, 0);
  for (auto [initial, argument] :
       llvm::zip(op.getInitial(), op.getBody()->getArguments()))
    copy(initial, addresses.lookup(argument));
  if (auto loop = repeatIterations(int64_t(op.getCount()), first, second)) {
    loop->keepsRhs = !op->hasAttr(names::kChunks);
    return std::move(*loop);
  }
  reject("holds a command that the runtime cannot repeat");
  return {};
}

void EntryBuilder::add(LoopOp op) {
  if (batched.contains(op))
    return;
  runtime::Loop loop = enterLoop(op);
  if (LoopOp other = loopBeside(op)) {
    batched.insert(other);
    commands.emplace_back(
        runtime::LoopPair{{std::move(loop), enterLoop(other)}});
  } else {
    commands.emplace_back(std::move(loop));
  }
}

void EntryBuilder::add(YieldOp op) {
  for (auto [next, to] : llvm::zip(op.getValues(), yielded))
    copy(next, to);
}

void EntryBuilder::add(PublishOp op) {
  commands.emplace_back(runtime::Publish{getDense(op.getStatus())});
}

runtime::SumPhase EntryBuilder::getSumPhase(Operation *op) {
  Address first = addresses.lookup(op->getResult(0));
  Value last = op->getResults().back();
  int64_t bytes = addresses.lookup(last).offset + bytesOf(last) - first.offset;
  return {first, bytes / int64_t(sizeof(float)), isa<FinishSumOp>(op)};
}

void EntryBuilder::add(StartSumOp op) {
  placeResults(op);
  for (auto [piece, sum] : llvm::zip(op.getPieces(), op.getSums()))
    copy(piece, addresses.lookup(sum));
  commands.emplace_back(getSumPhase(op));
}

void EntryBuilder::add(FinishSumOp op) {
  placeResults(op);
  commands.emplace_back(getSumPhase(op));
}

runtime::ExchangePhase EntryBuilder::getExchangePhase(StartExchangeOp op,
                                                      bool finishes) {
  bool gathers = op.getKind() == Exchange::All_Gather;
  runtime::ExchangePhase phase{
      gathers ? AMPC_ALL_GATHER : AMPC_REDUCE_SCATTER, {}, finishes};
  for (auto [source, pending] : llvm::zip(op.getSources(), op.getPending())) {
    Value whole = gathers ? pending : source, part = gathers ? source : pending;
    phase.shards.push_back(
        {getDense(whole), getDense(part), sizeOf(part),
         convertElementType(elementOf(part)).value_or(AMPC_F32)});
  }
  return phase;
}

void EntryBuilder::add(StartExchangeOp op) {
  placeResults(op);
  commands.emplace_back(getExchangePhase(op, /*finishes=*/false));
}

void EntryBuilder::add(FinishExchangeOp op) {
  placeResults(op);
  commands.emplace_back(getExchangePhase(op.getStart(), /*finishes=*/true));
  for (auto [pending, received] : llvm::zip(op.getPending(), op.getReceived()))
    copy(pending, addresses.lookup(received));
}

void EntryBuilder::add(StoreOp op) {
  copy(op.getValue(), {numbering.states.lookup(op.getState()), 0});
}

void EntryBuilder::add(func::ReturnOp op) {
  for (auto [result, to] : llvm::zip(op.getOperands(), numbering.results)) {
    lives.begin.try_emplace(to.base, commands.size());
    copy(result, to);
  }
}

void EntryBuilder::translate(Operation *op) {
  current = op;
  llvm::TypeSwitch<Operation *>(op)
      .Case<LoadOp, StridedOp, LaunchOp, MatmulOp, LinearOp, AddProductOp,
            ScaledMatmulOp, FlashAttentionOp, FlashAttentionGradOp,
            ConvolutionOp, SortRowsOp, LoopOp, YieldOp, PublishOp, StartSumOp,
            FinishSumOp, StartExchangeOp, FinishExchangeOp, StoreOp,
            func::ReturnOp>([&](auto known) { add(known); })
      .Default([&](Operation *) { reject("has no runtime command"); });
}

FailureOr<BaseLives> EntryBuilder::build() {
  for (BlockArgument input : function.getArguments())
    addresses[input] = numbering.arguments[input.getArgNumber()];
  SymbolTable symbols(function->getParentOp());
  for (Operation &op : function.getOps()) {
    translate(&op);
    while (notes.size() < commands.size())
      notes.push_back(describeCommand(commands[notes.size()], &op, symbols));
    for (Value operand : op.getOperands())
      lives.end[addresses.lookup(operand).base] = commands.size();
  }
  if (rejected)
    return failure();
  return lives;
}

FailureOr<BaseLives> buildEntry(func::FuncOp function,
                                const Numbering &numbering,
                                runtime::Entry &entry) {
  return EntryBuilder(function, numbering, entry).build();
}

} // namespace ampc
