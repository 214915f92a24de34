// Sorts rows of integer keys, or selects their least few. The threads share out
// the rows.

#include "Operation.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace ampc::runtime::cpu {
namespace {

/// In a shorter row, comparing all pairs is faster than counting digits.
constexpr int64_t kShortRow = 48;
/// Selecting is faster than sorting if it keeps at most one key in this many.
constexpr int64_t kFewKept = 16;
/// Fewer keys take less time to sort than to hand to another thread.
constexpr int64_t kMinTaskKeys = 4096;

template <typename Key>
struct Item {
  Key key;
  int32_t position;

  bool operator<(const Item &other) const {
    return key < other.key || (key == other.key && position < other.position);
  }
};

/// A key's place is the number of keys that precede it. Counting those takes no
/// branch.
template <typename Key>
void sortByCounting(std::span<const Key> keys, std::span<int32_t> order) {
  std::array<int32_t, kShortRow> sorted;
  for (size_t i = 0; i < keys.size(); ++i) {
    int32_t place = 0;
    for (size_t j = 0; j < i; ++j)
      place += keys[j] <= keys[i];
    for (size_t j = i + 1; j < keys.size(); ++j)
      place += keys[j] < keys[i];
    sorted[place] = int32_t(i);
  }
  std::copy_n(sorted.begin(), order.size(), order.begin());
}

/// A radix sort from the lowest digit up, of the keys' distances from the
/// least. So small integers take few passes. `scratch` has two items for each
/// key.
template <typename Key>
void sortByDigits(std::span<const Key> keys, std::span<int32_t> order,
                  Item<Key> *scratch) {
  using Distance = std::make_unsigned_t<Key>;
  constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
  auto [least, greatest] = std::ranges::minmax(keys);
  int bits = std::bit_width(Distance(Distance(greatest) - Distance(least)));
  std::span<Item<Key>> from(scratch, keys.size()),
      to(scratch + keys.size(), keys.size());
  for (size_t i = 0; i < keys.size(); ++i)
    from[i] = {Key(Distance(keys[i]) - Distance(least)), int32_t(i)};
  for (int shift = 0; shift < bits; shift += kDigitBits) {
    auto digitOf = [shift](const Item<Key> &item) {
      return (Distance(item.key) >> shift) % kDigits;
    };
    std::array<int32_t, kDigits> next{};
    for (const Item<Key> &item : from)
      ++next[digitOf(item)];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
    for (const Item<Key> &item : from)
      to[next[digitOf(item)]++] = item;
    std::swap(from, to);
  }
  std::ranges::transform(from.first(order.size()), order.begin(),
                         &Item<Key>::position);
}

/// Collects candidates, and drops the worse half whenever there are twice as
/// many as it keeps. Most keys are then turned away by one comparison.
/// `scratch` has two items for each that is kept.
template <typename Key>
void selectLeast(std::span<const Key> keys, std::span<int32_t> order,
                 Item<Key> *scratch) {
  size_t kept = order.size(), count = 0;
  auto dropWorse = [&] {
    std::nth_element(scratch, scratch + kept - 1, scratch + count);
    count = kept;
    return scratch[kept - 1].key;
  };
  for (; count < kept; ++count)
    scratch[count] = {keys[count], int32_t(count)};
  Key worst = dropWorse();
  for (size_t i = kept; i < keys.size(); ++i) {
    // An equal key comes later, and so loses.
    if (keys[i] >= worst)
      continue;
    scratch[count++] = {keys[i], int32_t(i)};
    if (count == 2 * kept)
      worst = dropWorse();
  }
  dropWorse();
  std::sort(scratch, scratch + kept);
  std::ranges::transform(std::span(scratch, kept), order.begin(),
                         &Item<Key>::position);
}

template <typename Key>
class SortOperation final : public Operation {
public:
  SortOperation(const Sort &sort, int mostWorkers)
      : sort(sort), selects(sort.kept * kFewKept <= sort.length),
        rowsPerTask(ceilDiv(kMinTaskKeys, sort.length)),
        tasks(ceilDiv(sort.rows, rowsPerTask)),
        workers(int(std::min<int64_t>(mostWorkers, tasks))),
        scratchBytes(roundUp(2 * (selects ? sort.kept : sort.length) *
                                 int64_t(sizeof(Item<Key>)),
                             64)) {}

  size_t workspaceBytes() const override { return workers * scratchBytes; }
  bool isParallel() const override { return workers > 1; }

  void run(const Frame &frame) override {
    const auto *keys = reinterpret_cast<const Key *>(frame[sort.keys]);
    auto *order = reinterpret_cast<int32_t *>(frame[sort.order]);
    frame.team.forEachTask(tasks, workers, [&](int64_t task, int worker) {
      auto *scratch = reinterpret_cast<Item<Key> *>(frame.workspace +
                                                    worker * scratchBytes);
      int64_t end = std::min(sort.rows, (task + 1) * rowsPerTask);
      for (int64_t row = task * rowsPerTask; row < end; ++row)
        sortRow({keys + row * sort.length, size_t(sort.length)},
                {order + row * sort.kept, size_t(sort.kept)}, scratch);
    });
  }

private:
  void sortRow(std::span<const Key> keys, std::span<int32_t> order,
               Item<Key> *scratch) const {
    if (selects)
      selectLeast(keys, order, scratch);
    else if (sort.length <= kShortRow)
      sortByCounting(keys, order);
    else
      sortByDigits(keys, order, scratch);
  }

  const Sort &sort;
  bool selects;
  int64_t rowsPerTask, tasks;
  int workers;
  int64_t scratchBytes;
};

} // namespace

std::unique_ptr<Operation> prepareSort(const Sort &sort, int workers) {
  if (sort.keyType == AMPC_I64)
    return std::make_unique<SortOperation<int64_t>>(sort, workers);
  return std::make_unique<SortOperation<int32_t>>(sort, workers);
}

} // namespace ampc::runtime::cpu
