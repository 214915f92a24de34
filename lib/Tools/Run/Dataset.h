// Finds each input's array among the data files, and joins its shards.

#ifndef AMPC_LIB_TOOLS_RUN_DATASET_H
#define AMPC_LIB_TOOLS_RUN_DATASET_H

#include "DataFile.h"

#include <deque>

namespace ampc::run {

/// Tensors that are joined along their first dimension.
class Array {
public:
  /// A null `file` means that the tensor is in the state.
  void append(const storage::StoredTensor &tensor, const DataFile *file);
  /// As `StoredTensor::convert`.
  void read(size_t first, size_t count, ampc_type type, std::byte *to) const;
  bool isEmpty() const { return shards.empty(); }
  bool isFromState() const { return !shards.front().file; }
  /// Such as "x.npy is F32 [4, 3]".
  std::string describe() const;

  std::vector<int64_t> shape;

private:
  struct Shard {
    const storage::StoredTensor *tensor;
    const DataFile *file;
    /// Among the array's elements.
    size_t end;
  };
  std::vector<Shard> shards;
};

class Dataset {
public:
  explicit Dataset(std::span<const std::string> paths);

  /// An input takes the safetensors entries of its name, or else that of
  /// `state`, which may be null. The others take the .npy files, in order.
  /// It throws if an input has no data, or a file serves no input.
  std::vector<Array> arraysFor(std::span<const ampc_slot> inputs,
                               const storage::TensorFile *state) const;

private:
  void checkShards(std::span<const ampc_slot> inputs) const;

  std::deque<DataFile> files;
};

size_t elementCount(std::span<const int64_t> shape);
/// Such as `"labels" (I64 [8])`.
std::string describeInput(const ampc_slot &input);

} // namespace ampc::run

#endif // AMPC_LIB_TOOLS_RUN_DATASET_H
