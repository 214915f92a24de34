// Ops that move, pick and combine elements.

class Amp_ViewOp<string mnemonic>
    : Amp_InputOp<mnemonic, [LegalizedPhase,
    Pure, SameOperandsAndResultElementType, HasGradient]> {
  let results = (outs Amp_Tensor:$result);
  let hasVerifier = 1;
  let hasFolder = 1;
}

def Amp_ReshapeOp : Amp_ViewOp<"reshape"> {
  let summary = "The same elements, in row-major order, in another shape";
  let description = [{
    ```mlir
    %y = amp.reshape %x : tensor<2x6xf32> -> tensor<3x4xf32>
    ```
  }];
  let arguments = (ins Amp_Tensor:$source);
  let assemblyFormat = "$source attr-dict `:` type($source) `->` type($result)";
}

def Amp_TransposeOp : Amp_ViewOp<"transpose"> {
  let summary = "Reorders dimensions";
  let description = [{
    Dimension `i` of the result is dimension `permutation[i]` of the source.

    ```mlir
    %y = amp.transpose %x [1, 0] : tensor<2x6xf32> -> tensor<6x2xf32>
    ```
  }];
  let arguments = (ins Amp_Tensor:$source, DenseI64ArrayAttr:$permutation);
  let assemblyFormat = [{
    $source $permutation attr-dict `:` type($source) `->` type($result)
  }];
}

def Amp_BroadcastOp : Amp_ViewOp<"broadcast"> {
  let summary = "Repeats elements along new leading dimensions and those of size one";
  let description = [{
    ```mlir
    %y = amp.broadcast %bias : tensor<8xf32> -> tensor<16x8xf32>
    ```
  }];
  let arguments = (ins Amp_Tensor:$source);
  let assemblyFormat = "$source attr-dict `:` type($source) `->` type($result)";
}

def Amp_SliceOp : Amp_ViewOp<"slice"> {
  let summary = "A run of positions along one dimension";
  let description = [{
    ```mlir
    %y = amp.slice %x dim 1 from 2 : tensor<2x6xf32> -> tensor<2x3xf32>
    ```
  }];
  let arguments = (ins Amp_Tensor:$source, I64Attr:$dim, I64Attr:$start);
  let assemblyFormat = [{
    $source `dim` $dim `from` $start attr-dict `:` type($source) `->`
    type($result)
  }];
}

def Amp_ConcatOp : Amp_ViewOp<"concat"> {
  let summary = "Joins tensors along one dimension";
  let description = [{
    To pad, join with a constant.

    ```mlir
    %y = amp.concat %a, %b dim 0 : tensor<2xf32>, tensor<3xf32> -> tensor<5xf32>
    ```
  }];
  let arguments = (ins Variadic<Amp_Tensor>:$pieces, I64Attr:$dim);
  let assemblyFormat = [{
    $pieces `dim` $dim attr-dict `:` type($pieces) `->` type($result)
  }];
}

