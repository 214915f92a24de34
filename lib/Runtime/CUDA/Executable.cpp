// Replays the commands of one entry as a CUDA graph, or as one for each stretch
// between sums over the ranks.
//
// A graph's addresses are fixed, but each call's batch lies elsewhere. So
// inputs are copied to the front of the workspace before the graph, and the
// copies to outputs are queued after it.

#include "Graph.h"
#include "Library/Gemm.h"
#include "Operation.h"

#include <algorithm>
#include <numeric>

namespace ampc::runtime::cuda {
namespace {

class CudaExecutable final : public Executable {
public:
  CudaExecutable(Card &card, const Program &program, const Entry &entry);

  size_t workspaceBytes() const override { return inputBytes + scratchBytes; }
  void run(std::span<std::byte *const> bases, std::byte *workspace) override;
  std::vector<double> profile(std::span<std::byte *const> bases,
                              std::byte *workspace) override;
  std::byte *copyOfInput(size_t input) const override {
    return staged.at(1 + input);
  }

private:
  struct Input {
    size_t offset, bytes;
  };
  struct Prepared {
    std::unique_ptr<Operation> operation;
    size_t tableOffset;
  };

  /// Operations from `begin` to below `end`.
  struct Stretch {
    size_t begin, end;
    bool isGraph;
    /// Empty until it is captured with the memory of the latest run.
    Owned<CUgraphExec> graph{};
  };

  bool isOutput(uint32_t base) const {
    return base > inputs.size() && base < firstState;
  }
  bool hasMoved(std::span<std::byte *const> bases, std::byte *workspace) const;
  void stage(std::span<std::byte *const> bases, std::byte *workspace);
  void writeTables();
  Frame getFrame(const Prepared &prepared, CUstream stream) const;
  void queue(size_t begin, size_t end, CUstream stream) const;

  Card &card;
  std::vector<Input> inputs;
  /// The bases from 1 up to this one are the inputs and the outputs.
  size_t firstState = 1;
  size_t inputBytes = 0, scratchBytes = 0, tableBytes = 0;
  std::vector<Prepared> operations;
  std::vector<Stretch> stretches;
  Owned<std::byte *> tables;

