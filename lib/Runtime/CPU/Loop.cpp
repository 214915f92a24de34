// Repeats a loop's operations, each prepared once.

#include "Operation.h"

#include <algorithm>
#include <deque>

namespace ampc::runtime::cpu {
namespace {

class LoopOperation final : public Operation {
public:
  LoopOperation(const Loop &loop, PrimitiveCache &cache,
                const auto &prepareMember)
      : count(loop.count) {
    for (const Loop::Member &member : loop.body) {
      const LoopCursor &cursor = cursors.emplace_back(member);
      const auto *product = std::get_if<Matmul>(&cursor.command);
      operations.push_back(
          product ? prepareMatmul(*product, cache, member.steps[1] == 0)
                  : prepareMember(cursor));
      offsets.push_back(
          workspace.add(int64_t(operations.back()->workspaceBytes())));
    }
  }

  size_t workspaceBytes() const override { return workspace.bytes; }

  bool isParallel() const override {
    return std::ranges::any_of(operations, &Operation::isParallel);
  }

  void run(const Frame &frame) override {
    auto frameOf = [&](size_t i) {
      return Frame{frame.bases, frame.workspace + offsets[i], frame.team};
    };
    for (size_t i = 0; i < operations.size(); ++i)
      operations[i]->enterLoop(frameOf(i));
    for (int64_t iteration = 0; iteration < count; ++iteration) {
      for (size_t i = 0; i < operations.size(); ++i) {
        cursors[i].moveTo(iteration);
        operations[i]->run(frameOf(i));
      }
    }
  }

private:
  int64_t count;
  std::deque<LoopCursor> cursors;
  std::vector<std::unique_ptr<Operation>> operations;
  std::vector<int64_t> offsets;
  ScratchLayout workspace;
};

} // namespace

std::unique_ptr<Operation>
prepareLoop(const Loop &loop, PrimitiveCache &cache,
            const std::function<std::unique_ptr<Operation>(const LoopCursor &)>
                &prepareMember) {
  return std::make_unique<LoopOperation>(loop, cache, prepareMember);
}

} // namespace ampc::runtime::cpu
