// The passes that take a step from its fp32 forward pass to planned kernels.

#ifndef AMPC_TRANSFORMS_PASSES_H
#define AMPC_TRANSFORMS_PASSES_H

#include "ampc/Dialect/IR/Ops.h"
#include "ampc/Support/TargetOption.h"
#include "mlir/Pass/Pass.h"

namespace ampc {

enum class OptLevel { O0, O1, O2, O3 };
enum class NarrowType { F16, BF16 };

/// How the two enums are spelt in a pass's options.
inline llvm::cl::ValuesClass optLevelValues() {
  return llvm::cl::values(
      clEnumValN(OptLevel::O0, "O0", "f32 throughout"),
      clEnumValN(OptLevel::O1, "O1", "16-bit matrix operands"),
      clEnumValN(OptLevel::O2, "O2", "16-bit activations, f32 master weights"),
      clEnumValN(OptLevel::O3, "O3", "16-bit activations and weights"));
}
inline llvm::cl::ValuesClass narrowTypeValues() {
  return llvm::cl::values(clEnumValN(NarrowType::F16, "f16", "IEEE half"),
                          clEnumValN(NarrowType::BF16, "bf16", "bfloat16"));
}

inline mlir::FloatType getFloatType(mlir::MLIRContext *context,
                                    NarrowType type) {
  if (type == NarrowType::F16)
    return mlir::Float16Type::get(context);
  return mlir::BFloat16Type::get(context);
}

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "ampc/Transforms/Passes.h.inc"

} // namespace ampc

#endif // AMPC_TRANSFORMS_PASSES_H
