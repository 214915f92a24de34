#include "CUDA/PTX.h"

#include "Common/Lowered.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"

using namespace mlir;

namespace ampc::codegen {

static const llvm::Target *findNVPTX(const llvm::Triple &triple) {
  LLVMInitializeNVPTXTargetInfo();
  LLVMInitializeNVPTXTarget();
  LLVMInitializeNVPTXTargetMC();
  LLVMInitializeNVPTXAsmPrinter();
  std::string error;
  return llvm::TargetRegistry::lookupTarget(triple, error);
}

FailureOr<std::string> compileToPTX(ModuleOp code, Target target) {
  llvm::Triple triple("nvptx64-nvidia-cuda");
  static const llvm::Target *nvptx = findNVPTX(triple);
  std::unique_ptr<llvm::TargetMachine> machine(nvptx->createTargetMachine(
      triple, target.name(), /*Features=*/"", {}, std::nullopt));
  return compile(code, *machine, llvm::CodeGenFileType::AssemblyFile);
}

// The code's `facts` are pairs: the block's x and y, then the columns and rows
// that a block takes, then the same for each kernel of a launch batch.

FailureOr<MachineCode> compileForCUDA(ModuleOp code, Target target) {
  FailureOr<std::string> ptx = compileToPTX(code, target);
  if (failed(ptx))
    return failure();
  Operation &function = code.getBody()->back();
  auto threads = function.getAttrOfType<DenseI32ArrayAttr>("nvvm.reqntid");
  MachineCode compiled{SymbolTable::getSymbolName(&function).str(),
                       {threads[0], threads[1]},
                       std::move(*ptx)};
  if (!function.hasAttr(kShares))
    llvm::append_values(compiled.facts, 0, 1);
  for (StringRef name : {kShares, kMemberShares})
    if (auto shares = function.getAttrOfType<DenseI64ArrayAttr>(name))
      llvm::append_range(compiled.facts, shares.asArrayRef());
  return compiled;
}

runtime::CudaKernel toCudaKernel(const MachineCode &code) {
  const std::vector<int64_t> &facts = code.facts;
  runtime::CudaKernel kernel{{facts.at(2), facts.at(3)},
                             code.symbol,
                             {uint32_t(facts[0]), uint32_t(facts[1])},
                             {},
                             code.text};
  for (size_t pair = 4; pair + 1 < facts.size(); pair += 2)
    kernel.members.push_back({facts[pair], facts[pair + 1]});
  return kernel;
}

} // namespace ampc::codegen
