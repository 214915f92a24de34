#include "Feed.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <random>
#include <utility>

namespace ampc::run {

using storage::Error, storage::StoredTensor, storage::TensorFile;

static size_t countOf(std::span<const int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), size_t(1),
                         std::multiplies());
}

static std::string describe(const ampc_slot &input) {
  StoredTensor like{"",
                    storage::Element::of(input.type),
                    {input.shape, input.shape + input.rank},
                    {}};
  return "\"" + std::string(input.name) + "\" (" + like.describe() + ")";
}

Feed::Feed(std::span<const ampc_slot> inputs, std::span<const TensorFile> files,
           const TensorFile *state, std::optional<uint64_t> seed)
    : seed(seed) {
  auto nextArray = files.begin();
  auto takeArray = [&]() -> const StoredTensor * {
    nextArray =
        std::find_if(nextArray, files.end(), std::mem_fn(&TensorFile::isNumPy));
    return nextArray == files.end() ? nullptr : &nextArray++->tensors.front();
  };
  for (const ampc_slot &input : inputs) {
    const StoredTensor *array = nullptr;
    for (const TensorFile &file : files)
      array = array || file.isNumPy ? array : file.find(input.name);
    const StoredTensor *kept =
        state && !array ? state->find(input.name) : nullptr;
    array = array ? array : kept ? kept : takeArray();
    if (!array)
      throw Error("there is no data for the input " + describe(input) +
                  ". Give a .npy file for each input in order, or a "
                  "safetensors file with a tensor of that name");
    Source &source =
        sources.emplace_back(Source{input.name,
                                    {input.shape, input.shape + input.rank},
                                    array,
                                    kept != nullptr});
    source.batch.resize(countOf(source.shape) * runtime::byteWidth(input.type));
  }
  if (const StoredTensor *spare = takeArray())
    throw Error("the step has no input left for " + spare->name);
  for (size_t i = 0; i < sources.size(); ++i)
    tensors.push_back({sources[i].batch.data(), inputs[i].type, inputs[i].rank,
                       sources[i].shape.data()});
  countItems();
}

void Feed::countItems() {
  const StoredTensor *first = nullptr;
  for (size_t i = 0; i < sources.size(); ++i) {
    Source &source = sources[i];
    const StoredTensor &array = *source.array;
    std::span<const int64_t> has = array.shape, needs = source.shape;
    if (std::ranges::equal(has, needs)) {
      array.convert(0, countOf(has), tensors[i].type, source.batch.data());
      continue;
    }
    bool isStack = !has.empty() && std::ranges::equal(has.subspan(1), needs);
    bool hasExamples = !has.empty() && !needs.empty() &&
                       std::ranges::equal(has.subspan(1), needs.subspan(1));
    std::string wanted =
        describe({source.input.c_str(), AMPC_ROLE_INPUT, tensors[i].type,
                  tensors[i].rank, needs.data(), 0});
    if (!isStack && !hasExamples)
      throw Error(array.name + " is " + array.describe() +
                  ", which holds "
                  "neither examples nor batches for the input " +
                  wanted);
    int64_t perBatch = isStack ? 1 : needs.front();
    if (has.front() < perBatch)
      throw Error(array.name + " is " + array.describe() +
                  ", which is less than one batch of the input " + wanted);
    if (first && (has.front() != items || perBatch != itemsPerBatch))
      throw Error(first->name + " is " + first->describe() + " and " +
                  array.name + " is " + array.describe() +
                  ", so their examples do not pair up");
    first = &array;
    items = has.front();
    itemsPerBatch = perBatch;
    source.elementsPerItem = countOf(has.subspan(1));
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

std::span<const ampc_tensor> Feed::batchAt(int64_t step) {
  orderItems(step / batchesPerEpoch());
  std::span chosen = std::span(order).subspan(
      step % batchesPerEpoch() * itemsPerBatch, itemsPerBatch);
  for (size_t i = 0; i < sources.size(); ++i) {
    Source &source = sources[i];
    size_t count = source.elementsPerItem;
    for (size_t row = 0; count > 0 && row < chosen.size(); ++row)
      source.array->convert(
          chosen[row] * count, count, tensors[i].type,
          &source.batch[row * count * runtime::byteWidth(tensors[i].type)]);
  }
  return tensors;
}

std::vector<ampc_named_tensor> Feed::inputsFromState() const {
  std::vector<ampc_named_tensor> kept;
  for (size_t i = 0; i < sources.size(); ++i)
    if (sources[i].isFromState)
      kept.push_back({sources[i].input.c_str(), tensors[i]});
  return kept;
}

} // namespace ampc::run
