#ifndef AMPC_DIALECT_OPS_TD
#define AMPC_DIALECT_OPS_TD

include "ampc/Dialect/Base.td"
include "ampc/Dialect/Interfaces.td"
include "mlir/IR/BuiltinAttributeInterfaces.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

defvar HasGradient = DeclareOpInterfaceMethods<Amp_Differentiable>;
defvar HasDecomposition = DeclareOpInterfaceMethods<Amp_Composite>;
defvar UsesSymbols = DeclareOpInterfaceMethods<SymbolUserOpInterface>;

include "ampc/Dialect/TrainingOps.td"
include "ampc/Dialect/StructureOps.td"
include "ampc/Dialect/NetworkOps.td"
include "ampc/Dialect/ConvolutionOps.td"
include "ampc/Dialect/WindowOps.td"
include "ampc/Dialect/OrderOps.td"
include "ampc/Dialect/RecurrentOps.td"
include "ampc/Dialect/RankOps.td"
include "ampc/Dialect/ProbeOps.td"
include "ampc/Dialect/KernelOps.td"

#endif // AMPC_DIALECT_OPS_TD
