// The passes that lower kernels. Passes.td describes them.

#ifndef AMPC_CODEGEN_PASSES_H
#define AMPC_CODEGEN_PASSES_H

#include "ampc/Support/TargetOption.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace ampc {

#define GEN_PASS_DECL
#include "ampc/Codegen/Passes.h.inc"

} // namespace ampc

#endif // AMPC_CODEGEN_PASSES_H
