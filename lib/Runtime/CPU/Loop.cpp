// Repeats a loop's operations, each prepared once.

#include "Library/PrimitiveCache.h"
#include "Operation.h"

#include <algorithm>
#include <deque>

namespace ampc::runtime::cpu {
namespace {

class LoopOperation final : public Operation {
public:
  LoopOperation(const Loop &loop, PrimitiveCache &cache,
                const MemberPreparer &prepareMember)
      : count(loop.count) {
    for (const Loop::Member &member : loop.body) {
      const LoopCursor &cursor = cursors.emplace_back(member);
      const auto *product = std::get_if<Matmul>(&cursor.command);
      operations.push_back(
          product ? prepareMatmul(*product, cache,
                                  loop.keepsRhs && member.steps[1] == 0)
                  : prepareMember(cursor));
      // Operations that keep nothing take turns in one workspace.
      auto bytes = int64_t(operations.back()->workspaceBytes());
      offsets.push_back(loop.keepsRhs ? workspace.add(bytes) : 0);
      workspace.bytes = std::max(workspace.bytes, bytes);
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

/// Each loop takes half of the threads. So an iteration's work is cut into
/// fewer pieces, and fewer threads wait for one another after each command.
class LoopPairOperation final : public Operation {
public:
  LoopPairOperation(const LoopPair &pair, int workers,
                    const MemberPreparer &prepareMember)
      : caches{PrimitiveCache(int(ceilDiv(workers, 2))),
               PrimitiveCache(std::max(workers / 2, 1))},
        loops{{pair.loops[0], caches[0], prepareMember},
              {pair.loops[1], caches[1], prepareMember}} {}

  size_t workspaceBytes() const override {
    return loops[0].workspaceBytes() + loops[1].workspaceBytes();
  }

  bool isParallel() const override { return true; }

  void run(const Frame &frame) override {
    frame.team.split([&](int side, Team &half) {
      loops[side].run({frame.bases,
                       frame.workspace + side * loops[0].workspaceBytes(),
                       half});
    });
  }

private:
  /// Both halves number their workers from zero, so they share no primitive.
  PrimitiveCache caches[2];
  LoopOperation loops[2];
};

} // namespace

std::unique_ptr<Operation> prepareLoop(const Loop &loop, PrimitiveCache &cache,
                                       const MemberPreparer &prepareMember) {
  return std::make_unique<LoopOperation>(loop, cache, prepareMember);
}

std::unique_ptr<Operation>
prepareLoopPair(const LoopPair &pair, int workers,
                const MemberPreparer &prepareMember) {
  return std::make_unique<LoopPairOperation>(pair, workers, prepareMember);
}

} // namespace ampc::runtime::cpu
