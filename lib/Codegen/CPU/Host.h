// The CPU that this process runs on.

#ifndef AMPC_CODEGEN_CPU_HOST_H
#define AMPC_CODEGEN_CPU_HOST_H

#include "Common/MachineCode.h"
#include "ampc/ABI/Program.h"

namespace ampc::codegen {

/// The fields of a `runtime::Tile` before its scalars. They are the last
/// arguments of a lowered kernel.
inline constexpr size_t kTileBounds = 5;

/// Takes one of LLVM's feature names, such as "avx512f".
bool hostHas(llvm::StringRef feature);

/// The CPU's model and features. They are part of the disk cache's keys, since
/// different hosts may share that cache.
const std::string &describeHost();

// Only one thread at a time may call these three.

/// Takes modules with one function each.
mlir::FailureOr<std::vector<MachineCode>>
compileForHost(llvm::ArrayRef<mlir::ModuleOp> modules);
/// The code stays loaded for as long as the process lasts.
mlir::FailureOr<runtime::CpuKernel> loadOnHost(const MachineCode &code,
                                               mlir::Location loc);
/// Call this after a fatal error in `compileForHost` or `loadOnHost`. The next
/// call makes a new linker, and the code that is already loaded stays.
void abandonHostLinker();

} // namespace ampc::codegen

#endif // AMPC_CODEGEN_CPU_HOST_H
