// Bounds on a module, far above real use, past which it is refused at once.

#ifndef AMPC_TRANSFORMS_INPUT_LIMITS_H
#define AMPC_TRANSFORMS_INPUT_LIMITS_H

#include "mlir/IR/BuiltinOps.h"

namespace ampc {

inline constexpr size_t kDeepestNesting = 128;
inline constexpr size_t kMostOperators = 4096;
inline constexpr size_t kLongestAliasChain = 1024;

/// The offset at which brackets first nest deeper than that.
std::optional<size_t> findTooDeep(llvm::StringRef text);

/// The offset at which an affine expression has more operators than that.
std::optional<size_t> findTooLong(llvm::StringRef text);

/// The offset at which aliases, with their brackets, nest deeper than that.
std::optional<size_t> findAliasChain(llvm::StringRef text);

/// Of the text's size, encoding and nesting, before MLIR's parser recurses into
/// it.
mlir::LogicalResult checkTextLimits(llvm::StringRef text,
                                    mlir::StringAttr file);

} // namespace ampc

#endif // AMPC_TRANSFORMS_INPUT_LIMITS_H
