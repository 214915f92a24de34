// Survives the errors on which LLVM would end the process.
//
// They become exceptions, as a failed `new` is already. The compiler and LLVM
// have unwind tables but no landing pads, so none of their destructors sees an
// object that is half changed: all that the compile owned is leaked. Nothing
// releases a lock either, so state that compiles share needs `runOrAbandon`.

#ifndef AMPC_SUPPORT_FATALERRORS_H
#define AMPC_SUPPORT_FATALERRORS_H

#include "llvm/ADT/STLFunctionalExtras.h"

namespace ampc {

/// Runs `body` on a thread of its own, and throws what it throws. MLIR's
/// thread-local caches may be half changed by then, so that thread never ends.
void runIsolated(llvm::function_ref<void()> body);

/// Calls `body` with each number below `workers`: zero on this thread, and the
/// others as `runIsolated` does. It waits for all, even if one throws.
void runInParallel(size_t workers, llvm::function_ref<void(size_t)> body);

/// If an exception leaves `body`, calls `abandon` before it goes on.
void runOrAbandon(llvm::function_ref<void()> body,
                  llvm::function_ref<void()> abandon);

} // namespace ampc

#endif // AMPC_SUPPORT_FATALERRORS_H
