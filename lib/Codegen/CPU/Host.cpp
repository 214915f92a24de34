#include "CPU/Host.h"

#include "Common/Lowered.h"
#include "llvm/ExecutionEngine/Orc/LLJIT.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/TargetParser/Host.h"

#include <set>

using namespace mlir;

namespace ampc::codegen {

static const llvm::StringMap<bool> &hostFeatures() {
  static const llvm::StringMap<bool> features = llvm::sys::getHostCPUFeatures();
  return features;
}

bool hostHas(StringRef feature) { return hostFeatures().lookup(feature); }

const std::string &describeHost() {
  static const std::string description = [] {
    std::set<StringRef> present;
    for (const auto &[feature, isPresent] : hostFeatures())
      if (isPresent)
        present.insert(feature);
    return llvm::sys::getHostCPUName().str() + " " + llvm::join(present, ",");
  }();
  return description;
}

static LogicalResult report(Location loc, llvm::Error error) {
  return emitError(loc) << "cannot load kernels for this CPU: "
                        << llvm::toString(std::move(error));
}

namespace {
struct Linker {
  llvm::Error start() {
    llvm::InitializeNativeTarget();
    llvm::InitializeNativeTargetAsmPrinter();
    auto host = llvm::orc::JITTargetMachineBuilder::detectHost();
    if (!host)
      return host.takeError();
    host->setRelocationModel(llvm::Reloc::PIC_);
    host->setCodeModel(llvm::CodeModel::Small);
    // The default level takes a fifth longer, for kernels that are no faster.
    host->setCodeGenOptLevel(llvm::CodeGenOptLevel::Less);
    machines = *host;
    return llvm::orc::LLJITBuilder()
        .setJITTargetMachineBuilder(*host)
        .setPlatformSetUp(llvm::orc::setUpInactivePlatform)
        .create()
        .moveInto(jit);
  }

  std::optional<llvm::orc::JITTargetMachineBuilder> machines;
  std::unique_ptr<llvm::orc::LLJIT> jit;
};
} // namespace

// Never destroyed: another thread may be in a kernel as the process exits.
static Linker *currentLinker = nullptr;

/// Null after an error.
static Linker *getLinker(Location loc) {
  if (!currentLinker)
    currentLinker = new Linker;
  if (!currentLinker->jit)
    if (llvm::Error error = currentLinker->start())
      std::ignore = report(loc, std::move(error));
  return currentLinker->jit ? currentLinker : nullptr;
}

void abandonHostLinker() { currentLinker = nullptr; }

FailureOr<std::vector<MachineCode>> compileForHost(ArrayRef<ModuleOp> modules) {
  Location loc = modules.front()->getLoc();
  Linker *linker = getLinker(loc);
  if (!linker)
    return failure();
  auto makeMachine = [&] {
    std::unique_ptr<llvm::TargetMachine> machine;
    if (llvm::Error error =
            linker->machines->createTargetMachine().moveInto(machine))
      std::ignore = report(loc, std::move(error));
    return machine;
  };
  FailureOr<std::vector<std::string>> objects =
      compile(modules, makeMachine, llvm::CodeGenFileType::ObjectFile);
  if (failed(objects))
    return failure();
  std::vector<MachineCode> compiled;
  for (auto [code, object] : llvm::zip_equal(modules, *objects)) {
    Operation &function = ModuleOp(code).getBody()->back();
    compiled.push_back(
        {SymbolTable::getSymbolName(&function).str(),
         {function.hasAttr(kSplitsRows), function.hasAttr(kSplitsColumns)},
         std::move(object)});
  }
  return compiled;
}

FailureOr<runtime::CpuKernel> loadOnHost(const MachineCode &code,
                                         Location loc) {
  Linker *linker = getLinker(loc);
  if (!linker)
    return failure();
  if (llvm::Error error = linker->jit->addObjectFile(
          llvm::MemoryBuffer::getMemBufferCopy(code.text)))
    return report(loc, std::move(error));
  llvm::Expected<llvm::orc::ExecutorAddr> address =
      linker->jit->lookup(code.symbol);
  if (!address)
    return report(loc, address.takeError());
  return runtime::CpuKernel{
      .run = address->toPtr<decltype(runtime::CpuKernel::run)>(),
      .splitsRows = code.facts.at(0) != 0,
      .splitsColumns = code.facts.at(1) != 0};
}

} // namespace ampc::codegen
