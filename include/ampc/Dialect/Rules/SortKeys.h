// What the two ways of sorting share.

#ifndef AMPC_DIALECT_RULES_SORTKEYS_H
#define AMPC_DIALECT_RULES_SORTKEYS_H

#include "ampc/Dialect/Builders/TensorBuilder.h"

namespace ampc {

/// Integers that ascend in the order of `amp.sort`. Those for f32 are i32.
Tensor sortKeysOf(Tensor x, bool descending);

} // namespace ampc

#endif // AMPC_DIALECT_RULES_SORTKEYS_H
