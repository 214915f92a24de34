// What a profile says of each command: its name, its source and its work.

#include "ProgramBuilder.h"
#include "ampc/Analysis/Batches.h"
#include "ampc/Dialect/Origin.h"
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

/// Of `products` that each multiply queries by keys, or weights by values.
static int64_t flopsOf(const runtime::Attention &attention, int64_t keyProducts,
                       int64_t valueProducts) {
  int64_t pairs = attention.queries * attention.keys;
  if (attention.causal) {
    int64_t side = std::min(attention.queries, attention.keys);
    pairs = side * (side + 1) / 2 + (attention.queries - side) * side;
  }
  return 2 * attention.batch * attention.heads * pairs *
         (keyProducts * attention.keyWidth +
          valueProducts * attention.valueWidth);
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
  if (std::holds_alternative<runtime::Batch>(command))
    return describeLaunches(batchAt(op), symbols);
  Note note{.kind = "kernel",
            .name = op->getName().getStringRef().str(),
            .source = sourceOf(op->getLoc()),
            .bytes = bytesTouchedBy(op),
            .module = moduleOf(op->getLoc()).str()};
  if (const auto *copy = std::get_if<runtime::Copy>(&command)) {
    note.kind = "copy";
    note.bytes = 2 * copy->bytes;
  } else if (std::holds_alternative<runtime::Publish>(command)) {
    note.kind = "publish";
  } else if (std::holds_alternative<runtime::SumPhase>(command)) {
    note.kind = "sum";
  } else if (const auto *product = std::get_if<runtime::Matmul>(&command)) {
    note.kind = "matmul";
    note.flops = flopsOf(*product);
  } else if (const auto *shape = std::get_if<runtime::Convolution>(&command)) {
    note.kind = "convolution";
    note.flops = int64_t(2 * runtime::multiplyAddsOf(*shape));
  } else if (const auto *loop = std::get_if<runtime::Loop>(&command)) {
    note.kind = "loop";
    for (const runtime::Loop::Member &member : loop->body)
      if (const auto *each = std::get_if<runtime::Matmul>(&member.command))
        note.flops += loop->count * flopsOf(*each);
  } else if (const auto *forward = std::get_if<runtime::Attention>(&command)) {
    note.kind = "attention";
    note.flops = flopsOf(*forward, 1, 1);
  } else if (const auto *gradient =
                 std::get_if<runtime::AttentionGradient>(&command)) {
    // It computes the scores again, and four gradients.
    note.kind = "attention";
    note.flops = flopsOf(gradient->forward, 3, 2);
  }
  return note;
}

} // namespace ampc
