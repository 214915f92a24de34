// The arithmetic of a row reduction, and of a scatter.

#ifndef AMPC_CODEGEN_COMMON_REDUCTION_H
#define AMPC_CODEGEN_COMMON_REDUCTION_H

#include "Common/Term.h"
#include "ampc/Dialect/IR/Ops.h"

namespace ampc::codegen {

/// For each reduction, `width` lanes that change nothing when combined.
Terms identitiesOf(CodeBuilder &builder, llvm::ArrayRef<RowReduceOp> reductions,
                   int64_t width);

Term combine(RowReduceOp reduction, Term lhs, Term rhs);
Term combine(AddToOp scatter, Term stored, Term update);

/// Combines a vector's lanes by halves, so in an order that no target changes.
Term combineLanes(RowReduceOp reduction, Term lanes);

} // namespace ampc::codegen

#endif // AMPC_CODEGEN_COMMON_REDUCTION_H
