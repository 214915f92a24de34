#ifndef AMPC_DIALECT_IR_OPS_TD
#define AMPC_DIALECT_IR_OPS_TD

include "ampc/Dialect/IR/Base.td"
include "ampc/Dialect/IR/Interfaces.td"
include "mlir/IR/BuiltinAttributeInterfaces.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

defvar HasGradient = DeclareOpInterfaceMethods<Amp_Differentiable>;
defvar HasDecomposition = DeclareOpInterfaceMethods<Amp_Composite>;
def IsCommand : TraitList<[DeclareOpInterfaceMethods<Amp_Command>,
                           LegalizedPhase, FusedPhase]>;
defvar UsesSymbols = DeclareOpInterfaceMethods<SymbolUserOpInterface>;

include "ampc/Dialect/IR/TrainingOps.td"
include "ampc/Dialect/IR/FunctionOps.td"
include "ampc/Dialect/IR/StructureOps.td"
include "ampc/Dialect/IR/NetworkOps.td"
include "ampc/Dialect/IR/ConvolutionOps.td"
include "ampc/Dialect/IR/WindowOps.td"
include "ampc/Dialect/IR/OrderOps.td"
include "ampc/Dialect/IR/RecurrentOps.td"
include "ampc/Dialect/IR/CollectiveOps.td"
include "ampc/Dialect/IR/ProbeOps.td"
include "ampc/Dialect/IR/KernelOps.td"

#endif // AMPC_DIALECT_IR_OPS_TD
