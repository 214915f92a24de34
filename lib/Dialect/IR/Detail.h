// Shared among the dialect's own files.

#ifndef AMPC_LIB_DIALECT_IR_DETAIL_H
#define AMPC_LIB_DIALECT_IR_DETAIL_H

#include "ampc/Dialect/IR/Ops.h"

namespace ampc {

void registerElementwiseGradients(mlir::DialectRegistry &registry);
void registerRangeRules(mlir::DialectRegistry &registry);

template <template <typename> class Rule, typename... Ops>
void attachRules(mlir::MLIRContext &context) {
  (Ops::template attachInterface<Rule<Ops>>(context), ...);
}

/// Reports what was expected and what was found, unless they agree.
mlir::LogicalResult expectShape(mlir::Operation *op, llvm::StringRef what,
                                mlir::Value value,
                                llvm::ArrayRef<int64_t> expected);

/// Checks that a matrix op's result has its operands' type, or is f32.
mlir::LogicalResult verifyMatrixResult(mlir::Operation *op, mlir::Value result);

/// The syntax `[row * 8 + s0](%symbol)` of kernel ops.
mlir::ParseResult parseIndex(
    mlir::OpAsmParser &parser, mlir::AffineMapAttr &index,
    llvm::SmallVectorImpl<mlir::OpAsmParser::UnresolvedOperand> &symbols);
void printIndex(mlir::OpAsmPrinter &printer, mlir::Operation *op,
                mlir::AffineMapAttr index, mlir::ValueRange symbols);

} // namespace ampc

#endif // AMPC_LIB_DIALECT_IR_DETAIL_H
