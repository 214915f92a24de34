// Upstream's conversion is not used: it passes buffers as descriptors, and
// turns arithmetic into calls to libdevice.

#include "CUDA/Fp8ToNVVM.h"
#include "CUDA/Layout.h"
#include "Common/Lowered.h"
#include "Common/ToLLVM.h"
#include "ampc/Codegen/Passes.h"
#include "mlir/Conversion/LLVMCommon/Pattern.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/StringExtras.h"

namespace ampc {
#define GEN_PASS_DEF_LOWERTONVVM
#include "ampc/Codegen/Passes.h.inc"
} // namespace ampc

using namespace mlir;
using namespace ampc::codegen;

namespace {

template <typename Op, typename X, typename Y, typename Z>
struct CoordinateLowering : ConvertOpToLLVMPattern<Op> {
  using ConvertOpToLLVMPattern<Op>::ConvertOpToLLVMPattern;

  LogicalResult
  matchAndRewrite(Op op, typename Op::Adaptor,
                  ConversionPatternRewriter &rewriter) const override {
    Type i32 = rewriter.getI32Type();
    Value narrow;
    if (op.getDimension() == gpu::Dimension::x)
      narrow = X::create(rewriter, op.getLoc(), i32);
    else if (op.getDimension() == gpu::Dimension::y)
      narrow = Y::create(rewriter, op.getLoc(), i32);
    else
      narrow = Z::create(rewriter, op.getLoc(), i32);
    rewriter.replaceOpWithNewOp<LLVM::ZExtOp>(op, this->getIndexType(), narrow);
    return success();
  }
};

struct BarrierLowering : ConvertOpToLLVMPattern<gpu::BarrierOp> {
  using ConvertOpToLLVMPattern::ConvertOpToLLVMPattern;

  LogicalResult
  matchAndRewrite(gpu::BarrierOp op, OpAdaptor,
                  ConversionPatternRewriter &rewriter) const override {
    rewriter.replaceOpWithNewOp<NVVM::Barrier0Op>(op);
    return success();
  }
};

/// A butterfly step over a whole warp, which moves 32 bits at a time.
struct ShuffleLowering : ConvertOpToLLVMPattern<gpu::ShuffleOp> {
  using ConvertOpToLLVMPattern::ConvertOpToLLVMPattern;

  LogicalResult
  matchAndRewrite(gpu::ShuffleOp op, OpAdaptor adaptor,
                  ConversionPatternRewriter &rewriter) const override {
    if (op.getMode() != gpu::ShuffleMode::XOR ||
        getConstantIntValue(op.getWidth()) != kWarpSize)
      return failure();
    CodeBuilder builder(op.getLoc(), rewriter);
    Term distance(builder, adaptor.getOffset());
    auto shuffle = [&](Term word) -> Term {
      Term everyLane = distance.like(-1);
      return {builder,
              NVVM::ShflOp::create(builder, word.getType(), everyLane, word,
                                   distance, distance.like(kWarpSize - 1),
                                   NVVM::ShflKind::bfly, UnitAttr())};
    };
    auto shuffleLowHalf = [&](Term wide) {
      return shuffle(wide.convert<arith::TruncIOp>(distance.getType()))
          .convert<arith::ExtUIOp>(wide.getType());
    };
    Term value(builder, adaptor.getValue());
    Value result =
        value.element().isInteger(64)
            ? shuffleLowHalf(value) | (shuffleLowHalf(value >> 32) << 32)
            : shuffle(value);
    Value isValid = Term::constant(builder, builder.getI1Type(), 1);
    rewriter.replaceOp(op, ValueRange{result, isValid});
    return success();
  }
};

/// A register holds two bf16. Lane by lane, LLVM would shift the upper one down
/// and back up, where a mask will do.
struct PairWidening : ConvertOpToLLVMPattern<arith::ExtFOp> {
  explicit PairWidening(const LLVMTypeConverter &converter)
      : ConvertOpToLLVMPattern(converter, /*benefit=*/3) {}

