// Bounds on a module, far above real use, past which it is refused at once.

#ifndef AMPC_TRANSFORMS_INPUT_LIMITS_H
#define AMPC_TRANSFORMS_INPUT_LIMITS_H

#include "mlir/IR/BuiltinOps.h"

namespace ampc {

inline constexpr size_t kDeepestNesting = 128;

/// The offset at which brackets first nest deeper than that.
std::optional<size_t> findTooDeep(llvm::StringRef text);

/// Of the text's size and nesting, before MLIR's parser recurses into it.
mlir::LogicalResult checkTextLimits(llvm::StringRef text,
                                    mlir::StringAttr file);

} // namespace ampc

#endif // AMPC_TRANSFORMS_INPUT_LIMITS_H
