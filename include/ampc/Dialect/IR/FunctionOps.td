// Calls of the module's own functions, and gradients within the forward pass.

def Amp_CallOp : Amp_InputOp<"call", [UsesSymbols]> {
  let summary = "Calls a private function of the module";
  let description = [{
    `backward` names the function that gives the call's gradient, in place of
    the derivative of its body. That takes the call's operands, its results, and
    an f32 gradient for each float result. It returns an f32 gradient for each
    float operand. It sees true gradients, with no loss scale. Whatever else it
    needs from the forward pass, make a further result.

    With `recompute`, the backward pass runs the body again, so that the body's
    activations need not be kept. No result changes.

    ```mlir
    %y = amp.call @round(%x) backward @pass_through : (tensor<8xf32>) -> tensor<8xf32>
    %h = amp.call @block(%y) recompute : (tensor<8xf32>) -> tensor<8xf32>
    ```
  }];
  let arguments = (ins FlatSymbolRefAttr:$callee, Variadic<Amp_Tensor>:$inputs,
                       OptionalAttr<FlatSymbolRefAttr>:$backward,
                       UnitAttr:$recompute);
  let results = (outs Variadic<Amp_Tensor>:$outputs);
  let assemblyFormat = [{
    $callee `(` $inputs `)` (`backward` $backward^)? (`recompute` $recompute^)?
    attr-dict `:` functional-type($inputs, $outputs)
  }];
}

def Amp_GradientOp : Amp_InputOp<"gradient", [Pure, AttrSizedOperandSegments]> {
  let summary = "The gradients of some values with respect to others";
  let description = [{
    As `torch.autograd.grad` with `create_graph=True`: `with` gives the gradient
    of each output, and the results can be differentiated again. An input that no
    output depends on gets zeros. Attention and recurrent layers may not lie
    between the inputs and the outputs.

    ```mlir
    %slope = amp.gradient (%score) with (%one) to (%x)
        : (tensor<f32>, tensor<f32>, tensor<16x8xf32>) -> tensor<16x8xf32>
    ```
  }];
  let arguments = (ins Variadic<Amp_WideTensor>:$outputs,
                       Variadic<Amp_WideTensor>:$output_gradients,
                       Variadic<Amp_WideTensor>:$inputs);
  let results = (outs Variadic<Amp_WideTensor>:$input_gradients);
  let assemblyFormat = [{
    ` ` `(` $outputs `)` `with` ` ` `(` $output_gradients `)` `to` ` ` `(` $inputs `)`
    attr-dict `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

def Amp_CustomGradientOp : Amp_Op<"custom_gradient",
    [Pure, HasGradient, UsesSymbols, AttrSizedOperandSegments]> {
  let summary = "Internal: the results of an inlined call that has a `backward`";
  let description = [{
    Each result is one of `values`. Their gradients go through the function to
    `inputs`, and none goes to `values`.
  }];
  let arguments = (ins FlatSymbolRefAttr:$backward, Variadic<Amp_Tensor>:$inputs,
                       Variadic<Amp_Tensor>:$values);
  let results = (outs Variadic<Amp_Tensor>:$outputs);
  let assemblyFormat = [{
    $backward `(` $inputs `)` `gives` ` ` `(` $values `)` attr-dict `:`
    functional-type(operands, results)
  }];
}

def Amp_SectionOp : Amp_Op<"section", [LegalizedPhase]> {
  let summary = "Internal: says what the ops up to the next such op belong to";
  let description = [{
    A `recomputed` section is the body of one `amp.call ... recompute`. Passes
    rewrite ops where they stand, so the sections last until fusion.
  }];
  let arguments = (ins Amp_Section:$kind);
  let assemblyFormat = "$kind attr-dict";
}
