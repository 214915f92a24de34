// The rules that an op brings with it.

#ifndef AMPC_DIALECT_IR_INTERFACES_TD
#define AMPC_DIALECT_IR_INTERFACES_TD

include "mlir/IR/OpBase.td"

class Amp_Interface<string name> : OpInterface<name> {
  let cppNamespace = "::ampc";
}

def Amp_Differentiable : Amp_Interface<"Differentiable"> {
  let description = "An op with a reverse-mode rule.";
  let methods = [
    InterfaceMethod<
      [{
        Given the first result's gradient, adds each operand's contribution to
        `adjoints`. An op with more results finds their gradients there, and
        the first may then be null.
      }],
      "void", "backpropagate",
      (ins "::ampc::Adjoints &":$adjoints, "::mlir::Value":$gradient)>
  ];
}

def Amp_Composite : Amp_Interface<"Composite"> {
  let description = "An op that stays whole until it has been differentiated.";
  let methods = [
    InterfaceMethod<[{
        Builds the op's first result from simpler ops, and replaces the uses of
        any others.
      }],
      "::mlir::Value", "decompose", (ins "::ampc::TensorBuilder &":$builder)>
  ];
}

def Amp_Bounded : Amp_Interface<"Bounded"> {
  let description = [{
    An op that says something of its first result's values. Of any other op's
    results, nothing is assumed.
  }];
  let methods = [
    InterfaceMethod<"The first result's range, given those of the operands.",
      "::ampc::Range", "inferRange",
      (ins "::llvm::ArrayRef<::ampc::Range>":$operands)>
  ];
}

def Amp_MatrixOp : Amp_Interface<"MatrixOp"> {
  let description = [{
    An op that gains from 16-bit operands. It accumulates in f32, so its result
    may be of its operands' type or f32.
  }];
  let methods = [
    InterfaceMethod<"How many of the leading operands are narrowed together.",
      "unsigned", "getNumMatrixOperands">
  ];
}

def Amp_Scatter : Amp_Interface<"Scatter"> {
  let description = [{
    An op that becomes a kernel which combines updates, in order, into a copy of
    its first operand.
  }];
  let methods = [
    InterfaceMethod<"The first operand.", "::mlir::Value", "getBase">,
    InterfaceMethod<"Each update's position along the dimension.",
      "::mlir::Value", "getIndices">,
    InterfaceMethod<"The elements to combine.", "::mlir::Value", "getUpdates">,
    InterfaceMethod<"The dimension of the positions.", "uint64_t", "getDim">,
    InterfaceMethod<"How they are combined.", "::ampc::ScatterKind", "getKind">
  ];
}

def Amp_Command : Amp_Interface<"Command"> {
  let description = [{
    An op that becomes a command of its own, such as a library call, and never
    part of a kernel. No kernel is fused across one that has side effects.
  }];
  let methods = [
    InterfaceMethod<"How an operand must lie in memory.",
      "::ampc::OperandLayout", "getOperandLayout",
      (ins "::mlir::OpOperand &":$operand)>,
    InterfaceMethod<"Whether it may wait until its result is needed.",
      "bool", "mayBePostponed">
  ];
}

#endif // AMPC_DIALECT_IR_INTERFACES_TD
