#include "ampc/Storage/Checkpoint.h"

#include "Formats.h"
#include "ampc/ABI/StateNames.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

#include <cmath>
#include <deque>
#include <set>

namespace ampc::storage {

static constexpr const char *kFormat = "ampc.state";
static constexpr int kVersion = 2;

static bool isSaved(const runtime::Slot &slot) {
  return slot.role != AMPC_ROLE_INPUT && slot.role != AMPC_ROLE_OUTPUT &&
         slot.role != AMPC_ROLE_CACHE;
}

static StoredTensor describedAs(const runtime::Slot &slot) {
  return {slot.name, Element::of(slot.type), slot.shape, {}};
}

/// The one stored form of repairs: {"head#0": "widen", ...}.
static std::string repairsToJson(const Repairs &repairs) {
  llvm::json::Object object;
  for (const auto &[subject, kind] : repairs.entries())
    object[subject] = nameOf(kind);
  return llvm::formatv("{0}", llvm::json::Value(std::move(object)));
}

static std::optional<Repairs> repairsFromJson(llvm::StringRef text) {
  // The parser recurses, and the form has no nesting.
  if (text.count('{') > 1 || text.contains('['))
    return std::nullopt;
  auto kinds = llvm::expectedToOptional(
      llvm::json::parse<std::map<std::string, std::string>>(text));
  if (!kinds)
    return std::nullopt;
  Repairs repairs;
  for (const auto &[subject, kind] : *kinds)
    if (!repairs.add({subject, repairNamed(kind)}))
      return std::nullopt;
  return repairs;
}

static StoredTensor describeExtra(const ampc_named_tensor &extra) {
  const ampc_tensor &given = extra.tensor;
  if (!extra.name || !given.data || given.rank < 0 ||
      (given.rank > 0 && !given.shape) || unsigned(given.type) > AMPC_BOOL)
    throw Error("an extra tensor needs a name, data, a type and a shape");
  StoredTensor tensor{extra.name,
                      Element::of(given.type),
                      {given.shape, given.shape + given.rank},
                      {}};
  tensor.data = {static_cast<const char *>(given.data), bytesOf(tensor)};
  return tensor;
}

static bool isInModel(const runtime::Slot &slot) {
  return slot.role == AMPC_ROLE_PARAMETER || slot.role == AMPC_ROLE_BUFFER;
}

static std::string scheduleName(const runtime::Slot &slot) {
  return slot.name + ":schedule";
}

/// The slot's schedule or stored input. It may borrow from `contents`.
static std::optional<StoredTensor>
findCarried(runtime::Trainer &trainer, const runtime::Slot &slot,
            std::deque<std::string> &contents) {
  if (slot.role == AMPC_ROLE_INPUT && trainer.storedInputs.contains(slot.name))
    return describeExtra(
        {slot.name.c_str(), trainer.storedInputs.at(slot.name)->tensor});
  const runtime::Schedule *schedule = slot.role == AMPC_ROLE_HYPERPARAMETER
                                          ? trainer.findSchedule(slot.name)
                                          : nullptr;
  if (!schedule)
    return std::nullopt;
  std::string &content = contents.emplace_back();
  for (float value : *schedule)
    content.append(reinterpret_cast<const char *>(&value), sizeof(value));
  return StoredTensor{scheduleName(slot),
                      Element::of(AMPC_F32),
                      {int64_t(schedule->size())},
                      content};
}

void saveCheckpoint(runtime::Trainer &trainer, const runtime::Program &program,
                    std::span<const ampc_named_tensor> extras,
                    const std::string &path) {
  const runtime::PrecisionOptions &precision =
      trainer.loadedVariant(program).precision;
  std::vector<StoredTensor> tensors;
  std::deque<std::string> contents;
  std::set<std::string> taken;
  for (const runtime::Slot &slot : program.slots)
    if (isSaved(slot))
      taken.insert(slot.name);
  for (const ampc_named_tensor &extra : extras)
    taken.insert(describeExtra(extra).name);
  for (const runtime::Slot &slot : program.slots)
    if (auto carried = findCarried(trainer, slot, contents);
        carried && taken.insert(carried->name).second)
      tensors.push_back(*carried);
  for (const runtime::Slot &slot : program.slots) {
    if (!isSaved(slot))
      continue;
    StoredTensor &tensor = tensors.emplace_back(describedAs(slot));
    std::string &content = contents.emplace_back(bytesOf(tensor), '\0');
    trainer.read(slot.name, content.data(), content.size());
    tensor.data = content;
    // `load_state_dict` knows the model's tensors by PyTorch's names.
    if (isInModel(slot) && taken.insert(unescapedName(slot.name)).second)
      tensor.name = unescapedName(slot.name);
  }
  for (const ampc_named_tensor &extra : extras)
    tensors.push_back(describeExtra(extra));
  writeSafetensors(path, tensors,
                   {{"format", kFormat},
                    {"version", std::to_string(kVersion)},
                    {"accumulate", std::to_string(program.window)},
                    {"shard", program.shard},
                    {"opt-level", precision.optLevel},
                    {"dtype", precision.dtype},
                    {"fp8-size", std::to_string(precision.fp8Size)},
                    {"repairs", repairsToJson(precision.repairs)}});
}

static TensorFile openCheckpoint(const std::string &path) {
  TensorFile file = TensorFile::open(path);
  int version = 0;
  if (file.metadata["format"] != kFormat ||
      !llvm::to_integer(file.metadata["version"], version, 10) || version < 1)
    throw Error(path + " holds tensors, but is no checkpoint of ampc's");
  if (version > kVersion)
    throw Error(path + " has format version " + std::to_string(version) +
                ", but this ampc reads up to " + std::to_string(kVersion) +
                ". Upgrade ampc");
  return file;
}

/// Version 1 has one text of pipeline options, with the repairs among them.
static std::string optionsOfVersion1(llvm::StringRef options) {
  llvm::SmallVector<llvm::StringRef> words;
  llvm::SplitString(options, words);
  llvm::erase_if(words, [](llvm::StringRef word) {
    return !llvm::is_contained({"opt-level", "dtype", "widen", "widen-result"},
                               word.split('=').first);
  });
  return llvm::join(words, " ");
}

std::string optionsOfCheckpoint(const std::string &path) {
  TensorFile file = openCheckpoint(path);
  if (file.metadata["version"] == "1")
    return optionsOfVersion1(file.metadata["options"]);
  std::string level = file.metadata["opt-level"],
              dtype = file.metadata["dtype"];
  if (level.empty() || dtype.empty() ||
      !llvm::all_of(level + dtype, llvm::isAlnum))
    throw Error(path + " has a damaged opt-level or dtype in its metadata");
  std::optional<Repairs> repairs = repairsFromJson(file.metadata["repairs"]);
  if (!repairs)
    throw Error(path + " has damaged repairs in its metadata");
  std::string options = "opt-level=" + level + " dtype=" + dtype;
  const std::string &size = file.metadata["fp8-size"];
  if (!llvm::all_of(size, llvm::isDigit))
    throw Error(path + " has a damaged fp8-size in its metadata");
  if (!size.empty() && size != "0")
    options += " fp8=true fp8-size=" + size;
  for (const auto &[subject, kind] : repairs->entries())
    options += llvm::formatv(" {0}={1}", nameOf(kind), subject);
  return options;
}

static runtime::Schedule readSchedule(const StoredTensor &tensor,
                                      const std::string &path) {
  std::string subject = "\"" + tensor.name + "\" in " + path;
  if (tensor.shape.size() != 1)
    throw Error(subject + " is " + tensor.describe() + ", and not a vector");
  std::vector<float> values(tensor.shape[0]);
  tensor.convert(0, values.size(), AMPC_F32,
                 reinterpret_cast<std::byte *>(values.data()));
  if (!llvm::all_of(values, [](float value) { return std::isfinite(value); }))
    throw Error(subject + " is not all finite");
  return {values.begin(), values.end()};
}

static std::unique_ptr<runtime::StoredInput>
readInput(const StoredTensor &tensor, ampc_type type) {
  auto input = std::make_unique<runtime::StoredInput>();
  size_t count = tensor.data.size() / tensor.element.bytes;
  input->shape = tensor.shape;
  // Even an empty tensor needs an address.
  input->bytes.resize(std::max<size_t>(count * runtime::byteWidth(type), 1));
  tensor.convert(0, count, type, input->bytes.data());
  input->tensor = {input->bytes.data(), type, int32_t(input->shape.size()),
                   input->shape.data()};
  return input;
}

void restoreCheckpoint(runtime::Trainer &trainer,
                       const runtime::Program &program,
                       const std::string &path) {
  trainer.requireLoaded(program);
  TensorFile file = openCheckpoint(path);
  auto refusal = [&](const std::string &reason) {
    return Error(path + " does not fit the program: " + reason);
  };
  auto part = [](const std::string &shard) {
    return shard.empty() ? "the whole" : "the part of " + shard;
  };
  if (file.metadata["shard"] != program.shard)
    throw refusal("of the optimizer's state it holds " +
                  part(file.metadata["shard"]) + ", and not " +
                  part(program.shard));
  const StoredTensor *position = file.find(control::kWindow);
  if (position && position->data.find_first_not_of('\0') != std::string::npos &&
      file.metadata["accumulate"] != std::to_string(program.window))
    throw refusal("it was saved within a window of accumulate = " +
                  file.metadata["accumulate"]);

  // All that can be refused comes first, so that a refusal leaves no trace.
  std::vector<std::pair<std::string, std::string_view>> found;
  std::deque<std::string> zeros;
  for (const runtime::Slot &slot : program.slots) {
    if (!isSaved(slot))
      continue;
    const StoredTensor *tensor =
        isInModel(slot) ? file.findState(slot.name) : file.find(slot.name);
    // A run in another type may have had no scaler.
    if (!tensor && slot.role == AMPC_ROLE_CONTROL)
      continue;
    // Nor has one at O3 any masters. Zeros make them start from the weights.
    if (!tensor && slot.name.ends_with(control::kMasterSuffix)) {
      found.emplace_back(slot.name,
                         zeros.emplace_back(bytesOf(describedAs(slot)), '\0'));
      continue;
    }
    if (!tensor)
      throw refusal("it lacks \"" + slot.name + "\"");
    if (std::string expected = describedAs(slot).describe();
        tensor->describe() != expected)
      throw refusal("its \"" + slot.name + "\" is " + tensor->describe() +
                    ", and not " + expected);
    found.emplace_back(slot.name, tensor->data);
  }
  std::map<std::string, runtime::Schedule> schedules;
  decltype(trainer.storedInputs) inputs;
  for (const runtime::Slot &slot : program.slots) {
    if (slot.role == AMPC_ROLE_HYPERPARAMETER) {
      if (const StoredTensor *tensor = file.find(scheduleName(slot)))
        schedules[slot.name] = readSchedule(*tensor, path);
    } else if (slot.role == AMPC_ROLE_INPUT &&
               !llvm::is_contained(llvm::make_first_range(found), slot.name)) {
      if (const StoredTensor *tensor = file.find(slot.name))
        inputs[slot.name] = readInput(*tensor, slot.type);
    }
  }

  for (const auto &[name, data] : found)
    trainer.write(name, data.data(), data.size());
  for (auto &[name, schedule] : schedules)
    trainer.setSchedule(name, std::move(schedule));
  for (const runtime::Slot &slot : program.slots)
    if (slot.role == AMPC_ROLE_INPUT)
      trainer.storedInputs.erase(slot.name);
  trainer.storedInputs.merge(inputs);
}

} // namespace ampc::storage
