#include "CUDA/Fp8ToNVVM.h"

#include "Common/Term.h"
#include "ampc/Dialect/IR/Ops.h"
#include "mlir/Conversion/LLVMCommon/Pattern.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace ampc::codegen {
namespace {

StringRef pairNameOf(Type format) {
  return isa<Float8E5M2Type>(format) ? "e5m2x2" : "e4m3x2";
}

Term callIntrinsic(CodeBuilder &builder, const Twine &name, Type type,
                   ValueRange operands) {
  return {builder, LLVM::CallIntrinsicOp::create(
                       builder, type,
                       builder.getStringAttr("llvm.nvvm." + name), operands)
                       .getResult(0)};
}

Value joinLanes(CodeBuilder &builder, ArrayRef<Value> lanes) {
  if (lanes.size() == 1)
    return lanes.front();
  return vector::FromElementsOp::create(
      builder, VectorType::get(int64_t(lanes.size()), lanes.front().getType()),
      lanes);
}

struct Narrowing : ConvertOpToLLVMPattern<arith::TruncFOp> {
  using ConvertOpToLLVMPattern::ConvertOpToLLVMPattern;

  LogicalResult
  matchAndRewrite(arith::TruncFOp op, OpAdaptor adaptor,
                  ConversionPatternRewriter &rewriter) const override {
    Type format = getElementTypeOrSelf(op);
    if (!isFp8(format))
      return failure();
    CodeBuilder builder(op.getLoc(), rewriter);
    Term wide(builder, adaptor.getIn());
    SmallVector<Value> pairs;
    // The first operand goes to the upper byte.
    for (int64_t lane = 0; lane < wide.width(); lane += 2)
      pairs.push_back(callIntrinsic(
          builder, "ff.to." + pairNameOf(format) + ".rn", builder.getI16Type(),
          ValueRange{wide.lane(lane + 1), wide.lane(lane)}));
    Type bytes = Term::shaped(builder.getI8Type(), wide.width());
    if (wide.width() == 1)
      rewriter.replaceOpWithNewOp<LLVM::TruncOp>(op, bytes, pairs.front());
    else
      rewriter.replaceOpWithNewOp<LLVM::BitcastOp>(op, bytes,
                                                   joinLanes(builder, pairs));
    return success();
  }
};

struct Widening : ConvertOpToLLVMPattern<arith::ExtFOp> {
  using ConvertOpToLLVMPattern::ConvertOpToLLVMPattern;

  LogicalResult
  matchAndRewrite(arith::ExtFOp op, OpAdaptor adaptor,
                  ConversionPatternRewriter &rewriter) const override {
    Type format = getElementTypeOrSelf(op.getIn());
    if (!isFp8(format))
      return failure();
    CodeBuilder builder(op.getLoc(), rewriter);
    Term bytes(builder, adaptor.getIn());
    Term pairs =
        bytes.width() == 1
            ? bytes.convert<arith::ExtUIOp>(builder.getI16Type())
            : Term(builder,
                   LLVM::BitcastOp::create(
                       builder,
                       Term::shaped(builder.getI16Type(), bytes.width() / 2),
                       bytes));
    SmallVector<Value> lanes;
    for (int64_t pair = 0; pair < pairs.width(); ++pair) {
      Term halves = callIntrinsic(builder, pairNameOf(format) + ".to.f16x2.rn",
                                  VectorType::get(2, builder.getF16Type()),
                                  Value(pairs.lane(pair)));
      Term numbers(
          builder,
          LLVM::FPExtOp::create(
              builder, VectorType::get(2, builder.getF32Type()), halves));
      for (int64_t lane : llvm::seq(std::min<int64_t>(bytes.width(), 2)))
        lanes.push_back(numbers.lane(lane));
    }
    rewriter.replaceOp(op, joinLanes(builder, lanes));
    return success();
  }
};

} // namespace

void populateFp8Patterns(const KernelTypeConverter &converter,
                         RewritePatternSet &patterns) {
  patterns.add<Narrowing, Widening>(converter, /*benefit=*/3);
}

} // namespace ampc::codegen
