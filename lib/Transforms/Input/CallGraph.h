// Checks what a module will hold once its calls are inlined.

#ifndef AMPC_LIB_TRANSFORMS_INPUT_CALLGRAPH_H
#define AMPC_LIB_TRANSFORMS_INPUT_CALLGRAPH_H

#include "ModuleUtils.h"

namespace ampc {

/// Follows the calls of the entry point and of each update rule. They must end,
/// stay within the limit on ops, and store only what their place allows.
mlir::LogicalResult verifyCallGraph(mlir::func::FuncOp entry,
                                    const StateTable &states);

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_INPUT_CALLGRAPH_H
