#include "Common/ToLLVM.h"

#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Conversion/VectorToLLVM/ConvertVectorToLLVM.h"

using namespace mlir;

namespace ampc::codegen {

KernelTypeConverter::KernelTypeConverter(MLIRContext *context)
    : LLVMTypeConverter(context) {
  addConversion([context](MemRefType type) -> Type {
    return LLVM::LLVMPointerType::get(context, type.getMemorySpaceAsInt());
  });
  addConversion([context](FloatType type) -> Type {
    return type.getWidth() < 32
               ? Type(IntegerType::get(context, type.getWidth()))
               : type;
  });
  addConversion([this](VectorType type) -> Type {
    return type.clone(convertType(type.getElementType()));
  });
}

LLVM::LLVMFuncOp startFunction(ImplicitLocOpBuilder &builder,
                               FunctionOpInterface source,
                               ArrayRef<Type> parameters) {
  auto type = LLVM::LLVMFunctionType::get(builder.getType<LLVM::LLVMVoidType>(),
                                          parameters);
  auto function = LLVM::LLVMFuncOp::create(builder, source.getName(), type);
  for (NamedAttribute attribute : source->getDiscardableAttrs())
    if (attribute.getName().strref().starts_with("amp."))
      function->setAttr(attribute.getName(), attribute.getValue());
  function.setNoUnwind(true);
  builder.setInsertionPointToStart(function.addEntryBlock(builder));
  return function;
}

void finishFunction(ImplicitLocOpBuilder &builder, FunctionOpInterface source,
                    ValueRange arguments) {
  Block &body = source.front();
  for (auto [old, converted] : llvm::zip_equal(body.getArguments(), arguments))
    old.replaceAllUsesWith(
        UnrealizedConversionCastOp::create(builder, old.getType(), converted)
            .getResult(0));
  body.getTerminator()->erase();
  Block *entry = builder.getBlock();
  entry->getOperations().splice(entry->end(), body.getOperations());
  LLVM::ReturnOp::create(builder, ValueRange());
  source->erase();
}

LogicalResult convertBodies(ModuleOp code, const KernelTypeConverter &converter,
                            RewritePatternSet patterns) {
  populateMemoryPatterns(converter, patterns);
  populateSCFToControlFlowConversionPatterns(patterns);
  cf::populateControlFlowToLLVMConversionPatterns(converter, patterns);
  arith::populateArithToLLVMConversionPatterns(converter, patterns);
  populateMathToLLVMConversionPatterns(converter, patterns);
  populateVectorToLLVMConversionPatterns(converter, patterns);

  ConversionTarget target(*code.getContext());
  target.addLegalDialect("llvm", "nvvm");
  target.addLegalOp<ModuleOp, UnrealizedConversionCastOp>();
  ConversionConfig config;
  config.buildMaterializations = false;
  config.allowPatternRollback = false;
  config.foldingMode = DialectConversionFoldingMode::Never;
  if (failed(applyFullConversion(code, target, std::move(patterns), config)))
    return failure();

  SmallVector<UnrealizedConversionCastOp> casts;
  code.walk([&](UnrealizedConversionCastOp cast) { casts.push_back(cast); });
  reconcileUnrealizedCasts(casts);
  return success();
}

} // namespace ampc::codegen
