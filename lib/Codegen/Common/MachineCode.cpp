#include "Common/MachineCode.h"

#include "ampc/Support/FatalErrors.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/Analysis/TargetTransformInfo.h"
#include "llvm/IR/DiagnosticInfo.h"
#include "llvm/IR/DiagnosticPrinter.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/Threading.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/Transforms/InstCombine/InstCombine.h"
#include "llvm/Transforms/Scalar.h"

#include <atomic>

using namespace mlir;

namespace ampc::codegen {

/// Appends an error to a string. LLVM's own handler would end the process.
static void recordError(const llvm::DiagnosticInfo *info, void *errors) {
  if (info->getSeverity() != llvm::DS_Error)
    return;
  llvm::raw_string_ostream stream(*static_cast<std::string *>(errors));
  llvm::DiagnosticPrinterRawOStream printer(stream);
  info->print(printer);
}

/// The schedules have already vectorised and hoisted, so a clean-up is enough.
static void addOptimizations(llvm::legacy::PassManager &passes,
                             llvm::TargetMachine &machine) {
  passes.add(llvm::createTargetTransformInfoWrapperPass(
      machine.getTargetIRAnalysis()));
  passes.add(llvm::createEarlyCSEPass());
  passes.add(llvm::createInstructionCombiningPass());
  passes.add(llvm::createCFGSimplificationPass());
  // On a GPU, what is hoisted costs more in registers than it saves.
  if (!machine.getTargetTriple().isNVPTX())
    passes.add(llvm::createLICMPass());
}

namespace {
/// One module in LLVM's IR. It has a context of its own, so any thread may
/// compile it.
struct Job {
  void compile(llvm::TargetMachine &machine, llvm::CodeGenFileType type) {
    module->setTargetTriple(machine.getTargetTriple());
    module->setDataLayout(machine.createDataLayout());
    llvm::raw_svector_ostream stream(output);
    llvm::legacy::PassManager passes;
    addOptimizations(passes, machine);
    if (machine.addPassesToEmitFile(passes, stream, nullptr, type))
      errors = "the target cannot write this kind of file";
    else
      passes.run(*module);
  }

  std::string errors;
  SmallString<0> output;
  std::unique_ptr<llvm::LLVMContext> context =
      std::make_unique<llvm::LLVMContext>();
  std::unique_ptr<llvm::Module> module;
};
} // namespace

FailureOr<std::vector<std::string>> compile(ArrayRef<ModuleOp> modules,
                                            MakeMachine makeMachine,
                                            llvm::CodeGenFileType type) {
  // Beyond this, the serial passes before it take most of the time.
  constexpr size_t kMostWorkers = 8;
  std::vector<Job> jobs(modules.size());
  for (auto [code, job] : llvm::zip_equal(modules, jobs)) {
    job.context->setDiscardValueNames(true);
    job.context->setDiagnosticHandlerCallBack(recordError, &job.errors);
    job.module = translateModuleToLLVMIR(ModuleOp(code), *job.context);
    if (!job.module)
      return failure();
  }
  std::vector<std::unique_ptr<llvm::TargetMachine>> machines(std::clamp<size_t>(
      jobs.size(), 1,
      std::min<size_t>(llvm::hardware_concurrency().compute_thread_count(),
                       kMostWorkers)));
  for (std::unique_ptr<llvm::TargetMachine> &machine : machines) {
    machine = makeMachine();
    if (!machine)
      return failure();
  }

  std::atomic<size_t> next = 0;
  runInParallel(machines.size(), [&](size_t worker) {
    for (size_t index = next++; index < jobs.size(); index = next++) {
      jobs[index].compile(*machines[worker], type);
      jobs[index].module.reset();
      jobs[index].context.reset();
    }
  });

  std::vector<std::string> texts;
  for (auto [code, job] : llvm::zip_equal(modules, jobs)) {
    if (!job.errors.empty())
      return emitError(code->getLoc())
             << "LLVM cannot compile a kernel: " << job.errors;
    texts.emplace_back(job.output);
  }
  return texts;
}

} // namespace ampc::codegen
