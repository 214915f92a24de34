// Ops that notice a value which is not finite, and find where it arose.

def Amp_CheckOp : Amp_Op<"check"> {
  let summary = "Internal: fails the forward pass unless every element is finite";
  let arguments = (ins Amp_FloatTensor:$value);
  let assemblyFormat = "$value attr-dict `:` type($value)";
}

defvar ProbeLabel = (ins Amp_ProbeRole:$role, StrAttr:$op,
                         DefaultValuedOptionalStrAttr<StrAttr, "">:$subject,
                         UnitAttr:$narrow);

def Amp_ProbeOp : Amp_Op<"probe"> {
  let summary = "Internal: a value that a replay measures";
  let description = [{
    | role | the value, or with `gradient` its gradient |
    |---|---|
    | `given` | an input or a state, which `subject` names |
    | `constant` | a constant that is not finite, as in a mask |
    | `operand`, `product` | an operand or the result of the matrix op `subject` |
    | `computed` | the result of any other op; as a gradient, an operand of it |
    | `outcome` | the loss or an output; as a gradient, a parameter or an input |

    `narrow` says that the step stores it in 16 bits, and `range` is what the
    analysis predicts.
  }];
  let arguments = !con((ins Amp_FloatTensor:$value), ProbeLabel,
      (ins UnitAttr:$gradient, OptionalAttr<DenseF64ArrayAttr>:$range));
  let assemblyFormat = "$role $value attr-dict `:` type($value)";
}

def Amp_TapOp : Amp_Op<"tap", [Pure, Elementwise, SameOperandsAndResultType,
                               HasGradient, HasDecomposition]> {
  let summary = "Internal: its operand, whose gradient gets an `amp.probe`";
  let arguments = !con((ins Amp_FloatTensor:$source), ProbeLabel);
  let results = (outs Amp_FloatTensor:$result);
  let assemblyFormat = "$role $source attr-dict `:` type($source)";
}