  LogicalResult
  matchAndRewrite(arith::ExtFOp op, OpAdaptor adaptor,
                  ConversionPatternRewriter &rewriter) const override {
    CodeBuilder builder(op.getLoc(), rewriter);
    Term narrow(builder, adaptor.getIn());
    if (!getElementTypeOrSelf(op.getIn()).isBF16() || narrow.width() % 2 != 0)
      return failure();
    Type words = Term::shaped(builder.getI32Type(), narrow.width() / 2);
    Term pairs(builder, LLVM::BitcastOp::create(builder, words, narrow));
    SmallVector<Value> lanes;
    for (int64_t pair = 0; pair < pairs.width(); ++pair) {
      Term word = pairs.lane(pair);
      lanes.push_back((word << 16).reinterpret());
      lanes.push_back((word & 0xffff0000).reinterpret());
    }
    rewriter.replaceOpWithNewOp<vector::FromElementsOp>(op, op.getType(),
                                                        lanes);
    return success();
  }
};

/// The forms of ex2 and rcp that flush subnormal numbers are one instruction,
/// and the others about four. `afn` on math.exp2, or on 1 / x, asks for them.
template <typename Op>
struct FlushingLowering : ConvertOpToLLVMPattern<Op> {
  FlushingLowering(const LLVMTypeConverter &converter, StringRef intrinsic)
      : ConvertOpToLLVMPattern<Op>(converter, /*benefit=*/2),
        intrinsic(intrinsic) {}

  LogicalResult
  matchAndRewrite(Op op, typename Op::Adaptor adaptor,
                  ConversionPatternRewriter &rewriter) const override {
    if (op.getFastmath() != arith::FastMathFlags::afn ||
        (isa<arith::DivFOp>(*op) &&
         !matchPattern(op->getOperand(0), m_OneFloat())))
      return failure();
    CodeBuilder builder(op.getLoc(), rewriter);
    Term x(builder, adaptor.getOperands().back());
    auto apply = [&](Value lane) {
      return LLVM::CallIntrinsicOp::create(builder, lane.getType(),
                                           builder.getStringAttr(intrinsic),
                                           lane)
          .getResult(0);
    };
    SmallVector<Value> lanes;
    for (int64_t lane = 0; lane < x.width(); ++lane)
      lanes.push_back(apply(x.lane(lane)));
    if (x.width() == 1)
      rewriter.replaceOp(op, lanes);
    else
      rewriter.replaceOpWithNewOp<vector::FromElementsOp>(op, x.getType(),
                                                          lanes);
    return success();
  }

