// Matrix ops, and the layers that stay whole until they are differentiated.

def Amp_MatmulOp : Amp_InputOp<"matmul", [IsCommand,
    Pure, HasGradient, Amp_MatrixOp,
    AllElementTypesMatch<["lhs", "rhs"]>]> {
  let summary = "Matrix product, over equal leading batch dimensions";
  let description = [{
    The attribute `pinned` keeps the op in f32 at every level. With
    `amp.use_fp8 = true` or `false`, a product of plain matrices is FP8 or is
    not, whatever its size and its measured error.

    ```mlir
    %y = amp.matmul %x, %w : tensor<16x4xf32>, tensor<4x8xf32> -> tensor<16x8xf32>
    ```
  }];
  let arguments = (ins Amp_FloatTensor:$lhs, Amp_FloatTensor:$rhs,
                       UnitAttr:$pinned);
  let results = (outs Amp_FloatTensor:$result);
  let assemblyFormat = [{
    $lhs `,` $rhs attr-dict `:` type($lhs) `,` type($rhs) `->` type($result)
  }];
  let extraClassDeclaration = "unsigned getNumMatrixOperands() { return 2; }";
  let hasVerifier = 1;
}

def Amp_LinearOp : Amp_Op<"linear",
    [IsCommand,
    Pure, AllElementTypesMatch<["lhs", "rhs", "bias", "out"]>]> {
  let summary = "Internal: a matrix product with a library's epilogue";
  let description = [{
    Adds the bias to each row of the product, before it is rounded. With a second
    result, that sum goes to `before_gelu`, and `out` is its GELU in the tanh
    form. The batch dimension is one.
  }];
  let arguments = (ins Amp_FloatTensor:$lhs, Amp_FloatTensor:$rhs,
                       Amp_FloatTensor:$bias);
  let results = (outs Amp_FloatTensor:$out,
                      Optional<Amp_FloatTensor>:$before_gelu);
  let assemblyFormat = [{
    $lhs `,` $rhs `bias` $bias attr-dict `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

def Amp_AddProductOp : Amp_Op<"add_product",
    [IsCommand, Pure, AllTypesMatch<["base", "result"]>,
    AllElementTypesMatch<["lhs", "rhs"]>]> {
  let summary = "Internal: a matrix product that is added to a running sum";
  let description = [{
    The library adds to the base where it lies, if nothing else still reads it.
    The batch dimension is one.
  }];
  let arguments = (ins Amp_WideTensor:$base, Amp_FloatTensor:$lhs,
                       Amp_FloatTensor:$rhs);
  let results = (outs Amp_WideTensor:$result);
  let assemblyFormat = [{
    $base `,` $lhs `,` $rhs attr-dict `:` type($base) `,` type($lhs) `,` type($rhs)
  }];
  let hasVerifier = 1;
}

def Amp_ScaledMatmulOp : Amp_Op<"scaled_matmul",
    [IsCommand, Pure, AttrSizedOperandSegments]> {
  let summary = "Internal: a product of FP8 matrices, times their scales";
  let description = [{
    Both operands have the summed dimension last, as cuBLASLt needs, so this is
    `lhs` times the transpose of `rhs`. They are not both E5M2. The sum is f32,
    and is multiplied by each scale that is given before it is rounded.

    ```mlir
    %y = amp.scaled_matmul %x, %w times %w_scale
        : (tensor<16x32xf8E4M3FN>, tensor<8x32xf8E4M3FN>, tensor<f32>) -> tensor<16x8xbf16>
    ```
  }];
  let arguments = (ins Amp_Fp8Tensor:$lhs, Optional<Amp_ScalarOf<F32>>:$lhs_scale,
                       Amp_Fp8Tensor:$rhs, Optional<Amp_ScalarOf<F32>>:$rhs_scale);
  let results = (outs Amp_FloatTensor:$result);
  let assemblyFormat = [{
    $lhs (`times` $lhs_scale^)? `,` $rhs (`times` $rhs_scale^)? attr-dict `:`
    functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

defvar AttentionInputs = (ins Amp_FloatTensor:$query, Amp_FloatTensor:$key,
                              Amp_FloatTensor:$value);
defvar AttentionSettings = (ins F64Attr:$scale, UnitAttr:$causal,
    DefaultValuedOptionalAttr<F64Attr, "0.0">:$soft_cap,
    DefaultValuedOptionalAttr<F64Attr, "0.0">:$dropout);
defvar AttentionGradients = (outs Amp_FloatTensor:$query_gradient,
    Amp_FloatTensor:$key_gradient, Amp_FloatTensor:$value_gradient,
    Optional<Amp_FloatTensor>:$mask_gradient);
defvar OneOperandType = AllElementTypesMatch<["query", "key", "value"]>;

def Amp_AttentionOp : Amp_InputOp<"attention",
    [Pure, HasGradient, Amp_MatrixOp, OneOperandType]> {
  let summary = "Scaled dot-product attention";
  let description = [{
    Operands and result are `[batch, position, head, feature]`. Key and value
    may have fewer heads than the query: each then serves a run of its heads.
    With `soft_cap`, a scaled score `s` becomes `soft_cap * tanh(s / soft_cap)`.
    The mask is `[batch, head, query, key]`, and is added after that. If
    `causal`, query `i` sees the keys up to `i`. A query that sees no key gives
    zeros. `dropout` acts on the weights as `amp.dropout` does, and `pinned`
    keeps the op in f32.

    ```mlir
    %y = amp.attention %q, %k, %v {scale = 0.125, causal}
        : (tensor<2x16x4x64xf32>, tensor<2x16x4x64xf32>, tensor<2x16x4x64xf32>)
        -> tensor<2x16x4x64xf32>
    ```
  }];
  let arguments = !con(AttentionInputs, (ins Optional<Amp_WideTensor>:$mask),
      AttentionSettings,
      (ins DefaultValuedOptionalAttr<I64Attr, "0">:$stream, UnitAttr:$pinned));
  let results = (outs Amp_FloatTensor:$result);
  let assemblyFormat = [{
    $query `,` $key `,` $value (`mask` $mask^)? attr-dict `:`
    functional-type(operands, results)
  }];
  let extraClassDeclaration = "unsigned getNumMatrixOperands() { return 3; }";
  let hasVerifier = 1;
}

def Amp_AttentionGradOp : Amp_Op<"attention_grad", [Pure]> {
  let summary = "Internal: the gradients of the `amp.attention` that gave `out`";
  let arguments = (ins Amp_FloatTensor:$out, Amp_FloatTensor:$out_gradient);
  let results = AttentionGradients;
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

defvar FlashOptions = !con(
    (ins Optional<Amp_FloatTensor>:$mask, Optional<Amp_IndexTensor>:$lengths,
         Optional<Amp_ScalarOf<I64>>:$random_key),
    AttentionSettings,
    (ins OptionalAttr<I64Attr>:$lookback, OptionalAttr<I64Attr>:$lookahead,
         UnitAttr:$flat_rows));

class Amp_FlashOp<string mnemonic, string moreOperands>
    : Amp_Op<mnemonic,
             [Pure, IsCommand, AttrSizedOperandSegments, OneOperandType]> {
  let assemblyFormat = "$query `,` $key `,` $value" # moreOperands # [{
    (`mask` $mask^)? (`lengths` $lengths^)? (`random` $random_key^)? attr-dict
    `:` functional-type(operands, results)
  }];
  let extraClassDeclaration = [{
    bool isForCudnn() { return getStatistics().getType().getShape()[3] == 1; }
  }];
  let hasVerifier = 1;
}

def Amp_FlashAttentionOp : Amp_FlashOp<"flash_attention", ""> {
  let summary = "Internal: attention as a library call";
  let description = [{
    The backward call rebuilds the weights from `statistics`. For the CPU that
    is `[batch, head, query, 2]`: the maximum and the sum of exponentials of each
    row of scores. For cuDNN it is `[batch, head, query, 1]`: their log-sum-exp.

    The rest is for cuDNN alone, as are grouped heads, `soft_cap` and the mask's
    gradient. `lookback` and `lookahead` bound how far a query sees. The mask may
    have dimensions of size one, and rows that are longer than the keys.
    `lengths` is `[2, batch]`: how many queries and keys each sequence has. With
    `flat_rows`, a score is zero where the mask is 2^100, and keeps its gradient.
  }];
  let arguments = !con(AttentionInputs, FlashOptions);
  let results = (outs Amp_FloatTensor:$out, Amp_WideTensor:$statistics);
}

def Amp_FlashAttentionGradOp : Amp_FlashOp<"flash_attention_grad",
    " `,` $out `,` $statistics `,` $out_gradient"> {
  let summary = "Internal: the gradients of `amp.flash_attention`";
  let arguments = !con(AttentionInputs,
      (ins Amp_FloatTensor:$out, Amp_WideTensor:$statistics,
           Amp_FloatTensor:$out_gradient),
      FlashOptions);
  let results = AttentionGradients;
}

class Amp_LayerOp<string mnemonic, list<Trait> traits = []>
    : Amp_InputOp<mnemonic, traits # [Pure, SameOperandsAndResultType, HasGradient,
                                 HasDecomposition]> {
  let arguments = (ins Amp_WideTensor:$source);
  let results = (outs Amp_WideTensor:$result);
  let assemblyFormat = "$source attr-dict `:` type($source)";
}

def HasRows : PredOpTrait<"the source has at least one dimension",
    CPred<"::llvm::cast<::mlir::ShapedType>($source.getType()).getRank() > 0">>;

def Amp_SigmoidOp : Amp_LayerOp<"sigmoid"> {
  let summary = "The logistic function";
  let description = [{
    ```mlir
    %y = amp.sigmoid %x : tensor<16x8xf32>
    ```
  }];
}

def Amp_SoftmaxOp : Amp_LayerOp<"softmax", [HasRows]> {
  let summary = "Softmax along the last dimension";
  let description = [{
    ```mlir
    %y = amp.softmax %x : tensor<16x8xf32>
    ```
  }];
}

def Amp_LogSoftmaxOp : Amp_LayerOp<"log_softmax", [HasRows]> {
  let summary = "The logarithm of softmax along the last dimension";
  let description = [{
    ```mlir
    %y = amp.log_softmax %x : tensor<16x8xf32>
    ```
  }];
}

def Amp_LayerNormOp : Amp_LayerOp<"layer_norm", [HasRows]> {
  let summary = "Gives the last dimension a mean of zero and a variance of one";
  let description = [{
    A learned scale and shift follow as ordinary arithmetic, and are fused.

    ```mlir
    %y = amp.layer_norm %x eps 1.0e-5 : tensor<16x8xf32>
    ```
  }];
  let arguments = (ins Amp_WideTensor:$source, F64Attr:$eps);
  let assemblyFormat = "$source `eps` $eps attr-dict `:` type($source)";
}

def Amp_DropoutOp : Amp_LayerOp<"dropout"> {
  let summary = "Zeroes elements at random, and scales up the rest";
  let description = [{
    Keeps the elements for which `amp.random` of the same stream and shape is at
    least `rate`.

    ```mlir
    %y = amp.dropout %x rate 0.1 stream 3 : tensor<16x8xf32>
    ```
  }];
  let arguments = (ins Amp_WideTensor:$source, F64Attr:$rate, I64Attr:$stream);
  let assemblyFormat = [{
    $source `rate` $rate `stream` $stream attr-dict `:` type($source)
  }];
  let hasVerifier = 1;
}

def Amp_CrossEntropyOp : Amp_InputOp<"cross_entropy",
    [Pure, HasGradient, HasDecomposition]> {
  let summary = "Each row's negative log-likelihood of its target class";
  let description = [{
    A row whose target is `ignore` has no loss and no gradient. Any other target
    out of range fails the step.

    ```mlir
    %losses = amp.cross_entropy %logits, %targets ignore -100
        : tensor<16x8xf32>, tensor<16xi64> -> tensor<16xf32>
    ```
  }];
  let arguments = (ins Amp_WideTensor:$logits, Amp_IndexTensor:$targets,
                       OptionalAttr<I64Attr>:$ignore);
  let results = (outs Amp_WideTensor:$result);
  let assemblyFormat = [{
    $logits `,` $targets (`ignore` $ignore^)? attr-dict `:` type($logits) `,`
    type($targets) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Amp_RandomOp : Amp_InputOp<"random", [Pure, HasDecomposition]> {
  let summary = "Uniform numbers in [0, 1)";
  let description = [{
    Each is a function of the states `amp:seed` and `amp:counter`, the stream
    and the element's position, so it is recomputed wherever it is needed. Give
    independent draws different streams; negative ones are the compiler's.

    ```mlir
    %u = amp.random stream 3 : tensor<16x8xf32>
    ```
  }];
  let arguments = (ins I64Attr:$stream);
  let results = (outs Amp_WideTensor:$result);
  let assemblyFormat = "`stream` $stream attr-dict `:` type($result)";
}

def Amp_RandomKeyOp : Amp_Op<"random_key", [Pure, HasDecomposition]> {
  let summary = "Internal: the key of one stream in this step";
  let arguments = (ins I64Attr:$stream);
  let results = (outs Amp_ScalarOf<I64>:$result);
  let assemblyFormat = "`stream` $stream attr-dict";
}
