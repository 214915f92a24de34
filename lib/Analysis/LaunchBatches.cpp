#include "ampc/Analysis/LaunchBatches.h"
#include "ampc/Dialect/IR/Names.h"

using namespace mlir;
using namespace ampc;

SmallVector<LaunchOp> ampc::batchAt(Operation *op) {
  SmallVector<LaunchOp> batch;
  auto size = op->getAttrOfType<IntegerAttr>(names::kBatchSize);
  for (; size && size.getValue().sgt(int64_t(batch.size())) &&
         isa_and_present<LaunchOp>(op);
       op = op->getNextNode())
    batch.push_back(cast<LaunchOp>(op));
  return batch;
}

LoopOp ampc::loopBeside(Operation *op) {
  if (!isa<LoopOp>(op) || !op->hasAttr(names::kBatchSize))
    return {};
  return dyn_cast_if_present<LoopOp>(op->getNextNode());
}

ArrayAttr ampc::kernelsOf(ArrayRef<LaunchOp> batch) {
  SmallVector<FlatSymbolRefAttr> kernels = llvm::map_to_vector(
      batch, [](LaunchOp launch) { return launch.getKernelAttr(); });
  std::ranges::sort(kernels, {}, &FlatSymbolRefAttr::getValue);
  return ArrayAttr::get(
      kernels.front().getContext(),
      SmallVector<Attribute>(kernels.begin(), llvm::unique(kernels)));
}

SmallVector<Attribute> ampc::listEntries(ModuleOp module) {
  SetVector<Attribute> batches;
  DenseSet<Operation *> batched;
  DenseMap<Attribute, bool> runsAlone;
  module.walk([&](LaunchOp launch) {
    if (SmallVector<LaunchOp> batch = batchAt(launch); !batch.empty()) {
      batches.insert(kernelsOf(batch));
      batched.insert_range(batch);
    }
    runsAlone[launch.getKernelAttr()] |= !batched.contains(launch);
  });

  SmallVector<Attribute> entries;
  for (KernelOp kernel : module.getOps<KernelOp>())
    if (auto name = FlatSymbolRefAttr::get(kernel.getSymNameAttr());
        runsAlone.lookup_or(name, true))
      entries.push_back(name);
  llvm::append_range(entries, batches);
  return entries;
}
