#include "AttentionProblem.h"
#include "ampc/Runtime/Backend.h"

#include <algorithm>
#include <numeric>

namespace ampc::runtime::cuda {

using Tensor = AttentionProblem::Tensor;
using Sizes = std::array<int64_t, 4>;
using enum AttentionProblem::Tensor;

/// cuDNN's kernels move rows in pieces of this many bytes. Every base is
/// aligned to as many.
static constexpr int64_t kRowAlignment = 16;
/// Batches and heads are the y and z of a grid.
static constexpr int64_t kMostBlocks = 65535;

void refuseAttention(const std::string &reason) {
  throw Refusal("cuDNN cannot run this attention: " + reason,
                FusedCall::Attention);
}

static int64_t divideUp(int64_t size, int64_t unit) {
  return (size + unit - 1) / unit;
}

/// How many heads, of all the sequences, one slice may have.
static int64_t mostHeadsInSlice(const Attention &attention) {
  // A slice takes 512 MiB. If it needs more to give each multiprocessor a few
  // tiles of keys, it takes up to 2 GiB.
  constexpr int64_t kUsualScores = 1 << 28, kMostScores = 1 << 30;
  constexpr int64_t kBusyKeys = 1 << 16, kTile = 128;
  int64_t scores = divideUp(attention.queries, kTile) * kTile *
                   divideUp(attention.keys, kTile) * kTile;
  return std::max(kUsualScores / scores,
                  std::min(kBusyKeys / attention.keys, kMostScores / scores));
}

namespace {
class CallBuilder {
public:
  CallBuilder(const Attention &attention, bool isBackward);

  /// Adds a [batch, position, head, feature] operand.
  void addOperand(Tensor tensor, const Strided<4> &operand);
  /// Adds a [batch, head, query, columns] tensor, which repeats along a
  /// dimension with a stride of zero.
  void addRows(Tensor tensor, const Strided<4> &rows, int64_t columns);
  Strided<4> dense(Address address, ampc_type type, int64_t columns) const {
    int64_t head = attention.queries * columns;
    return {address, type, {attention.heads * head, head, columns, 1}};
  }

  AttentionCall call;

private:
  void divide(int64_t mostHeads);
  void add(Tensor tensor, Address address, ampc_type type, Sizes sizes,
           Sizes strides, int64_t headsInGroup);

