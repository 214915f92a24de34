// Queues the commands of an entry one by one, with no CUDA graph. The entry's
// tensors move from run to run, and a graph's addresses are fixed.

#include "Operation.h"

namespace ampc::runtime::cuda {
namespace {

class DirectExecutable final : public Executable {
public:
  DirectExecutable(Card &card, const Program &program, const Entry &entry)
      : card(card) {
    for (const Command &command : entry.commands) {
      operations.push_back(std::visit(
          [&](const auto &known) { return prepare(card, program, known); },
          command));
      if (operations.back()->tableWords() > 0)
        throw Error("a batch of launches needs tensors that stay in place");
      scratchBytes =
          std::max(scratchBytes, operations.back()->workspaceBytes());
    }
  }

  size_t workspaceBytes() const override { return scratchBytes; }

  void run(std::span<std::byte *const> bases, std::byte *workspace) override {
    Context::Scope scope(card);
    for (const auto &operation : operations)
      operation->queue({bases, workspace, /*table=*/nullptr, card.stream});
  }

  std::vector<double> profile(std::span<std::byte *const>,
                              std::byte *) override {
    throw Error("only a whole step can be profiled");
  }

private:
  Card &card;
  size_t scratchBytes = 0;
  std::vector<std::unique_ptr<Operation>> operations;
};

} // namespace

std::unique_ptr<Executable>
createDirectExecutable(Card &card, const Program &program, const Entry &entry) {
  return std::make_unique<DirectExecutable>(card, program, entry);
}

} // namespace ampc::runtime::cuda
