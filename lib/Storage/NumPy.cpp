// A .npy file is a magic string, a version, the length of a header, that header
// as a Python dictionary, and the elements.

#include "Formats.h"

#include "llvm/ADT/StringExtras.h"

#include <algorithm>
#include <cstring>

using llvm::StringRef;

namespace ampc::storage {

/// All of the header from that key's value on.
static StringRef valueOf(StringRef header, const std::string &key) {
  for (const char *quote : {"'", "\""}) {
    StringRef rest = header.split(quote + key + quote).second.ltrim();
    if (rest.consume_front(":"))
      return rest.ltrim();
  }
  throw Error("its header has no " + key);
}

static Element parseElement(StringRef type) {
  using enum Element::Kind;
  for (auto [code, kind] : {std::pair("f2 f4 f8", Float),
                            {"i1 i2 i4 i8", Signed},
                            {"u1 u2 u4 u8", Unsigned},
                            {"b1", Bool}})
    if (llvm::is_contained(llvm::split(code, ' '), type.substr(1)))
      return {kind, size_t(type.back() - '0')};
  throw Error("its elements are not plain numbers, as objects, text, records "
              "and complex numbers are not");
}

static std::vector<int64_t> parseShape(StringRef text) {
  constexpr size_t kMostDimensions = 64;
  std::vector<int64_t> shape;
  bool isValid = text.consume_front("(");
  while (isValid && !text.ltrim().starts_with(")")) {
    text = text.ltrim();
    isValid = !text.consumeInteger(10, shape.emplace_back()) &&
              shape.size() <= kMostDimensions;
    // Python 2 wrote long integers with an L.
    text = text.ltrim("L ");
    text.consume_front(",");
  }
  if (!isValid)
    throw Error("its header's shape is damaged");
  return shape;
}

static std::string rearrange(const StoredTensor &tensor, bool isFortran,
                             bool isBigEndian) {
  size_t width = tensor.element.bytes;
  std::string ordered(tensor.data.size(), '\0');
  for (size_t index = 0; index < ordered.size() / width; ++index) {
    size_t from = isFortran ? 0 : index, rest = index;
    if (isFortran)
      for (int64_t size : llvm::reverse(tensor.shape))
        from = from * size + std::exchange(rest, rest / size) % size;
    char *place = &ordered[index * width];
    std::memcpy(place, &tensor.data[from * width], width);
    if (isBigEndian)
      std::reverse(place, place + width);
  }
  return ordered;
}

TensorFile parseNumPy(std::string_view content) {
  auto take = [&](size_t bytes) {
    if (content.size() < bytes)
      throw Error("it is cut short");
    return std::exchange(content, content.substr(bytes)).substr(0, bytes);
  };
  take(kNumPyMagic.size());
  auto version = uint8_t(take(2).front());
  if (version < 1 || version > 3)
    throw Error("it has version " + std::to_string(version) +
                " of NumPy's format, and ampc reads 1 to 3");
  uint32_t length = 0;
  std::ranges::copy(take(version == 1 ? 2 : 4),
                    reinterpret_cast<char *>(&length));
  StringRef header = take(length);

  StringRef type =
      valueOf(header, "descr").substr(1).take_until([](char letter) {
        return letter == '\'' || letter == '"';
      });
  TensorFile file;
  file.isNumPy = true;
  StoredTensor &tensor = file.tensors.emplace_back();
  tensor.element = parseElement(type);
  tensor.shape = parseShape(valueOf(header, "shape"));
  tensor.data = take(bytesOf(tensor));
  if (!content.empty())
    throw Error("it has " + std::to_string(content.size()) +
                " bytes after its array. Save one array to a file");

  bool isFortran = valueOf(header, "fortran_order").starts_with("True");
  if (bool isBigEndian = type.starts_with(">"); isFortran || isBigEndian) {
    auto ordered = std::make_shared<std::string>(
        rearrange(tensor, isFortran, isBigEndian));
    tensor.data = *ordered;
    file.owners.push_back(std::move(ordered));
  }
  return file;
}

} // namespace ampc::storage
