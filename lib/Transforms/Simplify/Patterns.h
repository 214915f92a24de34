// Rewrites that --amp-simplify takes from other files, and what they share.

#ifndef AMPC_LIB_TRANSFORMS_SIMPLIFY_PATTERNS_H
#define AMPC_LIB_TRANSFORMS_SIMPLIFY_PATTERNS_H

#include "ampc/Dialect/Builders/TensorBuilder.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/PatternMatch.h"

namespace ampc {

/// The number that fills a constant float tensor.
inline std::optional<double> matchSplat(mlir::Value value) {
  llvm::APFloat number(0.0);
  if (!mlir::matchPattern(value, mlir::m_ConstantFloat(&number)))
    return std::nullopt;
  return number.convertToDouble();
}

/// The op that makes `value` for one user alone, looking through reshapes that
/// only regroup the batch of a tensor of matrices. Null if there is none.
mlir::Operation *soleProducer(mlir::Value value);

/// A builder whose ops the pattern driver goes on to visit.
struct PatternBuilder : TensorBuilder {
  PatternBuilder(mlir::Operation *op, mlir::PatternRewriter &rewriter)
      : TensorBuilder(op) {
    setListener(rewriter.getListener());
  }
};

mlir::LogicalResult recognizeAttention(MatmulOp mix,
                                       mlir::PatternRewriter &rewriter);
mlir::LogicalResult dropRowMaximum(SoftmaxOp op,
                                   mlir::PatternRewriter &rewriter);
mlir::LogicalResult shareHeads(AttentionOp op, mlir::PatternRewriter &rewriter);
mlir::LogicalResult multiplyTable(MatmulOp product,
                                  mlir::PatternRewriter &rewriter);
mlir::LogicalResult sliceBeforeProduct(SliceOp op,
                                       mlir::PatternRewriter &rewriter);

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_SIMPLIFY_PATTERNS_H
