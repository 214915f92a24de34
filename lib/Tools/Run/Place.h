// How far a run has come, and the options that decide its batches. Checkpoints
// hold this, so that a resumed run neither repeats nor skips an example.

#ifndef AMPC_LIB_TOOLS_RUN_PLACE_H
#define AMPC_LIB_TOOLS_RUN_PLACE_H

#include "Feed.h"

namespace ampc::run {

class Place {
public:
  /// The start of a new run.
  Place() = default;
  explicit Place(const storage::TensorFile &checkpoint);

  /// Adds `given`, a list as --sizes takes, to the saved sizes. It returns the
  /// list of them all.
  std::string chooseSizes(llvm::StringRef given);
  /// What is not given stays as saved. It returns the seed for `Feed`, and
  /// throws if the order would change within an epoch.
  std::optional<uint64_t> chooseOrder(std::optional<uint64_t> givenSeed,
                                      std::optional<bool> givenShuffles);
  /// Must come before the methods below.
  void enter(const Feed &feed);

  int64_t stepsDone() const { return steps; }
  int64_t epochsBegun() const { return epoch + (item > 0); }
  /// The count of steps when so many epochs are over.
  int64_t stepsAfter(int64_t epochs) const;
  std::span<const ampc_tensor> nextBatch(Feed &feed) const {
    return feed.batchAt(epoch, item);
  }
  void advance();
  /// The tensors borrow from this.
  void addTo(std::vector<ampc_named_tensor> &extras);

private:
  void skipShortBatch();

  int64_t steps = 0, epoch = 0;
  /// How many of the epoch's `items` have been taken. See `Feed`.
  int64_t item = 0;
  /// Zero if the checkpoint has only its count of steps.
  int64_t items = 0;
  int64_t itemsPerBatch = 1, seed = 0, shuffles = 1;
  /// By the names of their tensors.
  std::map<std::string, int64_t> sizes;
};

} // namespace ampc::run

#endif // AMPC_LIB_TOOLS_RUN_PLACE_H