def Amp_IotaOp : Amp_InputOp<"iota", [LegalizedPhase,
    Pure]> {
  let summary = "Each element's position along one dimension";
  let description = [{
    ```mlir
    %columns = amp.iota dim 1 : tensor<2x6xi64>
    ```
  }];
  let arguments = (ins I64Attr:$dim);
  let results = (outs Amp_IndexTensor:$result);
  let assemblyFormat = "`dim` $dim attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Amp_GatherOp : Amp_InputOp<"gather", [LegalizedPhase,
    Pure, HasGradient,
    AllElementTypesMatch<["source", "result"]>,
    AllShapesMatch<["indices", "result"]>]> {
  let summary = "Picks positions along one dimension";
  let description = [{
    With `dim 0`, `result[i, j] = source[indices[i, j], j]`. The indices have
    the source's size in every other dimension; an embedding broadcasts its
    tokens, which costs nothing. An index out of range fails the step.

    ```mlir
    %y = amp.gather %table, %tokens dim 0
        : tensor<97x8xf32>, tensor<16x8xi64> -> tensor<16x8xf32>
    ```
  }];
  let arguments = (ins Amp_Tensor:$source, Amp_IndexTensor:$indices,
                       I64Attr:$dim);
  let results = (outs Amp_Tensor:$result);
  let assemblyFormat = [{
    $source `,` $indices `dim` $dim attr-dict `:` type($source) `,`
    type($indices) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Amp_ScatterAddOp : Amp_InputOp<"scatter_add", [LegalizedPhase,
    Pure, HasGradient, Amp_Scatter,
    AllTypesMatch<["base", "result"]>,
    AllShapesMatch<["indices", "updates"]>]> {
  let summary = "Adds to the positions that a gather would pick";
  let description = [{
    Updates to one position are added in order, so the result repeats exactly.

    ```mlir
    %y = amp.scatter_add %table, %tokens, %rows dim 0
        : tensor<97x8xf32>, tensor<16x8xi64>, tensor<16x8xf32>
    ```
  }];
  let arguments = (ins Amp_WideTensor:$base, Amp_IndexTensor:$indices,
                       Amp_WideTensor:$updates, I64Attr:$dim);
  let results = (outs Amp_WideTensor:$result);
  let assemblyFormat = [{
    $base `,` $indices `,` $updates `dim` $dim attr-dict `:` type($base) `,`
    type($indices) `,` type($updates)
  }];
  let extraClassDeclaration = [{
    ScatterKind getKind() { return ScatterKind::Sum; }
  }];
  let hasVerifier = 1;
}

class Amp_CombiningScatterOp<string mnemonic, list<Trait> traits>
    : Amp_Op<mnemonic, traits # [Pure,
    AllTypesMatch<["base", "result"]>,
    AllElementTypesMatch<["base", "updates"]>,
    AllShapesMatch<["indices", "updates"]>]> {
  dag commonArguments = (ins Amp_ScatterKind:$kind, Amp_NumberTensor:$base,
                             Amp_IndexTensor:$indices,
                             Amp_NumberTensor:$updates, I64Attr:$dim);
  let results = (outs Amp_NumberTensor:$result);
  let assemblyFormat = [{
    $kind $base `,` $indices `,` $updates `dim` $dim attr-dict `:` type($base)
    `,` type($indices) `,` type($updates)
  }];
  let hasVerifier = 1;
}

def Amp_ScatterReduceOp : Amp_CombiningScatterOp<"scatter_reduce",
    [InputPhase, HasGradient, HasDecomposition]> {
  let summary = "Combines updates with the positions that a gather would pick";
  let description = [{
    The kind is `sum`, `product`, `max` or `min`. Updates to one position are
    combined in order. With `exclude_base`, a position that has updates starts
    from the first of them. `max` and `min` propagate NaN. As in PyTorch, they
    share their gradient evenly among ties, and an equal element of the base
    counts as a tie even if it is excluded.

    ```mlir
    %y = amp.scatter_reduce max %zeros, %nodes, %messages dim 0 {exclude_base}
        : tensor<97x8xf32>, tensor<16x8xi64>, tensor<16x8xf32>
    ```
  }];
  let arguments = !con(commonArguments, (ins UnitAttr:$exclude_base));
}

def Amp_ScatterCombineOp : Amp_CombiningScatterOp<"scatter_combine",
    [LegalizedPhase, Amp_Scatter]> {
  let summary = "Internal: an `amp.scatter_reduce` that includes its base";
  let arguments = commonArguments;
}

def Amp_ReduceOp : Amp_InputOp<"reduce",
    [LegalizedPhase,
    Pure, SameOperandsAndResultElementType, HasGradient]> {
  let summary = "Combines elements along some dimensions, and drops those";
  let description = [{
    `dims` ascend. `max` and `min` propagate NaN, and share their gradient
    evenly among ties.

    ```mlir
    %y = amp.reduce sum %x [1] : tensor<2x6xf32> -> tensor<2xf32>
    ```
  }];
  let arguments = (ins Amp_Combiner:$combiner, Amp_NumberTensor:$source,
                       DenseI64ArrayAttr:$dims);
  let results = (outs Amp_NumberTensor:$result);
  let assemblyFormat = [{
    $combiner $source $dims attr-dict `:` type($source) `->` type($result)
  }];
  let hasVerifier = 1;
  let hasFolder = 1;
}

def Amp_BlockSumOp : Amp_Op<"block_sum", [LegalizedPhase, Pure, HasGradient]> {
  let summary = "Internal: sums each column over each block of rows";
  let description = [{
    One stage of a column reduction. The last block may be short.

    ```mlir
    %y = amp.block_sum %x rows 32 : tensor<70x8xf32> -> tensor<3x8xf32>
    ```
  }];
  let arguments = (ins Amp_WideTensor:$source,
                       ConfinedAttr<I64Attr, [IntPositive]>:$block_rows);
  let results = (outs Amp_WideTensor:$result);
  let assemblyFormat = [{
    $source `rows` $block_rows attr-dict `:` type($source) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Amp_DetachOp : Amp_InputOp<"detach", [Pure, SameOperandsAndResultType]> {
  let summary = "Its operand, through which no gradient flows";
  let description = [{
    ```mlir
    %y = amp.detach %x : tensor<8xf32>
    ```
  }];
  let arguments = (ins Amp_Tensor:$source);
  let results = (outs Amp_Tensor:$result);
  let assemblyFormat = "$source attr-dict `:` type($source)";
}
