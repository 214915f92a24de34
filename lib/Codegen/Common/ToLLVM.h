// The lowering to the LLVM dialect that both targets share.

#ifndef AMPC_CODEGEN_COMMON_TOLLVM_H
#define AMPC_CODEGEN_COMMON_TOLLVM_H

#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/IR/BuiltinOps.h"

namespace ampc::codegen {

/// A buffer becomes a bare pointer. A 16-bit float becomes an i16, because LLVM
/// calls a library even to select between two of them on some CPUs.
struct KernelTypeConverter : mlir::LLVMTypeConverter {
  explicit KernelTypeConverter(mlir::MLIRContext *context);
};

/// Starts an llvm.func with the name and attributes of a kernel's function, and
/// moves the builder into it.
mlir::LLVM::LLVMFuncOp startFunction(mlir::ImplicitLocOpBuilder &builder,
                                     mlir::FunctionOpInterface source,
                                     llvm::ArrayRef<mlir::Type> parameters);

/// Moves the body of `source` to the builder, with converted values for its
/// arguments, and erases `source`.
void finishFunction(mlir::ImplicitLocOpBuilder &builder,
                    mlir::FunctionOpInterface source,
                    mlir::ValueRange arguments);

void populateMemoryPatterns(const KernelTypeConverter &converter,
                            mlir::RewritePatternSet &patterns);

/// The target has an instruction that rounds to bf16, for vectors of at least
/// `nativeBF16Lanes` lanes. Narrower ones are rounded by integer arithmetic.
void populateFloatPatterns(const KernelTypeConverter &converter,
                           mlir::RewritePatternSet &patterns,
                           int64_t nativeBF16Lanes);

/// Converts the bodies of the functions, with the target's patterns added.
mlir::LogicalResult convertBodies(mlir::ModuleOp code,
                                  const KernelTypeConverter &converter,
                                  mlir::RewritePatternSet patterns);

} // namespace ampc::codegen

#endif // AMPC_CODEGEN_COMMON_TOLLVM_H