  const Attention &attention;
  /// Of a slice.
  int64_t sequences = 1, groups = 1;
};
} // namespace

/// The size of equal parts, as few as can be with at most `most` in each.
static int64_t evenPart(int64_t whole, int64_t most) {
  return divideUp(whole, divideUp(whole, std::clamp<int64_t>(most, 1, whole)));
}

void CallBuilder::divide(int64_t mostHeads) {
  int64_t allGroups = attention.heads / attention.groupSize;
  groups = evenPart(allGroups,
                    std::min(mostHeads, kMostBlocks) / attention.groupSize);
  if (groups == allGroups)
    sequences = evenPart(attention.batch,
                         std::min(mostHeads / attention.heads, kMostBlocks));
  for (int64_t sequence = 0; sequence < attention.batch; sequence += sequences)
    for (int64_t group = 0; group < allGroups; group += groups)
      call.slices.push_back(
          {std::min(sequence, attention.batch - sequences),
           std::min(group, allGroups - groups) * attention.groupSize});
}

Address AttentionCall::addressOf(Tensor tensor, Slice slice) const {
  auto [address, sequenceBytes, groupBytes] = places.at(tensor);
  address.offset += slice.firstSequence * sequenceBytes +
                    slice.firstHead / groupSize * groupBytes;
  return address;
}

void CallBuilder::add(Tensor tensor, Address address, ampc_type type,
                      Sizes sizes, Sizes strides, int64_t headsInGroup) {
  auto width = int64_t(byteWidth(type));
  call.places[tensor] = {address, strides[0] * width,
                         strides[1] * headsInGroup * width};
  int64_t alignment = kRowAlignment;
  for (AttentionCall::Slice slice : call.slices)
    alignment = std::gcd(alignment, call.addressOf(tensor, slice).offset);

  // The stride of a dimension of size one is arbitrary, but cuDNN passes it on
  // to the hardware.
  int64_t extent = tensor == Bias ? divideUp(sizes[3], 8) * 8 : sizes[3];
  for (size_t dim : {2, 1, 0}) {
    if (sizes[dim] == 1)
      strides[dim] = extent;
    extent = std::max(extent, sizes[dim] * strides[dim]);
  }
  call.problem.layouts[tensor] = {type, sizes, strides, alignment};
}

void CallBuilder::addOperand(Tensor tensor, const Strided<4> &operand) {
  if (operand.type != attention.query.type ||
      (operand.type != AMPC_F16 && operand.type != AMPC_BF16))
    refuseAttention("its tensors are not all f16 or all bf16");
  bool isKey = tensor == Key || tensor == KeyGradient;
  bool isValue = tensor == Value || tensor == ValueGradient;
  int64_t headsInGroup = isKey || isValue ? 1 : attention.groupSize;
  auto [batchStride, positionStride, headStride, one] = operand.strides;
  add(tensor, operand.address, operand.type,
      {sequences, groups * headsInGroup,
       isKey || isValue ? attention.keys : attention.queries,
       isKey || tensor == Query || tensor == QueryGradient
           ? attention.keyWidth
           : attention.valueWidth},
      {batchStride, headStride, positionStride, one}, headsInGroup);

  const AttentionProblem::Layout &layout = call.problem.layouts[tensor];
  int64_t piece = kRowAlignment / int64_t(byteWidth(operand.type));
  if (layout.alignment < kRowAlignment || layout.sizes[3] % piece ||
      layout.strides[0] % piece || layout.strides[1] % piece ||
      layout.strides[2] % piece)
    refuseAttention("its rows are not aligned to 16 bytes");
}

void CallBuilder::addRows(Tensor tensor, const Strided<4> &rows,
                          int64_t columns) {
  Sizes sizes{sequences, groups * attention.groupSize, attention.queries,
              columns};
  for (size_t dim : {0, 1, 2})
    if (rows.strides[dim] == 0)
      sizes[dim] = 1;
  add(tensor, rows.address, rows.type, sizes, rows.strides,
      attention.groupSize);
}

CallBuilder::CallBuilder(const Attention &attention, bool isBackward)
    : attention(attention) {
  if (!(attention.scale > 0))
    refuseAttention("its scale is not positive");
  call.groupSize = attention.groupSize;
  call.problem = {attention.scale,
                  attention.softCap,
                  attention.dropout,
                  attention.lookback,
                  attention.causal ? 0 : attention.lookahead,
                  attention.hasFlatRows,
                  {}};
  divide(isBackward || attention.dropout > 0
             ? mostHeadsInSlice(attention)
             : attention.batch * attention.heads);

  addOperand(Query, attention.query);
  addOperand(Key, attention.key);
  addOperand(Value, attention.value);
  addOperand(Out, attention.out);
  addRows(Statistics, dense(attention.statistics, AMPC_F32, 1), 1);
  if (attention.mask)
    addRows(Bias, *attention.mask, attention.keys);
  if (attention.lengths) {
    Address keyLengths = *attention.lengths;
    keyLengths.offset += attention.batch * int64_t(sizeof(int32_t));
    addRows(QueryLengths, {*attention.lengths, AMPC_I32, {1, 0, 0, 1}}, 1);
    addRows(KeyLengths, {keyLengths, AMPC_I32, {1, 0, 0, 1}}, 1);
  }
  // A slice's mask is aligned as it would be within the whole one.
  if (attention.dropout > 0) {
    addRows(DropoutMask, dense({}, attention.query.type, attention.keys),
            attention.keys);
    call.places.erase(DropoutMask);
  }
}

AttentionCall toAttentionCall(const Attention &attention) {
  return CallBuilder(attention, /*isBackward=*/false).call;
}

AttentionCall toAttentionCall(const AttentionGradient &gradient) {
  const Attention &forward = gradient.forward;
  CallBuilder builder(forward, /*isBackward=*/true);
  builder.addOperand(OutGradient, gradient.outGradient);
  builder.addOperand(QueryGradient, gradient.queryGradient);
  builder.addOperand(KeyGradient, gradient.keyGradient);
  builder.addOperand(ValueGradient, gradient.valueGradient);
  if (gradient.maskGradient)
    builder.addRows(
        BiasGradient,
        builder.dense(*gradient.maskGradient, forward.query.type, forward.keys),
        forward.keys);
  return builder.call;
}

} // namespace ampc::runtime::cuda
