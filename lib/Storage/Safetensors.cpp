// A safetensors file is the length of a header, that header as JSON, and the
// tensors' elements.

#include "Formats.h"

#include "llvm/ADT/ScopeExit.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/JSON.h"

#include <algorithm>
#include <cstring>
#include <unistd.h>

namespace json = llvm::json;

namespace ampc::storage {

static constexpr const char *kMetadata = "__metadata__";

/// Counts the keys as they are written, since LLVM's parser keeps only the last
/// of equal ones. It throws at deep nesting, into which that parser recurses.
static size_t countWrittenKeys(std::string_view text) {
  constexpr int kDeepest = 16;
  size_t keys = 0;
  int64_t depth = 0;
  bool isInString = false;
  for (size_t at = 0; at < text.size(); ++at) {
    char letter = text[at];
    at += isInString && letter == '\\';
    isInString ^= letter == '"';
    if (isInString)
      continue;
    keys += letter == ':';
    depth +=
        (letter == '[' || letter == '{') - (letter == ']' || letter == '}');
    if (depth > kDeepest)
      throw Error("its header nests too deeply");
  }
  return keys;
}

static size_t countKeys(const json::Value &value) {
  size_t keys = 0;
  if (const json::Object *object = value.getAsObject())
    for (const auto &entry : *object)
      keys += 1 + countKeys(entry.second);
  if (const json::Array *array = value.getAsArray())
    for (const json::Value &item : *array)
      keys += countKeys(item);
  return keys;
}

static std::optional<Element> parseElement(std::string_view name) {
  using enum Element::Kind;
  for (Element element : {Element{Float, 2},
                          {Float, 4},
                          {Float, 8},
                          {BrainFloat, 2},
                          {Signed, 1},
                          {Signed, 2},
                          {Signed, 4},
                          {Signed, 8},
                          {Unsigned, 1},
                          {Unsigned, 2},
                          {Unsigned, 4},
                          {Unsigned, 8},
                          {Bool, 1}})
    if (element.name() == name)
      return element;
  return std::nullopt;
}

static StoredTensor parseTensor(const std::string &name,
                                const json::Value &entry,
                                std::string_view data) {
  StoredTensor tensor{.name = name, .element = {}, .shape = {}, .data = {}};
  std::string type;
  std::vector<int64_t> offsets;
  json::Path::Root root;
  json::ObjectMapper fields(entry, root);
  if (!fields || !fields.map("dtype", type) ||
      !fields.map("shape", tensor.shape) ||
      !fields.map("data_offsets", offsets) || offsets.size() != 2 ||
      offsets[0] < 0 || offsets[1] < offsets[0])
    throw Error("its header's entry for \"" + name + "\" is damaged");
  std::optional<Element> element = parseElement(type);
  if (!element)
    throw Error("\"" + name + "\" has elements of " + type +
                ", which ampc does not read");
  tensor.element = *element;
  if (size_t(offsets[1]) > data.size())
    throw Error("it is cut short");
  tensor.data = data.substr(offsets[0], offsets[1] - offsets[0]);
  if (tensor.data.size() != bytesOf(tensor))
    throw Error("\"" + name + "\" is " + tensor.describe() + ", but has " +
                std::to_string(tensor.data.size()) + " bytes");
  return tensor;
}

/// The format has each byte of the data belong to exactly one tensor.
static void checkCoverage(std::vector<StoredTensor> &tensors,
                          std::string_view data) {
  std::ranges::sort(tensors, {}, [](const StoredTensor &tensor) {
    return std::pair(tensor.data.data(), tensor.data.size());
  });
  for (const StoredTensor &tensor : tensors) {
    if (tensor.data.data() != data.data())
      throw Error(tensor.data.data() < data.data()
                      ? "\"" + tensor.name + "\" overlaps another tensor"
                      : "it has a gap before \"" + tensor.name + "\"");
    data.remove_prefix(tensor.data.size());
  }
  if (!data.empty())
    throw Error("it has " + std::to_string(data.size()) +
                " bytes after its last tensor");
}

TensorFile parseSafetensors(std::string_view content) {
  uint64_t length = 0;
  if (content.size() <= sizeof(length) || content[sizeof(length)] != '{')
    throw Error(content.empty()
                    ? "it is empty"
                    : "it is neither a .npy nor a safetensors file");
  std::memcpy(&length, content.data(), sizeof(length));
  content.remove_prefix(sizeof(length));
  if (length > content.size())
    throw Error("it is cut short");
  std::string_view text = content.substr(0, length);
  if (constexpr size_t kLongestHeader = 100'000'000; length > kLongestHeader)
    throw Error("its header is longer than the format's limit of 100 MB");
  size_t writtenKeys = countWrittenKeys(text);
  llvm::Expected<json::Value> header = json::parse(text);
  if (!header)
    throw Error("its header is damaged: " + toString(header.takeError()));
  if (countKeys(*header) != writtenKeys)
    throw Error("its header has the same key twice");

  TensorFile file;
  for (const auto &[key, entry] : *header->getAsObject()) {
    json::Path::Root root;
    if (key != kMetadata)
      file.tensors.push_back(
          parseTensor(key.str(), entry, content.substr(length)));
    else if (!entry.getAsNull() && !fromJSON(entry, file.metadata, root))
      throw Error("its metadata is not all text");
  }
  checkCoverage(file.tensors, content.substr(length));
  std::ranges::sort(file.tensors, {}, &StoredTensor::name);
  return file;
}

static std::string headerFor(std::span<const StoredTensor *const> tensors,
                             const Metadata &metadata) {
  json::Object notes, entries;
  for (const auto &[key, text] : metadata)
    notes[key] = text;
  entries[kMetadata] = std::move(notes);
  int64_t offset = 0;
  for (const StoredTensor *tensor : tensors) {
    int64_t end = offset + int64_t(tensor->data.size());
    json::Object entry{{"dtype", tensor->element.name()},
                       {"shape", tensor->shape},
                       {"data_offsets", {std::exchange(offset, end), end}}};
    if (!entries.try_emplace(tensor->name, std::move(entry)).second)
      throw Error("two tensors are named \"" + tensor->name + "\"");
  }
  std::string text;
  llvm::raw_string_ostream(text) << json::Value(std::move(entries));
  text.resize(llvm::alignTo(text.size(), sizeof(uint64_t)), ' ');
  uint64_t length = text.size();
  return std::string(reinterpret_cast<char *>(&length), sizeof(length)) + text;
}

void writeSafetensors(const std::string &path,
                      std::span<const StoredTensor> tensors,
                      const Metadata &metadata) {
  // The widest come first, so that each is aligned though there are no gaps.
  std::vector<const StoredTensor *> ordered;
  for (size_t width : {8, 4, 2, 1})
    for (const StoredTensor &tensor : tensors)
      if (tensor.element.bytes == width)
        ordered.push_back(&tensor);
  std::string header = headerFor(ordered, metadata);

  auto check = [&](std::error_code problem) {
    if (problem)
      throw Error("cannot write " + path + ": " + problem.message());
  };
  // Not LLVM's temporary files, which would take over the host's signals.
  llvm::SmallString<0> partial;
  int descriptor = 0;
  check(llvm::sys::fs::openFileForWrite(
      partial = path + "." + std::to_string(gettid()) + ".partial",
      descriptor));
  llvm::scope_exit cleanUp(
      [&] { std::ignore = llvm::sys::fs::remove(partial); });
  llvm::raw_fd_ostream file(descriptor, /*shouldClose=*/true);
  file << header;
  for (const StoredTensor *tensor : ordered)
    file << tensor->data;
  file.flush();
  std::error_code problem =
      fsync(descriptor) == 0 ? file.error() : llvm::errnoAsErrorCode();
  file.close();
  problem = problem ? problem : file.error();
  file.clear_error();
  check(problem);
  check(llvm::sys::fs::rename(partial, path));
}

} // namespace ampc::storage
