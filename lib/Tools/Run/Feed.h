// Cuts the inputs' arrays into the batches that a program takes.

#ifndef AMPC_LIB_TOOLS_RUN_FEED_H
#define AMPC_LIB_TOOLS_RUN_FEED_H

#include "Dataset.h"

namespace ampc::run {

class Feed {
public:
  /// There is an array for each input. Without a seed, examples come in the
  /// arrays' order.
  Feed(std::span<const ampc_slot> inputs, std::vector<Array> arrays,
       std::optional<uint64_t> seed);

  int64_t itemCount() const { return items; }
  int64_t batchSize() const { return itemsPerBatch; }
  /// The batch that starts so many items into the epoch, in host memory that
  /// lasts until the next call.
  std::span<const ampc_tensor> batchAt(int64_t epoch, int64_t item);
  /// The values that a data file gives in place of the state's, and that so
  /// belong in the next state.
  std::vector<ampc_named_tensor>
  inputsReplacing(const storage::TensorFile &state) const;

private:
  struct Source {
    std::string input;
    std::vector<int64_t> shape;
    Array array;
    /// Zero if every batch has the whole array.
    size_t elementsPerItem = 0;
    std::vector<std::byte> batch{};
  };

  void countItems(std::span<const ampc_slot> inputs);
  void orderItems(int64_t epoch);

  std::vector<Source> sources;
  std::vector<ampc_tensor> tensors;
  /// An item is an example, or a whole batch if the arrays are stacks of those.
  int64_t items = 1, itemsPerBatch = 1;
  std::optional<uint64_t> seed;
  std::vector<int64_t> order;
  int64_t orderedEpoch = -1;
};

} // namespace ampc::run

#endif // AMPC_LIB_TOOLS_RUN_FEED_H