  /// The memory of the latest run, with the copies of its inputs.
  std::vector<std::byte *> staged;
  std::byte *stagedWorkspace = nullptr;
  /// Whether the launch batches' tables hold the addresses in `staged`.
  bool hasTables = false;
};

} // namespace

CudaExecutable::CudaExecutable(Card &card, const Program &program,
                               const Entry &entry)
    : card(card) {
  for (const Slot &slot : program.slots) {
    firstState += slot.role == AMPC_ROLE_INPUT || slot.role == AMPC_ROLE_OUTPUT;
    if (slot.role != AMPC_ROLE_INPUT)
      continue;
    size_t bytes = std::accumulate(slot.shape.begin(), slot.shape.end(),
                                   byteWidth(slot.type), std::multiplies());
    inputs.push_back({inputBytes, bytes});
    inputBytes += roundUp(bytes, kArenaAlignment);
  }

  for (const Command &command : entry.commands) {
    std::unique_ptr<Operation> operation = std::visit(
        [&](const auto &known) { return prepare(card, program, known); },
        command);
    scratchBytes = std::max(scratchBytes, operation->workspaceBytes());
    size_t bytes = operation->tableWords() * sizeof(uint64_t);
    operations.push_back({std::move(operation), tableBytes});
    tableBytes += roundUp(bytes, kOperandAlignment);
    const auto *copy = std::get_if<Copy>(&command);
    bool isGraph = copy ? !isOutput(copy->to.base)
                        : !std::holds_alternative<SumPhase>(command) &&
                              !std::holds_alternative<ExchangePhase>(command);
    if (stretches.empty() || stretches.back().isGraph != isGraph)
      stretches.push_back({operations.size() - 1, 0, isGraph});
    stretches.back().end = operations.size();
  }
  if (tableBytes > 0)
    tables = card.allocate(tableBytes);
}

bool CudaExecutable::hasMoved(std::span<std::byte *const> bases,
                              std::byte *workspace) const {
  return staged.empty() || workspace != stagedWorkspace ||
         bases[0] != staged[0] ||
         !std::ranges::equal(bases.subspan(firstState),
                             std::span(staged).subspan(firstState));
}

void CudaExecutable::stage(std::span<std::byte *const> bases,
                           std::byte *workspace) {
  if (hasMoved(bases, workspace)) {
    hasTables = false;
    for (Stretch &stretch : stretches)
      stretch.graph.reset();
  }
  staged.assign(bases.begin(), bases.end());
  stagedWorkspace = workspace;
  for (size_t i = 0; i < inputs.size(); ++i) {
    staged[1 + i] = workspace + inputs[i].offset;
    driver().cuMemcpyAsync(onDevice(staged[1 + i]), onDevice(bases[1 + i]),
                           inputs[i].bytes, card.stream);
  }
  if (tables && !hasTables)
    writeTables();
  hasTables = true;
}

void CudaExecutable::writeTables() {
  std::vector<uint64_t> words(tableBytes / sizeof(uint64_t));
  for (const Prepared &prepared : operations)
    std::ranges::copy(prepared.operation->table(getFrame(prepared, nullptr)),
                      std::span(words)
                          .subspan(prepared.tableOffset / sizeof(uint64_t))
                          .begin());
  card.upload(tables.get(), words.data(), tableBytes);
}

Frame CudaExecutable::getFrame(const Prepared &prepared,
                               CUstream stream) const {
  return {.bases = staged,
          .workspace = stagedWorkspace + inputBytes,
          .table = tables.get() + prepared.tableOffset,
          .stream = stream};
}

void CudaExecutable::queue(size_t begin, size_t end, CUstream stream) const {
  for (size_t i = begin; i < end; ++i)
    operations[i].operation->queue(getFrame(operations[i], stream));
}

void CudaExecutable::run(std::span<std::byte *const> bases,
                         std::byte *workspace) {
  Context::Scope scope(card);
  stage(bases, workspace);
  for (Stretch &stretch : stretches) {
    if (stretch.isGraph && !stretch.graph)
      stretch.graph = captureGraph(card, [&] {
        queue(stretch.begin, stretch.end, card.capturing.get());
      });
    if (stretch.graph)
      driver().cuGraphLaunch(stretch.graph.get(), card.stream);
    else
      queue(stretch.begin, stretch.end, card.stream);
  }
}

/// The commands are timed within a graph, so that the times leave out the
/// host's cost of launching each.
std::vector<double> CudaExecutable::profile(std::span<std::byte *const> bases,
                                            std::byte *workspace) {
  Context::Scope scope(card);
  stage(bases, workspace);
  std::vector<Owned<CUevent>> events(operations.size() + 1);
  for (Owned<CUevent> &event : events)
    event = card.createEvent(CU_EVENT_DEFAULT);
  auto queueTimed = [&](const Stretch &stretch, CUstream stream,
                        CUevent_record_flags flags) {
    if (stretch.begin == 0)
      driver().cuEventRecordWithFlags(events[0].get(), stream, flags);
    for (size_t i = stretch.begin; i < stretch.end; ++i) {
      queue(i, i + 1, stream);
      driver().cuEventRecordWithFlags(events[i + 1].get(), stream, flags);
    }
  };
  std::vector<Owned<CUgraphExec>> graphs;
  for (const Stretch &stretch : stretches) {
    Owned<CUgraphExec> &graph = graphs.emplace_back();
    if (stretch.isGraph)
      graph = captureGraph(card, [&] {
        queueTimed(stretch, card.capturing.get(), CU_EVENT_RECORD_EXTERNAL);
      });
    if (graph)
      driver().cuGraphLaunch(graph.get(), card.stream);
    else
      queueTimed(stretch, card.stream, CU_EVENT_RECORD_DEFAULT);
  }
  driver().cuStreamSynchronize(card.stream);

  std::vector<double> seconds(operations.size());
  for (size_t i = 0; i < seconds.size(); ++i) {
    float milliseconds = 0;
    driver().elapsedTime(&milliseconds, events[i].get(), events[i + 1].get());
    seconds[i] = milliseconds * 1e-3;
  }
  return seconds;
}

std::unique_ptr<Executable> createExecutable(Card &card, const Program &program,
                                             const Entry &entry) {
  return std::make_unique<CudaExecutable>(card, program, entry);
}

} // namespace ampc::runtime::cuda
