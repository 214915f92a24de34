// Prepares a module's file for MLIR's parser, as ampc_compile does.

#ifndef AMPC_LIB_TOOLS_SOURCETEXT_H
#define AMPC_LIB_TOOLS_SOURCETEXT_H

#include "llvm/Support/MemoryBuffer.h"

namespace ampc {

/// Drops a byte order mark, checks the limits, and wraps symbolic text. After
/// an error, which it prints, it gives null.
std::unique_ptr<llvm::MemoryBuffer> prepareSource(llvm::MemoryBufferRef file);

} // namespace ampc

#endif // AMPC_LIB_TOOLS_SOURCETEXT_H
