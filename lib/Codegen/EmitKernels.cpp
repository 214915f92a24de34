// Finds each kernel's machine code in this process or on disk, or else makes
// it.

#include "CPU/Host.h"
#include "CUDA/Layout.h"
#include "CUDA/PTX.h"
#include "Common/Lowered.h"
#include "DiskCache.h"
#include "ampc/Codegen/Codegen.h"
#include "ampc/Support/FatalErrors.h"

#include <mutex>

using namespace mlir;

namespace ampc {
using namespace codegen;

/// The cache key of each entry: all that its code depends on. A kernel's name
/// stands for its body, being a hash of that.
static SmallVector<std::string>
describeEntries(ModuleOp module, ArrayRef<Attribute> entries, Target target) {
  DenseMap<Attribute, LaunchSizes> sizes;
  if (target.isGPU())
    sizes = launchSizesOf(module);
  return llvm::map_to_vector(entries, [&](Attribute entry) {
    std::string key = target.isGPU() ? target.name() : describeHost();
    auto batch = dyn_cast<ArrayAttr>(entry);
    llvm::raw_string_ostream stream(key);
    stream << (batch ? " batch" : "");
    for (Attribute name : batch ? batch.getValue() : ArrayRef(entry)) {
      auto [rows, blockRows, rowMultiple, blockRowMultiple] =
          sizes.lookup(name);
      stream << ' ' << cast<FlatSymbolRefAttr>(name).getValue() << ' ' << rows
             << ' ' << blockRows << ' ' << rowMultiple << ' '
             << blockRowMultiple;
    }
    return key;
  });
}

/// Compiles each entry by itself, so that any program can use it.
static FailureOr<std::vector<MachineCode>> build(ModuleOp module,
                                                 ArrayRef<Attribute> entries,
                                                 ArrayRef<std::string> keys,
                                                 Target target) {
  module->setAttr(kMissing, ArrayAttr::get(module.getContext(), entries));
  auto passes = PassManager::on<ModuleOp>(module.getContext());
  // The verifier would go over the whole graph again after each pass.
  passes.enableVerifier(false);
  addKernelLowering(passes, target);
  if (failed(passes.run(module)))
    return failure();
  SmallVector<OwningOpRef<ModuleOp>> owned;
  SmallVector<ModuleOp> modules;
  auto code = module.lookupSymbol<ModuleOp>(kCode);
  SmallVector<Operation *> shared, functions;
  for (Operation &op : code)
    (isa<FunctionOpInterface>(op) ? functions : shared).push_back(&op);
  for (auto [function, key] : llvm::zip_equal(functions, keys)) {
    ModuleOp alone = modules.emplace_back(ModuleOp::create(function->getLoc()));
    owned.emplace_back(alone);
    for (Operation *global : shared)
      if (!SymbolTable::symbolKnownUseEmpty(global, function))
        alone.push_back(global->clone());
    function->moveBefore(alone.getBody(), alone.getBody()->end());
    // The kernels of all programs are linked into one process, so each needs a
    // unique symbol.
    if (!target.isGPU())
      SymbolTable::setSymbolName(function, "amp_" + digestOf(key));
  }
  return target.isGPU() ? compileForCUDA(modules, target)
                        : compileForHost(modules);
}

namespace {
/// Holds its kernels for as long as the process lasts.
class KernelCache {
public:
  LogicalResult fill(ModuleOp module, runtime::Program &program);

private:
  LogicalResult fillLocked(ModuleOp module, runtime::Program &program);
  LogicalResult add(StringRef key, const MachineCode &code, Target target,
                    Location loc);

  std::mutex mutex;
  llvm::StringMap<std::variant<runtime::CpuKernel, runtime::CudaKernel>> ready;
};
} // namespace

LogicalResult KernelCache::add(StringRef key, const MachineCode &code,
                               Target target, Location loc) {
  if (target.isGPU()) {
    ready[key] = toCudaKernel(code);
    return success();
  }
  FailureOr<runtime::CpuKernel> kernel = loadOnHost(code, loc);
  if (succeeded(kernel))
    ready[key] = *kernel;
  return kernel;
}

LogicalResult KernelCache::fill(ModuleOp module, runtime::Program &program) {
  LogicalResult result = failure();
  mutex.lock();
  runOrAbandon([&] { result = fillLocked(module, program); },
               [&] {
                 abandonHostLinker();
                 mutex.unlock();
               });
  mutex.unlock();
  return result;
}

LogicalResult KernelCache::fillLocked(ModuleOp module,
                                      runtime::Program &program) {
  SmallVector<Attribute> entries = listEntries(module), missing;
  SmallVector<std::string> keys =
                               describeEntries(module, entries, program.target),
                           missingKeys;
  DiskCache disk;
  for (auto [entry, key] : llvm::zip_equal(entries, keys)) {
    if (ready.contains(key)) {
      ++program.kernelCounts.inMemory;
    } else if (std::optional<MachineCode> code = disk.find(key)) {
      ++program.kernelCounts.onDisk;
      if (failed(add(key, *code, program.target, module.getLoc())))
        return failure();
    } else {
      missing.push_back(entry);
      missingKeys.push_back(key);
    }
  }

  program.kernelCounts.built = missing.size();
  if (!missing.empty()) {
    FailureOr<std::vector<MachineCode>> built =
        build(module, missing, missingKeys, program.target);
    if (failed(built))
      return failure();
    for (auto [key, code] : llvm::zip_equal(missingKeys, *built)) {
      if (failed(add(key, code, program.target, module.getLoc())))
        return failure();
      disk.store(key, code);
    }
    disk.prune();
  }

  for (const std::string &key : keys) {
    if (const auto *kernel = std::get_if<runtime::CpuKernel>(&ready[key]))
      program.cpuKernels.push_back(*kernel);
    else
      program.cudaKernels.push_back(std::get<runtime::CudaKernel>(ready[key]));
  }
  return success();
}

LogicalResult emitKernels(ModuleOp module, runtime::Program &program) {
  // Never destroyed: another thread may be compiling as the process exits.
  static auto *cache = new KernelCache;
  return cache->fill(module, program);
}

} // namespace ampc