  StringRef intrinsic;
};

/// PTX allows fewer characters than MLIR. The number keeps names apart.
std::string ptxName(StringRef name, unsigned number) {
  std::string result = "amp" + std::to_string(number) + "_";
  for (char character : name)
    result += llvm::isAlnum(character) ? character : '_';
  return result;
}

/// A launch batch makes its buffers from integers in its table. This turns
/// those casts into pointers to global memory.
void convertAddresses(gpu::GPUFuncOp function) {
  function.walk([](UnrealizedConversionCastOp cast) {
    if (cast.getNumOperands() != 1 ||
        !cast.getOperand(0).getType().isInteger(64))
      return;
    CodeBuilder builder(cast.getLoc(), cast);
    Value global =
        LLVM::IntToPtrOp::create(builder,
                                 builder.getType<LLVM::LLVMPointerType>(
                                     unsigned(NVVM::NVVMMemorySpace::Global)),
                                 cast.getOperand(0));
    cast->setOperand(
        0, LLVM::AddrSpaceCastOp::create(
               builder, builder.getType<LLVM::LLVMPointerType>(), global));
  });
}

void convertSignature(gpu::GPUFuncOp source, ModuleOp code,
                      const KernelTypeConverter &converter) {
  auto builder = CodeBuilder::atBlockEnd(source.getLoc(), code.getBody());
  SmallVector<LLVM::GlobalOp> shared;
  for (BlockArgument attribution : source.getWorkgroupAttributions()) {
    auto type = cast<MemRefType>(attribution.getType());
    std::string name =
        source.getName().str() + "_shared" + std::to_string(shared.size());
    shared.push_back(LLVM::GlobalOp::create(
        builder,
        LLVM::LLVMArrayType::get(ampc::isFp8(type.getElementType())
                                     ? builder.getI8Type()
                                     : type.getElementType(),
                                 type.getNumElements()),
        /*isConstant=*/false, LLVM::Linkage::Internal, name, Attribute(),
        kAccessBytes, type.getMemorySpaceAsInt()));
  }

  SmallVector<Type> parameters;
  for (Type type : source.getArgumentTypes())
    parameters.push_back(converter.convertType(type));
  LLVM::LLVMFuncOp function = startFunction(builder, source, parameters);
  function->setAttr(NVVM::NVVMDialect::getKernelFuncAttrName(),
                    builder.getUnitAttr());
  if (DenseI32ArrayAttr threads = source.getKnownBlockSizeAttr())
    function->setAttr(NVVM::NVVMDialect::getReqntidAttrName(), threads);
  if (Attribute blocks = source->getAttr(kResidentBlocks))
    function->setAttr(NVVM::NVVMDialect::getMinctasmAttrName(), blocks);
  function.setConvergent(true);
  // With no jump table, a launch batch picks its kernel by plain branches. The
  // whole block takes the same one, as the barriers after it require.
  function.setPassthroughAttr(builder.getArrayAttr(
      Attribute(builder.getStrArrayAttr({"no-jump-tables", "true"}))));

  SmallVector<Value> arguments(function.getArguments());
  for (LLVM::GlobalOp global : shared)
    arguments.push_back(LLVM::AddressOfOp::create(builder, global));
  finishFunction(builder, source, arguments);
}

struct LowerToNVVM : ampc::impl::LowerToNVVMBase<LowerToNVVM> {
  void runOnOperation() override {
    auto source =
        findCode<gpu::GPUModuleOp>(getOperation(), "--amp-lower-to-gpu");
    if (!source)
      return signalPassFailure();
    CodeBuilder builder(source.getLoc(), source);
    auto code = ModuleOp::create(builder, StringRef(kCode));
    KernelTypeConverter converter(&getContext());
    unsigned number = 0;
    for (auto function :
         llvm::make_early_inc_range(source.getOps<gpu::GPUFuncOp>())) {
      function.setName(ptxName(function.getName(), number++));
      convertAddresses(function);
      convertSignature(function, code, converter);
    }
    source.erase();

    RewritePatternSet patterns(&getContext());
    populateFloatPatterns(converter, patterns, /*nativeBF16Lanes=*/1);
    populateFp8Patterns(converter, patterns);
    patterns.add<FlushingLowering<math::Exp2Op>>(converter,
                                                 "llvm.nvvm.ex2.approx.ftz");
    patterns.add<FlushingLowering<arith::DivFOp>>(converter,
                                                  "llvm.nvvm.rcp.approx.ftz.f");
    patterns.add<BarrierLowering, PairWidening, ShuffleLowering,
                 CoordinateLowering<gpu::ThreadIdOp, NVVM::ThreadIdXOp,
                                    NVVM::ThreadIdYOp, NVVM::ThreadIdZOp>,
                 CoordinateLowering<gpu::BlockIdOp, NVVM::BlockIdXOp,
                                    NVVM::BlockIdYOp, NVVM::BlockIdZOp>,
                 CoordinateLowering<gpu::GridDimOp, NVVM::GridDimXOp,
                                    NVVM::GridDimYOp, NVVM::GridDimZOp>>(
        converter);
    if (failed(convertBodies(code, converter, std::move(patterns))))
      signalPassFailure();
  }
};

} // namespace
