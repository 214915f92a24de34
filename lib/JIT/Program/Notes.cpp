// What a profile says of each command: its name, its source and its work.

#include "ProgramBuilder.h"
#include "ampc/Analysis/LaunchBatches.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/IR/Origin.h"
#include "ampc/Runtime/Convolution.h"

using namespace mlir;
using ampc::runtime::Note;

namespace ampc {

/// A view that repeats elements does not make more of them to read.
static int64_t storedBytes(Value tensor) {
  auto view = tensor.getDefiningOp<StridedOp>();
  if (!view)
    return bytesOf(tensor);
  int64_t bytes = bytesOf(view.getSource()) / sizeOf(view.getSource());
  for (auto [size, stride] : llvm::zip(shapeOf(tensor), view.getStrides()))
    bytes *= stride == 0 ? 1 : size;
  return bytes;
}

static int64_t bytesTouchedBy(Operation *op) {
  int64_t bytes = 0;
  for (Value tensor : llvm::concat<Value>(op->getOperands(), op->getResults()))
    bytes += storedBytes(tensor);
  return bytes;
}

/// A gather, a scatter or a slice touches only a part of its buffer: at most an
/// element for each access at each point.
static int64_t bytesTouchedBy(LaunchOp launch, KernelOp kernel) {
  auto points = int64_t(launch.getRows() * launch.getColumns());
  int64_t bytes = 0;
  for (auto [tensor, buffer] :
       llvm::zip(llvm::concat<Value>(launch.getInputs(), launch.getOutputs()),
                 kernel.getRegion().getArguments())) {
    int64_t size = sizeOf(tensor);
    bytes +=
        std::min(size, points * buffer.getNumUses()) * (bytesOf(tensor) / size);
  }
  return bytes;
}

static int64_t flopsOf(const runtime::Matmul &product) {
  return 2 * product.batch * product.m * product.n * product.k;
}

/// The pairs of a query and a key that the positions alone do not hide.
static int64_t visiblePairsOf(const runtime::Attention &attention) {
  int64_t back = attention.lookback.value_or(attention.queries);
  int64_t ahead =
      attention.causal ? 0 : attention.lookahead.value_or(attention.keys);
  int64_t pairs = 0;
  for (int64_t query = 0; query < attention.queries; ++query)
    pairs += std::max<int64_t>(std::min(query + ahead + 1, attention.keys) -
                                   std::max<int64_t>(query - back, 0),
                               0);
  return attention.batch * attention.heads * pairs;
}

/// Its products each multiply queries by keys, or weights by values.
static void describeAttention(Note &note, const runtime::Attention &attention,
                              bool isForCudnn, int64_t keyProducts,
                              int64_t valueProducts) {
  int64_t pairs = visiblePairsOf(attention);
  note.kind = "attention";
  note.flops =
      2 * pairs *
      (keyProducts * attention.keyWidth + valueProducts * attention.valueWidth);
  // A 16-bit mask is written whole, and cuDNN reads what is visible.
  if (isForCudnn && attention.dropout > 0)
    note.bytes += 2 * (pairs + attention.batch * attention.heads *
                                   attention.queries * attention.keys);
}

static int64_t bytesTouchedInIteration(LoopOp loop, SymbolTable &symbols) {
  int64_t bytes = 0;
  for (Operation &op : *loop.getBody()) {
    if (auto launch = dyn_cast<LaunchOp>(op))
      bytes +=
          bytesTouchedBy(launch, symbols.lookup<KernelOp>(launch.getKernel()));
    else if (isa<MatmulOp, AddProductOp>(op))
      bytes += bytesTouchedBy(&op);
  }
  return bytes;
}

static void addLoop(Note &note, const runtime::Loop &loop, LoopOp op,
                    SymbolTable &symbols) {
  note.kind = "loop";
  note.bytes += loop.count * bytesTouchedInIteration(op, symbols);
  for (const runtime::Loop::Member &member : loop.body)
    if (const auto *product = std::get_if<runtime::Matmul>(&member.command))
      note.flops += loop.count * flopsOf(*product);
}

/// A batch takes its name and source from its largest launch.
static Note describeLaunches(ArrayRef<LaunchOp> launches,
                             SymbolTable &symbols) {
  Note note{.kind = "kernel", .name = {}, .source = {}};
  int64_t most = -1;
  for (LaunchOp launch : launches) {
    int64_t bytes =
        bytesTouchedBy(launch, symbols.lookup<KernelOp>(launch.getKernel()));
    note.bytes += bytes;
    if (bytes > most) {
      most = bytes;
      note.name = launch.getKernel();
      note.source = sourceOf(launch.getLoc());
      note.module = moduleOf(launch.getLoc());
      note.isRecomputed = launch->hasAttr(names::kRecomputed);
    }
  }
  if (launches.size() > 1)
    note.name += " and " + std::to_string(launches.size() - 1) + " more";
  return note;
}

Note describeCommand(const runtime::Command &command, Operation *op,
                     SymbolTable &symbols) {
  if (std::holds_alternative<runtime::Launch>(command))
    return describeLaunches(cast<LaunchOp>(op), symbols);
  if (std::holds_alternative<runtime::LaunchBatch>(command))
    return describeLaunches(batchAt(op), symbols);
  Note note{.kind = "kernel",
            .name = op->getName().getStringRef().str(),
            .source = sourceOf(op->getLoc()),
            .bytes = isa<LoopOp>(op) ? 0 : bytesTouchedBy(op),
            .module = moduleOf(op->getLoc()).str(),
            .isRecomputed = op->hasAttr(names::kRecomputed)};
  if (const auto *copy = std::get_if<runtime::Copy>(&command)) {
    note.kind = "copy";
    note.bytes = 2 * copy->bytes;
  } else if (std::holds_alternative<runtime::Publish>(command)) {
    note.kind = "publish";
  } else if (std::holds_alternative<runtime::SumPhase>(command)) {
    note.kind = "sum";
  } else if (std::holds_alternative<runtime::ExchangePhase>(command)) {
    note.kind = "exchange";
  } else if (const auto *product = std::get_if<runtime::Matmul>(&command)) {
    note.kind = "matmul";
    note.flops = flopsOf(*product);
  } else if (const auto *fp8 = std::get_if<runtime::ScaledMatmul>(&command)) {
    note.kind = "matmul";
    note.flops = 2 * fp8->m * fp8->n * fp8->k;
  } else if (const auto *shape = std::get_if<runtime::Convolution>(&command)) {
    note.kind = "convolution";
    note.flops = int64_t(2 * runtime::multiplyAddsOf(*shape));
  } else if (const auto *loop = std::get_if<runtime::Loop>(&command)) {
    addLoop(note, *loop, cast<LoopOp>(op), symbols);
  } else if (const auto *pair = std::get_if<runtime::LoopPair>(&command)) {
    addLoop(note, pair->loops[0], cast<LoopOp>(op), symbols);
    addLoop(note, pair->loops[1], loopBeside(op), symbols);
  } else if (const auto *forward = std::get_if<runtime::Attention>(&command)) {
    describeAttention(note, *forward, cast<FlashAttentionOp>(op).isForCudnn(),
                      1, 1);
  } else if (const auto *gradient =
                 std::get_if<runtime::AttentionGradient>(&command)) {
    // It computes the scores again, and four gradients.
    describeAttention(note, gradient->forward,
                      cast<FlashAttentionGradOp>(op).isForCudnn(), 3, 2);
  }
  return note;
}

} // namespace ampc
