#include "Formats.h"

#include "llvm/ADT/APFloat.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MemoryBuffer.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace ampc::storage {

using Kind = Element::Kind;

Element Element::of(ampc_type type) {
  Kind kind = type == AMPC_BOOL                      ? Kind::Bool
              : type == AMPC_BF16                    ? Kind::BrainFloat
              : type == AMPC_I32 || type == AMPC_I64 ? Kind::Signed
                                                     : Kind::Float;
  return {kind, runtime::byteWidth(type)};
}

std::string Element::name() const {
  constexpr std::array kLetters{"F", "BF", "I", "U"};
  return kind == Kind::Bool
             ? "BOOL"
             : kLetters[size_t(kind)] + std::to_string(8 * bytes);
}

std::string StoredTensor::describe() const {
  std::string sizes;
  for (int64_t size : shape)
    sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  return element.name() + " [" + sizes + "]";
}

size_t bytesOf(const StoredTensor &tensor) {
  // An empty tensor's other sizes must be sane too, as strides are made of
  // them.
  int64_t most = int64_t(tensor.element.bytes);
  bool isEmpty = false;
  for (int64_t size : tensor.shape) {
    isEmpty |= size == 0;
    if (size < 0 ||
        __builtin_mul_overflow(most, std::max<int64_t>(size, 1), &most))
      throw Error("the shape of " + tensor.describe() + " is impossible");
  }
  return isEmpty ? 0 : size_t(most);
}

static const llvm::fltSemantics &semanticsOf(Element narrow) {
  return narrow.kind == Kind::BrainFloat ? llvm::APFloat::BFloat()
                                         : llvm::APFloat::IEEEhalf();
}

/// On x86-64 that type holds every i64 and every f64 exactly.
static long double readNumber(Element element, const char *place) {
  uint64_t bits = 0;
  std::memcpy(&bits, place, element.bytes);
  switch (element.kind) {
  case Kind::Bool:
    return bits != 0;
  case Kind::Unsigned:
    return bits;
  case Kind::Signed:
    return llvm::SignExtend64(bits, 8 * element.bytes);
  case Kind::Float:
  case Kind::BrainFloat:
    break;
  }
  if (element.bytes == 2)
    return llvm::APFloat(semanticsOf(element), llvm::APInt(16, bits))
        .convertToFloat();
  return element.bytes == 4 ? std::bit_cast<float>(uint32_t(bits))
                            : std::bit_cast<double>(bits);
}

static std::optional<uint64_t> bitsOf(long double number, Element element) {
  if (element.kind == Kind::Signed || element.kind == Kind::Bool) {
    long double limit = std::ldexp(1.0L, int(8 * element.bytes) - 1);
    bool fits = element.kind == Kind::Bool
                    ? number == 0 || number == 1
                    : number >= -limit && number < limit &&
                          number == std::trunc(number);
    return fits ? std::optional(uint64_t(int64_t(number))) : std::nullopt;
  }
  if (element.bytes == 4) {
    if (std::isinf(float(number)) && !std::isinf(number))
      return std::nullopt;
    return std::bit_cast<uint32_t>(float(number));
  }
  llvm::APFloat narrow{double(number)};
  bool isInexact = false;
  if (narrow.convert(semanticsOf(element), llvm::APFloat::rmNearestTiesToEven,
                     &isInexact) &
      llvm::APFloat::opOverflow)
    return std::nullopt;
  return narrow.bitcastToAPInt().getZExtValue();
}

void StoredTensor::convert(size_t first, size_t count, ampc_type type,
                           std::byte *to) const {
  convertCopy(data.substr(first * element.bytes, count * element.bytes), first,
              type, to);
}

void StoredTensor::convertCopy(std::string_view copy, size_t first,
                               ampc_type type, std::byte *to) const {
  Element wanted = Element::of(type);
  if (wanted == element && element.kind != Kind::Bool) {
    std::ranges::copy(copy, reinterpret_cast<char *>(to));
    return;
  }
  for (size_t index = 0; index < copy.size() / element.bytes; ++index) {
    long double number = readNumber(element, &copy[index * element.bytes]);
    std::optional<uint64_t> bits = bitsOf(number, wanted);
    if (!bits)
      throw Error(
          llvm::formatv(std::abs(number) < 1e19
                            ? "element {0} of {1} is {2:f6}, which is no {3}"
                            : "element {0} of {1} is {2:e2}, which is no {3}",
                        first + index, name, double(number), wanted.name()));
    std::memcpy(to + index * wanted.bytes, &*bits, wanted.bytes);
  }
}

TensorFile TensorFile::parse(std::string_view content,
                             const std::string &name) {
  try {
    if (content.starts_with("PK\3\4"))
      throw Error("it is a zip archive, as numpy.savez and torch.save write. "
                  "Use numpy.save or safetensors");
    if (!content.starts_with(kNumPyMagic))
      return parseSafetensors(content);
    TensorFile file = parseNumPy(content);
    file.tensors.front().name = name;
    return file;
  } catch (const Error &error) {
    throw Error("cannot read " + name + ": " + error.what());
  }
}

TensorFile TensorFile::open(const std::string &path) {
  auto buffer = llvm::MemoryBuffer::getFile(path, /*IsText=*/false,
                                            /*RequiresNullTerminator=*/false);
  if (!buffer)
    throw Error("cannot read " + path + ": " + buffer.getError().message());
  TensorFile file = parse((*buffer)->getBuffer(), path);
  file.owners.emplace_back(std::move(*buffer));
  return file;
}

const StoredTensor *TensorFile::find(std::string_view name) const {
  auto found = std::ranges::lower_bound(tensors, name, {}, &StoredTensor::name);
  return found == tensors.end() || found->name != name ? nullptr : &*found;
}

const StoredTensor *TensorFile::findState(std::string_view name) const {
  const StoredTensor *exact = find(name);
  return exact ? exact : find(unescapedName(name));
}

std::string unescapedName(std::string_view name) {
  std::string plain;
  while (!name.empty()) {
    char escaped = name.starts_with("%25")   ? '%'
                   : name.starts_with("%3A") ? ':'
                   : name.starts_with("%5B") ? '['
                                             : '\0';
    plain += escaped ? escaped : name.front();
    name.remove_prefix(escaped ? 3 : 1);
  }
  return plain;
}

} // namespace ampc::storage
