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

static FailureOr<std::vector<std::string>>
compileAll(ArrayRef<ModuleOp> modules, Target target) {
  llvm::Triple triple("nvptx64-nvidia-cuda");
  static const llvm::Target *nvptx = findNVPTX(triple);
  // LLVM offers the conversions of FP8 from this version on.
  StringRef features = target.hasFp8() ? "+ptx81" : "";
  auto makeMachine = [&] {
    return std::unique_ptr<llvm::TargetMachine>(nvptx->createTargetMachine(
        triple, target.name(), features, {}, std::nullopt));
  };
  return compile(modules, makeMachine, llvm::CodeGenFileType::AssemblyFile);
}

FailureOr<std::string> compileToPTX(ModuleOp code, Target target) {
  FailureOr<std::vector<std::string>> texts = compileAll(code, target);
  if (failed(texts))
    return failure();
  return std::move(texts->front());
}

// The code's `facts` are pairs: the block's x and y, then the columns and rows
// that a block takes, then the same for each kernel of a launch batch.

static MachineCode withFacts(ModuleOp code, std::string ptx) {
  Operation &function = code.getBody()->back();
  auto threads = function.getAttrOfType<DenseI32ArrayAttr>("nvvm.reqntid");
  MachineCode compiled{SymbolTable::getSymbolName(&function).str(),
                       {threads[0], threads[1]},
                       std::move(ptx)};
  if (!function.hasAttr(kShares))
    llvm::append_values(compiled.facts, 0, 1);
  for (StringRef name : {kShares, kMemberShares})
    if (auto shares = function.getAttrOfType<DenseI64ArrayAttr>(name))
      llvm::append_range(compiled.facts, shares.asArrayRef());
  return compiled;
}

FailureOr<std::vector<MachineCode>> compileForCUDA(ArrayRef<ModuleOp> modules,
                                                   Target target) {
  FailureOr<std::vector<std::string>> texts = compileAll(modules, target);
  if (failed(texts))
    return failure();
  std::vector<MachineCode> compiled;
  for (auto [code, ptx] : llvm::zip_equal(modules, *texts))
    compiled.push_back(withFacts(code, std::move(ptx)));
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
