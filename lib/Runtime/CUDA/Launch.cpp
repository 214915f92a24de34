// Launches of generated kernels, alone and in batches.

#include "Operation.h"

#include <algorithm>
#include <bit>

namespace ampc::runtime::cuda {
namespace {

/// A kernel, loaded on a card.
class KernelOperation : public Operation {
protected:
  KernelOperation(Card &card, const Program &program, uint32_t number)
      : kernel(program.cudaKernels.at(number)), module(card.getModule(kernel)) {
    driver().cuModuleGetFunction(&function, module.get(), kernel.name.c_str());
  }

  void start(std::array<uint32_t, 2> grid, std::vector<uint64_t> values,
             CUstream stream) const {
    std::vector<void *> parameters;
    parameters.reserve(values.size());
    for (uint64_t &value : values)
      parameters.push_back(&value);
    driver().cuLaunchKernel(function, grid[0], grid[1], 1U, kernel.threads[0],
                            kernel.threads[1], 1U, /*sharedMemBytes=*/0U,
                            stream, parameters.data(), /*extra=*/nullptr);
  }

  const CudaKernel &kernel;

private:
  std::shared_ptr<CUmod_st> module;
  CUfunction function = nullptr;
};

class LaunchOperation final : public KernelOperation {
public:
  LaunchOperation(Card &card, const Program &program, const Launch &launch)
      : KernelOperation(card, program, launch.kernel), launch(launch) {}

  void queue(const Frame &frame) override {
    std::vector<uint64_t> values;
    values.reserve(launch.arguments.size() + launch.scalars.size() + 3);
    for (Address argument : launch.arguments)
      values.push_back(onDevice(frame[argument]));
    values.insert(values.end(), launch.scalars.begin(), launch.scalars.end());
    for (int64_t size : {launch.rows, launch.columns, launch.blockRows})
      values.push_back(size);
    start(kernel.grid(launch), std::move(values), frame.stream);
  }

private:
  const Launch &launch;
};

class BatchOperation final : public KernelOperation {
public:
  BatchOperation(Card &card, const Program &program, const LaunchBatch &batch)
      : KernelOperation(card, program, batch.kernel), launches(batch.launches) {
    for (const Launch &launch : launches) {
      auto [x, y] = gridOf(launch);
      firstBlocks.push_back(firstBlocks.back() + x * y);
      recordWords = std::max(recordWords, size_t(BatchField::Pointers) +
                                              launch.arguments.size() +
                                              launch.scalars.size());
    }
  }

  size_t tableWords() const override { return launches.size() * recordWords; }

  std::vector<uint64_t> table(const Frame &frame) const override {
    using enum BatchField;
    std::vector<uint64_t> words(tableWords());
    for (size_t i = 0; i < launches.size(); ++i) {
      const Launch &launch = launches[i];
      auto word = [&](BatchField field) {
        return &words[i * recordWords + size_t(field)];
      };
      *word(FirstBlock) = firstBlocks[i];
      *word(Member) = launch.kernel;
      *word(GridX) = gridOf(launch)[0];
      *word(GridY) = gridOf(launch)[1];
      *word(Rows) = launch.rows;
      *word(Columns) = launch.columns;
      *word(BlockRows) = launch.blockRows;
      std::ranges::transform(launch.arguments, word(Pointers),
                             [&](Address at) { return onDevice(frame[at]); });
      std::ranges::copy(launch.scalars,
                        word(Pointers) + launch.arguments.size());
    }
    return words;
  }

  void queue(const Frame &frame) override {
    start({firstBlocks.back(), 1},
          {onDevice(frame.table), launches.size(), recordWords,
           uint64_t(std::bit_width(launches.size()))},
          frame.stream);
  }

private:
  std::array<uint32_t, 2> gridOf(const Launch &launch) const {
    return kernel.members.at(launch.kernel).grid(launch);
  }

  const std::vector<Launch> &launches;
  /// The first block of each launch, and then the total number of blocks.
  std::vector<uint32_t> firstBlocks{0};
  size_t recordWords = 0;
};

} // namespace

std::unique_ptr<Operation> prepare(Card &card, const Program &program,
                                   const Launch &launch) {
  return std::make_unique<LaunchOperation>(card, program, launch);
}

std::unique_ptr<Operation> prepare(Card &card, const Program &program,
                                   const LaunchBatch &batch) {
  return std::make_unique<BatchOperation>(card, program, batch);
}

} // namespace ampc::runtime::cuda
