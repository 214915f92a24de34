// The phases of the pipeline, and which ops a function may hold in each.

#ifndef AMPC_DIALECT_IR_PHASES_H
#define AMPC_DIALECT_IR_PHASES_H

#include "mlir/IR/OpDefinition.h"

namespace ampc {

enum class Phase {
  /// What a front end or a user writes.
  Input,
  /// After --amp-decompose: what fusion can put in a kernel, and commands.
  Legalized,
  /// After --amp-fuse: launches, commands, and the memory that they use.
  Fused
};

template <typename Op>
struct InputPhase : mlir::OpTrait::TraitBase<Op, InputPhase> {};
template <typename Op>
struct LegalizedPhase : mlir::OpTrait::TraitBase<Op, LegalizedPhase> {};
template <typename Op>
struct FusedPhase : mlir::OpTrait::TraitBase<Op, FusedPhase> {};

/// An op of the amp dialect answers by its trait.
bool isLegalIn(Phase phase, mlir::Operation *op);

/// Reports the first op of the block, or of a loop in it, that is not legal.
mlir::LogicalResult verifyPhase(Phase phase, mlir::Block &body);

} // namespace ampc

#endif // AMPC_DIALECT_IR_PHASES_H
