// From the LLVM dialect to an object file or to assembly.

#ifndef AMPC_CODEGEN_COMMON_MACHINECODE_H
#define AMPC_CODEGEN_COMMON_MACHINECODE_H

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/CodeGen.h"

namespace llvm {
class TargetMachine;
} // namespace llvm

namespace ampc::codegen {

/// One function, compiled.
struct MachineCode {
  std::string symbol;
  /// The numbers that the runtime needs to launch the function. Their meaning
  /// depends on the target.
  std::vector<int64_t> facts;
  /// An object file, or PTX.
  std::string text;
};

using MakeMachine = llvm::function_ref<std::unique_ptr<llvm::TargetMachine>()>;

/// Gives the text of each module, using several threads. `makeMachine` gives
/// null after an error.
mlir::FailureOr<std::vector<std::string>>
compile(llvm::ArrayRef<mlir::ModuleOp> modules, MakeMachine makeMachine,
        llvm::CodeGenFileType type);

} // namespace ampc::codegen

#endif // AMPC_CODEGEN_COMMON_MACHINECODE_H
