// Where in the user's model an op comes from.

#ifndef AMPC_DIALECT_IR_ORIGIN_H
#define AMPC_DIALECT_IR_ORIGIN_H

#include "mlir/IR/Operation.h"

namespace ampc {

/// A front end names an op's location "module/ordinal". Empty if none has.
llvm::StringRef moduleOf(mlir::Location loc);

/// "file:line", or empty.
std::string sourceOf(mlir::Location loc);

/// An op's name as its user knows it: "div" for `arith.divf`.
llvm::StringRef plainNameOf(mlir::Operation *op);

} // namespace ampc

#endif // AMPC_DIALECT_IR_ORIGIN_H
