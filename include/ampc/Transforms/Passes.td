// What the graph passes share. Each phase defines its own, in pipeline order.

#ifndef AMPC_TRANSFORMS_PASSES_TD
#define AMPC_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

class Amp_Pass<string name> : Pass<name, "::mlir::ModuleOp"> {
  let dependentDialects = ["::ampc::AmpDialect"];
}

defvar PrecisionOptions = [
  Option<"level", "opt-level", "::ampc::OptLevel", "::ampc::OptLevel::O2",
         "O0, O1, O2 or O3", "::ampc::optLevelValues()">,
  Option<"dtype", "dtype", "::ampc::NarrowType", "::ampc::NarrowType::BF16",
         "f16 or bf16", "::ampc::narrowTypeValues()">
];

defvar TargetOption =
  Option<"target", "target", "::ampc::Target", "::ampc::Target()",
         "cpu, sm_80, sm_89 or sm_90">;

include "ampc/Transforms/Input/Passes.td"
include "ampc/Transforms/Simplify/Passes.td"
include "ampc/Transforms/Precision/Passes.td"
include "ampc/Transforms/Autodiff/Passes.td"
include "ampc/Transforms/Update/Passes.td"
include "ampc/Transforms/Legalize/Passes.td"
include "ampc/Transforms/Fusion/Passes.td"
include "ampc/Transforms/Memory/Passes.td"

#endif // AMPC_TRANSFORMS_PASSES_TD
