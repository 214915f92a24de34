// The nested module that holds lowered kernels, and its attributes.

#ifndef AMPC_CODEGEN_COMMON_LOWERED_H
#define AMPC_CODEGEN_COMMON_LOWERED_H

#include "ampc/ABI/Target.h"
#include "ampc/Analysis/LaunchBatches.h"

namespace ampc::codegen {

/// The nested module's name. Its functions follow `entriesToLower`.
inline constexpr llvm::StringLiteral kCode = "amp:code";
/// On the outer module: the name of a `Target`.
inline constexpr llvm::StringLiteral kTarget = "amp.target";
/// On the outer module: the entries that need code, if not all do.
inline constexpr llvm::StringLiteral kMissing = "amp.missing";

/// On a function: the fields of runtime::CpuKernel or runtime::CudaKernel.
inline constexpr llvm::StringLiteral kSplitsRows = "amp.splits_rows";
inline constexpr llvm::StringLiteral kSplitsColumns = "amp.splits_columns";
/// The columns and rows that one thread block takes: one pair for a kernel, or
/// a pair for each kernel of a launch batch.
inline constexpr llvm::StringLiteral kShares = "amp.shares";
inline constexpr llvm::StringLiteral kMemberShares = "amp.member_shares";
/// On a gpu.func: how many blocks must fit the registers of a multiprocessor.
inline constexpr llvm::StringLiteral kResidentBlocks = "amp.resident_blocks";

inline llvm::SmallVector<mlir::Attribute>
entriesToLower(mlir::ModuleOp module) {
  auto missing = module->getAttrOfType<mlir::ArrayAttr>(kMissing);
  return missing ? llvm::to_vector(missing) : listEntries(module);
}

/// Removes the code of any earlier lowering, and records the new target.
inline void startLowering(mlir::ModuleOp module, Target target) {
  if (mlir::Operation *code = module.lookupSymbol(kCode))
    code->erase();
  module->setAttr(kTarget,
                  mlir::StringAttr::get(module.getContext(), target.name()));
}

/// The target that `startLowering` recorded, or else the CPU.
inline Target targetOf(mlir::ModuleOp module) {
  auto name = module->getAttrOfType<mlir::StringAttr>(kTarget);
  return name ? Target::parse(name.getValue()).value_or(Target()) : Target();
}

/// The nested module, or null after an error if `producer` has not made it.
template <typename Code>
Code findCode(mlir::ModuleOp module, llvm::StringRef producer) {
  auto code = module.lookupSymbol<Code>(kCode);
  if (!code)
    mlir::emitError(module.getLoc())
        << "expected kernels lowered by " << producer;
  return code;
}

} // namespace ampc::codegen

#endif // AMPC_CODEGEN_COMMON_LOWERED_H
