#include "Dataset.h"

#include <algorithm>
#include <numeric>
#include <sys/resource.h>

namespace ampc::run {

using storage::Error, storage::StoredTensor, storage::TensorFile;

size_t elementCount(std::span<const int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), size_t(1),
                         std::multiplies());
}

static std::string quoted(const std::string &name) { return '"' + name + '"'; }

std::string describeInput(const ampc_slot &input) {
  StoredTensor like{"",
                    storage::Element::of(input.type),
                    {input.shape, input.shape + input.rank},
                    {}};
  return quoted(input.name) + " (" + like.describe() + ")";
}

static std::string nameIn(const StoredTensor &tensor, const DataFile *file) {
  if (file && file->contents().isNumPy)
    return file->path;
  return quoted(tensor.name) + " in " + (file ? file->path : "the state");
}

std::string Array::describe() const {
  const Shard &first = shards.front();
  return nameIn(*first.tensor, first.file) +
         (shards.size() > 1 ? " with its other shards is " : " is ") +
         StoredTensor{"", first.tensor->element, shape, {}}.describe();
}

void Array::append(const StoredTensor &tensor, const DataFile *file) {
  if (shards.empty())
    shape = tensor.shape;
  else if (shape.empty() || tensor.shape.empty() ||
           !llvm::equal(llvm::drop_begin(shape),
                        llvm::drop_begin(tensor.shape)) ||
           __builtin_add_overflow(shape[0], tensor.shape[0], shape.data()))
    throw Error(describe() + " and " + nameIn(tensor, file) + " is " +
                tensor.describe() +
                ", so they cannot be joined along a first dimension");
  shards.push_back({&tensor, file, elementCount(shape)});
}

void Array::read(size_t first, size_t count, ampc_type type,
                 std::byte *to) const {
  while (count > 0) {
    const Shard &shard =
        *std::ranges::upper_bound(shards, first, {}, &Shard::end);
    size_t start = shard.end - elementCount(shard.tensor->shape);
    size_t taken = std::min(count, shard.end - first);
    if (shard.file)
      shard.file->read(*shard.tensor, first - start, taken, type, to);
    else
      shard.tensor->convert(first - start, taken, type, to);
    first += taken;
    count -= taken;
    to += taken * runtime::byteWidth(type);
  }
}

Dataset::Dataset(std::span<const std::string> paths) {
  // Each shard that is not copied stays open, and the usual soft limit is 1024.
  if (rlimit limit{}; getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
  }
  size_t budget = size_t(256) << 20;
  for (const std::string &path : paths)
    files.emplace_back(path, budget);
}

/// Shards of one another must hold the same inputs, each with equally many
/// rows. Otherwise one shard's examples would get another's labels.
void Dataset::checkShards(std::span<const ampc_slot> inputs) const {
  std::vector<const DataFile *> firstWith(inputs.size());
  for (const DataFile &file : files) {
    if (file.contents().isNumPy)
      continue;
    const DataFile *sibling = nullptr;
    for (auto [input, first] : llvm::zip(inputs, firstWith)) {
      if (!file.contents().find(input.name))
        continue;
      first = first ? first : &file;
      sibling = !sibling || sibling == &file ? first : sibling;
    }
    if (!sibling)
      throw Error(
          file.path + " has no tensor that is named as an input" +
          (inputs.empty() ? "" : ", such as " + describeInput(inputs[0])));
    if (sibling == &file)
      continue;
    for (auto [shard, other] : {std::pair(&file, sibling), {sibling, &file}}) {
      const StoredTensor *leader = nullptr;
      for (const ampc_slot &input : inputs) {
        const StoredTensor *tensor = shard->contents().find(input.name);
        if (!tensor)
          continue;
        if (!other->contents().find(input.name))
          throw Error(other->path + " lacks " + quoted(input.name) +
                      ", which its fellow shard " + shard->path + " has");
        leader = leader ? leader : tensor;
        if (!tensor->shape.empty() && !leader->shape.empty() &&
            tensor->shape[0] != leader->shape[0])
          throw Error("in the shard " + shard->path + ", " +
                      quoted(leader->name) + " is " + leader->describe() +
                      " and " + quoted(tensor->name) + " is " +
                      tensor->describe() +
                      ", so their examples do not pair up. A tensor for every "
                      "batch belongs in a file of its own");
      }
    }
  }
}

std::vector<Array> Dataset::arraysFor(std::span<const ampc_slot> inputs,
                                      const TensorFile *state) const {
  checkShards(inputs);
  std::deque<const DataFile *> unnamed;
  for (const DataFile &file : files)
    if (file.contents().isNumPy)
      unnamed.push_back(&file);

  std::vector<Array> arrays;
  for (const ampc_slot &input : inputs) {
    Array &array = arrays.emplace_back();
    for (const DataFile &file : files)
      if (const StoredTensor *tensor = file.contents().find(input.name);
          tensor && !file.contents().isNumPy)
        array.append(*tensor, &file);
    if (!array.isEmpty())
      continue;
    if (const StoredTensor *kept = state ? state->find(input.name) : nullptr) {
      array.append(*kept, nullptr);
      continue;
    }
    if (unnamed.empty())
      throw Error("there is no data for the input " + describeInput(input) +
                  ". Give a .npy file for each input in order, or a "
                  "safetensors file with a tensor of that name");
    array.append(unnamed.front()->contents().tensors.front(), unnamed.front());
    unnamed.pop_front();
  }
  if (!unnamed.empty())
    throw Error("the step has no input left for " + unnamed.front()->path +
                ". Each input takes one .npy file, so save shards as "
                "safetensors");
  return arrays;
}

} // namespace ampc::run
