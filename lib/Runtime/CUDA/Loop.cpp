// Queues a loop's operations iteration after iteration, each prepared once.

#include "ampc/Runtime/Loop.h"
#include "Operation.h"

#include <deque>

namespace ampc::runtime::cuda {
namespace {

class LoopOperation final : public Operation {
public:
  LoopOperation(Card &card, const Program &program, const Loop &loop)
      : count(loop.count) {
    for (const Loop::Member &member : loop.body) {
      LoopCursor &cursor = cursors.emplace_back(member);
      cursor.moveToLeastAligned();
      operations.push_back(std::visit(
          [&](const auto &command) { return prepare(card, program, command); },
          cursor.command));
      scratchBytes =
          std::max(scratchBytes, operations.back()->workspaceBytes());
    }
  }

  size_t workspaceBytes() const override { return scratchBytes; }

  void queue(const Frame &frame) override {
    for (int64_t iteration = 0; iteration < count; ++iteration) {
      for (size_t i = 0; i < operations.size(); ++i) {
        cursors[i].moveTo(iteration);
        operations[i]->queue(frame);
      }
    }
  }

private:
  int64_t count;
  size_t scratchBytes = 0;
  std::deque<LoopCursor> cursors;
  std::vector<std::unique_ptr<Operation>> operations;
};

} // namespace

std::unique_ptr<Operation> prepare(Card &card, const Program &program,
                                   const Loop &loop) {
  return std::make_unique<LoopOperation>(card, program, loop);
}

} // namespace ampc::runtime::cuda
