// Dropout for IR that is built after amp.dropout has been decomposed, or that
// holds only a part of the tensor.

#ifndef AMPC_DIALECT_RULES_DROPOUT_H
#define AMPC_DIALECT_RULES_DROPOUT_H

#include "ampc/Dialect/Builders/TensorBuilder.h"

namespace ampc {

/// Does to `rows` what amp.dropout does to them within the whole tensor. `key`
/// is the stream's amp.random_key. `index` is i64, has the shape of `rows`, and
/// gives each element's row-major position in the whole.
///
/// The last dimension must be that of the whole. If its length is a multiple of
/// `random::kGroupSize`, only the first column of `index` is read, and the
/// elements of a group share their hash however `index` was computed. With any
/// other length, each element has its hash worked out again.
Tensor dropRows(Tensor rows, Tensor key, double rate, Tensor index);

} // namespace ampc

#endif // AMPC_DIALECT_RULES_DROPOUT_H
