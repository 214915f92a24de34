#include "CPU/Host.h"
#include "Common/Lowered.h"
#include "Common/ToLLVM.h"
#include "ampc/Codegen/Passes.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace ampc {
#define GEN_PASS_DEF_LOWERTOLLVM
#include "ampc/Codegen/Passes.h.inc"
} // namespace ampc

using namespace mlir;
using namespace ampc::codegen;

/// Gives a function the signature of runtime::CpuKernel::run.
static void packArguments(func::FuncOp source) {
  ImplicitLocOpBuilder builder(source.getLoc(), source);
  Type pointer = builder.getType<LLVM::LLVMPointerType>();
  LLVM::LLVMFuncOp function =
      startFunction(builder, source, {pointer, pointer});
  // Row buffers span many pages, and must not step over the stack's guard.
  function.setPassthroughAttr(builder.getArrayAttr(
      builder.getStrArrayAttr({"probe-stack", "inline-asm"})));

  auto load = [&](Type type, Value array, size_t index) -> Value {
    Value address = LLVM::GEPOp::create(builder, pointer, type, array,
                                        ArrayRef<LLVM::GEPArg>{int32_t(index)});
    return LLVM::LoadOp::create(builder, type, address);
  };
  Value buffers = function.getArgument(0), tile = function.getArgument(1);
  Value scalars = load(pointer, tile, kTileBounds);
  SmallVector<Value> arguments;
  size_t scalarsRead = 0;
  for (Type type : source.getArgumentTypes().drop_back(kTileBounds))
    arguments.push_back(isa<MemRefType>(type)
                            ? load(pointer, buffers, arguments.size())
                            : load(type, scalars, scalarsRead++));
  for (size_t bound : llvm::seq(kTileBounds))
    arguments.push_back(load(builder.getI64Type(), tile, bound));
  finishFunction(builder, source, arguments);
}

namespace {
struct LowerToLLVM : ampc::impl::LowerToLLVMBase<LowerToLLVM> {
  using Base::Base;

  void runOnOperation() override {
    auto code = findCode<ModuleOp>(getOperation(), "--amp-lower-to-vector");
    if (!code)
      return signalPassFailure();
    for (auto function :
         llvm::make_early_inc_range(code.getOps<func::FuncOp>()))
      packArguments(function);

    KernelTypeConverter converter(&getContext());
    RewritePatternSet patterns(&getContext());
    // LLVM uses the CPU's instruction for rounding to bf16 only on whole
    // registers.
    bool isNative = nativeBF16 && hostHas("avx512bf16");
    populateFloatPatterns(converter, patterns, isNative ? 8 : INT64_MAX);
    if (failed(convertBodies(code, converter, std::move(patterns))))
      signalPassFailure();
  }
};
} // namespace
