#include "Place.h"
#include "Progress.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

namespace ampc::run {

using storage::Error;

static constexpr const char *kSteps = "amp-run:steps";
static constexpr const char *kEpoch = "amp-run:epoch";
static constexpr const char *kItem = "amp-run:row";
static constexpr const char *kItems = "amp-run:rows";
static constexpr const char *kSeed = "amp-run:seed";
static constexpr const char *kShuffles = "amp-run:shuffle";
static constexpr llvm::StringLiteral kSizePrefix = "amp-run:size:";

Place::Place(const storage::TensorFile &checkpoint) {
  auto damaged = [](const std::string &name) {
    return Error("the checkpoint's \"" + name + "\" is damaged");
  };
  auto read = [&](const std::string &name, int64_t &value, int64_t least = 0) {
    const storage::StoredTensor *tensor = checkpoint.find(name);
    if (!tensor)
      return;
    if (elementCount(tensor->shape) != 1)
      throw damaged(name);
    tensor->convert(0, 1, AMPC_I64, reinterpret_cast<std::byte *>(&value));
    if (value < least)
      throw damaged(name);
  };
  read(kSteps, steps);
  read(kEpoch, epoch);
  read(kItem, item);
  read(kItems, items);
  read(kSeed, seed, INT64_MIN);
  read(kShuffles, shuffles);
  for (const storage::StoredTensor &tensor : checkpoint.tensors) {
    llvm::StringRef name = tensor.name;
    if (!name.consume_front(kSizePrefix))
      continue;
    // The name becomes part of a pipeline option.
    if (!llvm::all_of(name,
                      [](char c) { return llvm::isAlnum(c) || c == '_'; }))
      throw damaged(tensor.name);
    read(tensor.name, sizes[tensor.name], 1);
  }
}

std::string Place::chooseSizes(llvm::StringRef given) {
  // `given` goes to the compiler as it is, which reports any mistake in it.
  llvm::SmallVector<llvm::StringRef> entries;
  given.split(entries, ',', -1, /*KeepEmpty=*/false);
  std::map<std::string, int64_t> named;
  for (llvm::StringRef entry : entries) {
    auto [name, digits] = entry.split('=');
    llvm::to_integer(digits.trim(), named[(kSizePrefix + name.trim()).str()],
                     10);
  }
  std::vector<std::string> all(entries.begin(), entries.end());
  for (const auto &[name, value] : sizes)
    if (named.emplace(name, value).second)
      all.push_back(name.substr(kSizePrefix.size()) + "=" +
                    std::to_string(value));
  sizes = std::move(named);
  return llvm::join(all, ",");
}

std::optional<uint64_t> Place::chooseOrder(std::optional<uint64_t> givenSeed,
                                           std::optional<bool> givenShuffles) {
  auto order = [&] {
    return shuffles ? std::optional(uint64_t(seed)) : std::nullopt;
  };
  std::optional<uint64_t> saved = order();
  seed = int64_t(givenSeed.value_or(seed));
  shuffles = givenShuffles.value_or(shuffles);
  if (item > 0 && order() != saved)
    throw Error(llvm::formatv(
        "the checkpoint is within an epoch that began with {0}, so another "
        "order would repeat some examples and skip others. First finish that "
        "epoch, with --epochs {1} and neither --seed nor --no-shuffle",
        saved ? "--seed " + std::to_string(*saved) : "--no-shuffle",
        epochsBegun()));
  return order();
}

void Place::enter(const Feed &feed) {
  itemsPerBatch = feed.batchSize();
  if (items == 0) {
    int64_t batchesPerEpoch = feed.itemCount() / itemsPerBatch;
    epoch = steps / batchesPerEpoch;
    item = steps % batchesPerEpoch * itemsPerBatch;
  } else if (item > 0 && items != feed.itemCount()) {
    Progress::say(llvm::formatv(
        "warning: the data has {0} rows, but had {1} when this epoch began. So "
        "the epoch may repeat some examples and skip others",
        feed.itemCount(), items));
  }
  items = feed.itemCount();
  skipShortBatch();
}

int64_t Place::stepsAfter(int64_t epochs) const {
  if (epoch >= epochs)
    return steps;
  return steps + (items - item) / itemsPerBatch +
         (epochs - epoch - 1) * (items / itemsPerBatch);
}

void Place::advance() {
  ++steps;
  item += itemsPerBatch;
  skipShortBatch();
}

void Place::skipShortBatch() {
  if (items - item >= itemsPerBatch)
    return;
  ++epoch;
  item = 0;
}

void Place::addTo(std::vector<ampc_named_tensor> &extras) {
  auto add = [&](const char *name, int64_t &value) {
    extras.push_back({name, {&value, AMPC_I64, 0, nullptr}});
  };
  add(kSteps, steps);
  add(kEpoch, epoch);
  add(kItem, item);
  add(kItems, items);
  add(kSeed, seed);
  add(kShuffles, shuffles);
  for (auto &[name, value] : sizes)
    add(name.c_str(), value);
}

} // namespace ampc::run
