#include "Feed.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>

namespace ampc::run {

using storage::Error;

Feed::Feed(std::span<const ampc_slot> inputs, std::vector<Array> arrays,
           std::optional<uint64_t> seed)
    : seed(seed) {
  for (auto [input, array] : llvm::zip_equal(inputs, arrays)) {
    Source &source = sources.emplace_back(Source{
        input.name, {input.shape, input.shape + input.rank}, std::move(array)});
    source.batch.resize(elementCount(source.shape) *
                        runtime::byteWidth(input.type));
  }
  for (auto [input, source] : llvm::zip_equal(inputs, sources))
    tensors.push_back(
        {source.batch.data(), input.type, input.rank, source.shape.data()});
  countItems(inputs);
}

void Feed::countItems(std::span<const ampc_slot> inputs) {
  const Array *first = nullptr;
  for (auto [input, source] : llvm::zip_equal(inputs, sources)) {
    const Array &array = source.array;
    std::span<const int64_t> has = array.shape, needs = source.shape;
    if (std::ranges::equal(has, needs)) {
      array.read(0, elementCount(has), input.type, source.batch.data());
      continue;
    }
    if (array.isFromState())
      throw Error(array.describe() + ", which does not fit the input " +
                  describeInput(input));
    bool isStack = !has.empty() && std::ranges::equal(has.subspan(1), needs);
    bool hasExamples = !has.empty() && !needs.empty() &&
                       std::ranges::equal(has.subspan(1), needs.subspan(1));
    if (!isStack && !hasExamples)
      throw Error(array.describe() +
                  ", which holds neither examples nor batches for the input " +
                  describeInput(input));
    int64_t perBatch = isStack ? 1 : needs.front();
    if (has.front() < perBatch)
      throw Error(array.describe() +
                  ", which is less than one batch of the input " +
                  describeInput(input));
    if (first && (has.front() != items || perBatch != itemsPerBatch))
      throw Error(first->describe() + " and " + array.describe() +
                  ", so their examples do not pair up");
    first = &array;
    items = has.front();
    itemsPerBatch = perBatch;
    source.elementsPerItem = elementCount(has.subspan(1));
  }
}

/// A function of the epoch alone, so that a resumed run has the same batches.
void Feed::orderItems(int64_t epoch) {
  if (std::exchange(orderedEpoch, epoch) == epoch)
    return;
  order.resize(items);
  std::iota(order.begin(), order.end(), 0);
  if (!seed)
    return;
  std::seed_seq seeds{*seed, uint64_t(epoch)};
  std::mt19937_64 random(seeds);
  // std::shuffle differs from one library to the next.
  for (size_t left = order.size(); left > 1; --left)
    std::swap(order[left - 1], order[random() % left]);
}

std::span<const ampc_tensor> Feed::batchAt(int64_t epoch, int64_t item) {
  orderItems(epoch);
  std::span chosen = std::span(order).subspan(item, itemsPerBatch);
  for (size_t i = 0; i < sources.size(); ++i) {
    Source &source = sources[i];
    size_t count = source.elementsPerItem;
    for (size_t row = 0; count > 0 && row < chosen.size(); ++row)
      source.array.read(
          chosen[row] * count, count, tensors[i].type,
          &source.batch[row * count * runtime::byteWidth(tensors[i].type)]);
  }
  return tensors;
}

std::vector<ampc_named_tensor>
Feed::inputsReplacing(const storage::TensorFile &state) const {
  std::vector<ampc_named_tensor> kept;
  for (size_t i = 0; i < sources.size(); ++i)
    if (!sources[i].array.isFromState() && sources[i].elementsPerItem == 0 &&
        state.find(sources[i].input))
      kept.push_back({sources[i].input.c_str(), tensors[i]});
  return kept;
}

} // namespace ampc::run
