// Files of tensors: NumPy's .npy, and safetensors. A failure throws
// `runtime::Error`, with the file's name and the cause.

#ifndef AMPC_STORAGE_TENSORFILE_H
#define AMPC_STORAGE_TENSORFILE_H

#include "ampc/Runtime/Backend.h"

#include <map>
#include <string_view>

namespace ampc::storage {

using runtime::Error;
using Metadata = std::map<std::string, std::string>;

struct Element {
  enum class Kind { Float, BrainFloat, Signed, Unsigned, Bool };

  static Element of(ampc_type type);
  /// As safetensors spells it: "F32".
  std::string name() const;
  bool operator==(const Element &) const = default;

  Kind kind = Kind::Float;
  size_t bytes = 4;
};

/// Its elements are little-endian and in row-major order, at any alignment.
struct StoredTensor {
  /// Such as "F32 [4, 3]".
  std::string describe() const;
  /// Converts a run of elements. It throws if one would lose more than
  /// rounding.
  void convert(size_t first, size_t count, ampc_type type, std::byte *to) const;
  /// The same, from a copy of the elements that start at `first`.
  void convertCopy(std::string_view copy, size_t first, ampc_type type,
                   std::byte *to) const;

  std::string name;
  Element element;
  std::vector<int64_t> shape;
  std::string_view data;
};

struct TensorFile {
  /// Tells the formats apart by their content. The file is mapped, not read.
  static TensorFile open(const std::string &path);
  /// The result borrows `content`.
  static TensorFile parse(std::string_view content, const std::string &name);

  const StoredTensor *find(std::string_view name) const;
  /// A parameter or a buffer, under its name in the IR or else in PyTorch.
  const StoredTensor *findState(std::string_view name) const;

  /// Sorted by name. A .npy file has one, which is named as the file.
  std::vector<StoredTensor> tensors;
  Metadata metadata;
  bool isNumPy = false;
  std::vector<std::shared_ptr<const void>> owners;
};

/// PyTorch's name for a parameter or a buffer. The IR writes `%`, `:` and `[`
/// as
/// `%25`, `%3A` and `%5B`.
std::string unescapedName(std::string_view name);

/// Whenever the process dies, `path` holds the whole of the old file or the
/// new.
void writeSafetensors(const std::string &path,
                      std::span<const StoredTensor> tensors,
                      const Metadata &metadata);

} // namespace ampc::storage

#endif // AMPC_STORAGE_TENSORFILE_H
