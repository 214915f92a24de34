// Memory ops over bare pointers. Upstream's patterns want a descriptor, or else
// a static shape.

#include "Common/ToLLVM.h"
#include "mlir/Conversion/LLVMCommon/Pattern.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace ampc::codegen {
namespace {

template <typename Op, typename... Kinds>
constexpr bool kIsOneOf = (std::is_same_v<Op, Kinds> || ...);

template <typename Op>
struct AccessLowering : ConvertOpToLLVMPattern<Op> {
  using ConvertOpToLLVMPattern<Op>::ConvertOpToLLVMPattern;
  using Adaptor = typename Op::Adaptor;

  LogicalResult
  matchAndRewrite(Op op, Adaptor adaptor,
                  ConversionPatternRewriter &rewriter) const override {
    Type element = convert(bufferOf(op).getElementType());
    Value address = addressOf(adaptor, element, op.getLoc(), rewriter);
    auto alignment = uint32_t(
        op.getAlignment().value_or(element.getIntOrFloatBitWidth() / 8));

    if constexpr (kIsOneOf<Op, memref::LoadOp, vector::LoadOp>)
      rewriter.replaceOpWithNewOp<LLVM::LoadOp>(op, convert(op.getType()),
                                                address, alignment);
    else if constexpr (kIsOneOf<Op, memref::StoreOp, vector::StoreOp>)
      rewriter.replaceOpWithNewOp<LLVM::StoreOp>(op, adaptor.getOperands()[0],
                                                 address, alignment);
    else if constexpr (kIsOneOf<Op, vector::MaskedLoadOp>)
      rewriter.replaceOpWithNewOp<LLVM::MaskedLoadOp>(
          op, convert(op.getType()), address, adaptor.getMask(),
          adaptor.getPassThru(), alignment);
    else if constexpr (kIsOneOf<Op, vector::MaskedStoreOp>)
      rewriter.replaceOpWithNewOp<LLVM::MaskedStoreOp>(
          op, adaptor.getValueToStore(), address, adaptor.getMask(), alignment);
    else if constexpr (kIsOneOf<Op, vector::GatherOp>)
      rewriter.replaceOpWithNewOp<LLVM::masked_gather>(
          op, convert(op.getType()), address, adaptor.getMask(),
          adaptor.getPassThru(), alignment);
    else
      rewriter.replaceOpWithNewOp<LLVM::masked_scatter>(
          op, adaptor.getValueToStore(), address, adaptor.getMask(), alignment);
    return success();
  }

  static ShapedType bufferOf(Op op) {
    if constexpr (kIsOneOf<Op, vector::GatherOp, vector::ScatterOp>)
      return op.getBaseType();
    else
      return op.getMemRefType();
  }

  Type convert(Type type) const {
    return this->getTypeConverter()->convertType(type);
  }

  /// The address is not marked as in bounds, since under a false guard it may
  /// not be.
  static Value addressOf(Adaptor adaptor, Type element, Location loc,
                         OpBuilder &builder) {
    auto advance = [&](Value pointer, Value count) -> Value {
      Type type = pointer.getType();
      if (auto lanes = dyn_cast<VectorType>(count.getType()))
        type = lanes.clone(type);
      return LLVM::GEPOp::create(builder, loc, type, element, pointer, count);
    };
    if constexpr (kIsOneOf<Op, vector::GatherOp, vector::ScatterOp>)
      return advance(advance(adaptor.getBase(), adaptor.getOffsets()[0]),
                     adaptor.getIndices());
    else if constexpr (kIsOneOf<Op, memref::LoadOp, memref::StoreOp>)
      return advance(adaptor.getMemref(), adaptor.getIndices()[0]);
    else
      return advance(adaptor.getBase(), adaptor.getIndices()[0]);
  }
};

struct AllocaLowering : ConvertOpToLLVMPattern<memref::AllocaOp> {
  using ConvertOpToLLVMPattern::ConvertOpToLLVMPattern;

  LogicalResult
  matchAndRewrite(memref::AllocaOp op, OpAdaptor,
                  ConversionPatternRewriter &rewriter) const override {
    MemRefType type = op.getType();
    Value count = LLVM::ConstantOp::create(
        rewriter, op.getLoc(), rewriter.getI64Type(), type.getNumElements());
    rewriter.replaceOpWithNewOp<LLVM::AllocaOp>(
        op, typeConverter->convertType(type),
        typeConverter->convertType(type.getElementType()), count,
        op.getAlignment().value_or(0));
    return success();
  }
};

} // namespace

void populateMemoryPatterns(const KernelTypeConverter &converter,
                            RewritePatternSet &patterns) {
  patterns.add<
      AllocaLowering, AccessLowering<memref::LoadOp>,
      AccessLowering<memref::StoreOp>, AccessLowering<vector::LoadOp>,
      AccessLowering<vector::StoreOp>, AccessLowering<vector::MaskedLoadOp>,
      AccessLowering<vector::MaskedStoreOp>, AccessLowering<vector::GatherOp>,
      AccessLowering<vector::ScatterOp>>(converter, /*benefit=*/2);
}

} // namespace ampc::codegen
