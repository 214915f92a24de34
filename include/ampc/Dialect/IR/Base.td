// The dialect, and the types and enums that its ops share.

#ifndef AMPC_DIALECT_IR_BASE_TD
#define AMPC_DIALECT_IR_BASE_TD

include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"

def Amp_Dialect : Dialect {
  let name = "amp";
  let cppNamespace = "::ampc";
  let summary = "A training step, from its fp32 forward pass to planned kernels";
  let description = [{
    Elementwise work uses `arith` and `math` on tensors of one shape. This
    dialect adds structure and training. Ops marked *internal* are made by
    passes: they are no part of the input format, and may change.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::func::FuncDialect",
                           "::mlir::math::MathDialect"];
  let hasConstantMaterializer = 1;
  let hasOperationAttrVerify = 1;
}

// The phases in which an op may stand in a function. Phases.h explains them.
class Amp_PhaseTrait<string name> : NativeOpTrait<name> {
  let cppNamespace = "::ampc";
}
def InputPhase : Amp_PhaseTrait<"InputPhase">;
def LegalizedPhase : Amp_PhaseTrait<"LegalizedPhase">;
def FusedPhase : Amp_PhaseTrait<"FusedPhase">;

// An op that only passes make.
class Amp_Op<string mnemonic, list<Trait> traits = []>
    : Op<Amp_Dialect, mnemonic, traits>;
// An op of the input format, which later releases must go on reading.
class Amp_InputOp<string mnemonic, list<Trait> traits = []>
    : Amp_Op<mnemonic, traits # [InputPhase]>;

def Amp_Tensor : StaticShapeTensorOf<[F32, F16, BF16, F8E4M3FN, F8E5M2, I64,
                                      I32, I1]>;
def Amp_Fp8Tensor : StaticShapeTensorOf<[F8E4M3FN, F8E5M2]>;
def Amp_FloatTensor : StaticShapeTensorOf<[F32, F16, BF16]>;
def Amp_WideTensor : StaticShapeTensorOf<[F32]>;
def Amp_NumberTensor : StaticShapeTensorOf<[F32, I64, I32]>;
def Amp_IndexTensor : StaticShapeTensorOf<[I64, I32]>;
def Amp_BoolTensor : StaticShapeTensorOf<[I1]>;

class Amp_ScalarOf<Type element>
    : 0DTensorOf<[element]>,
      BuildableType<"::mlir::RankedTensorType::get({}, " #
                    element.builderCall # ")">;

class Amp_Enum<string name, string summary, list<string> cases>
    : I32EnumAttr<name, summary,
              !foreach(i, !range(cases),
                       I32EnumAttrCase<cases[i], i, !tolower(cases[i])>)> {
  let cppNamespace = "::ampc";
}

def Amp_Role : Amp_Enum<"Role", "what a state is for",
    ["Parameter", "Buffer", "Moment", "Hyperparameter", "Control", "Cache",
     "Constant"]>;
def Amp_Algorithm : Amp_Enum<"Algorithm", "an optimizer's update rule",
    ["SGD", "Adam", "AdamW", "RMSprop", "Custom"]>;
def Amp_Combiner : Amp_Enum<"Combiner", "how a reduction combines elements",
    ["Sum", "Max", "Min"]>;
def Amp_ScanKind : Amp_Enum<"ScanKind", "how a scan combines elements",
    ["Sum", "Product", "Max", "Min", "LogSumExp"]>;
def Amp_ScatterKind : Amp_Enum<"ScatterKind", "how a scatter combines elements",
    ["Sum", "Product", "Max", "Min"]>;
def Amp_Sampling : Amp_Enum<"Sampling", "how a resize reads between elements",
    ["Nearest", "Nearest_Exact", "Linear", "Cubic"]>;
def Amp_ConvolutionKind : Amp_Enum<"ConvolutionKind",
    "which of its three tensors a convolution gives",
    ["Direct", "Transposed", "Weight"]>;
def Amp_Cell : Amp_Enum<"Cell", "the cell of a recurrent layer",
    ["LSTM", "GRU", "Tanh", "Relu"]>;
def Amp_Width : Amp_Enum<"Width", "how much of a matrix op is f32",
    ["Narrow", "Wide_Result", "Wide"]>;
def Amp_Section : Amp_Enum<"Section", "a part of a step's function",
    ["Kept", "Recomputed", "Backward"]>;
def Amp_Exchange : Amp_Enum<"Exchange", "how ranks exchange parts of tensors",
    ["Reduce_Scatter", "All_Gather"]>;
def Amp_ProbeRole : Amp_Enum<"ProbeRole", "what a probed value is",
    ["Given", "Constant", "Computed", "Operand", "Product", "Outcome"]>;

#endif // AMPC_DIALECT_IR_BASE_TD
