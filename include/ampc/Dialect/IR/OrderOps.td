// Ops whose result at one position depends on a whole dimension's order.

class Amp_SortingOp<string mnemonic, list<Trait> traits>
    : Amp_Op<mnemonic, !listconcat([Pure, HasDecomposition], traits)> {
  let assemblyFormat = [{
    $source `dim` $dim attr-dict `:` type($source) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Amp_SortOp : Amp_SortingOp<"sort", [InputPhase, HasGradient]> {
  let summary = "The elements in order along one dimension, or the first few";
  let description = [{
    The sort is stable, also if `descending`. A NaN is larger than any number,
    and the two zeros are equal. A result that is shorter than the source holds
    the first elements of the order, and costs less: that is a top-k. To sort
    integers, gather by `amp.argsort`.

    ```mlir
    %top = amp.sort %x dim 1 {descending} : tensor<4x100xf32> -> tensor<4x5xf32>
    ```
  }];
  let arguments = (ins Amp_WideTensor:$source, I64Attr:$dim,
                       UnitAttr:$descending);
  let results = (outs Amp_WideTensor:$result);
}

def Amp_ArgSortOp : Amp_SortingOp<"argsort", [InputPhase]> {
  let summary = "Where `amp.sort` finds each result";
  let description = [{
    An `amp.sort` with the same source, settings and shape shares the work.

    ```mlir
    %order = amp.argsort %x dim 1 : tensor<4x100xi32> -> tensor<4x100xi64>
    ```
  }];
  let arguments = (ins Amp_NumberTensor:$source, I64Attr:$dim,
                       UnitAttr:$descending);
  let results = (outs Amp_IndexTensor:$result);
}

def Amp_SortPlacesOp : Amp_SortingOp<"sort_places",
    [AllShapesMatch<["source", "result"]>]> {
  let summary = "Internal: where `amp.sort` puts each element";
  let description = [{
    It is the inverse of an `amp.argsort` with `kept` results, and gives `kept`
    for each element that is not among them.

    ```mlir
    %places = amp.sort_places %x dim 1 {kept = 5}
        : tensor<4x100xf32> -> tensor<4x100xi32>
    ```
  }];
  let arguments = (ins Amp_WideTensor:$source, I64Attr:$dim,
                       UnitAttr:$descending, I64Attr:$kept);
  let results = (outs StaticShapeTensorOf<[I32]>:$result);
}

def Amp_SortRowsOp : Amp_Op<"sort_rows", [IsCommand, Pure]> {
  let summary = "Internal: the positions of the least keys of each row, on the CPU";
  let description = [{
    They come in ascending order of their keys, and equal keys in their own order.

    ```mlir
    %order = amp.sort_rows %keys : tensor<4x100xi32> -> tensor<4x5xi32>
    ```
  }];
  let arguments = (ins Amp_IndexTensor:$keys);
  let results = (outs StaticShapeTensorOf<[I32]>:$result);
  let assemblyFormat = "$keys attr-dict `:` type($keys) `->` type($result)";
  let hasVerifier = 1;
}

def Amp_SearchSortedOp : Amp_InputOp<"search_sorted",
    [Pure, HasDecomposition, AllElementTypesMatch<["bounds", "values"]>,
     AllShapesMatch<["values", "result"]>]> {
  let summary = "Where each value belongs among the ascending bounds of its row";
  let description = [{
    That is before the bounds that equal it, or with `right` after them. A NaN
    belongs at the end. The operands differ only in their last dimension.

    ```mlir
    %buckets = amp.search_sorted %bounds, %x
        : tensor<4x100xf32>, tensor<4x7xf32> -> tensor<4x7xi64>
    ```
  }];
  let arguments = (ins Amp_NumberTensor:$bounds, Amp_NumberTensor:$values,
                       UnitAttr:$right);
  let results = (outs Amp_IndexTensor:$result);
  let assemblyFormat = [{
    $bounds `,` $values attr-dict `:` type($bounds) `,` type($values) `->`
    type($result)
  }];
  let hasVerifier = 1;
}

def Amp_ScanOp : Amp_InputOp<"scan",
    [Pure, HasGradient, HasDecomposition, SameOperandsAndResultType]> {
  let summary = "Combines each element with all before it along one dimension";
  let description = [{
    `max` and `min` propagate NaN, and give their gradient to the latest of equal
    elements. `logsumexp` needs f32.

    ```mlir
    %y = amp.scan sum %x dim 1 : tensor<4x100xf32>
    ```
  }];
  let arguments = (ins Amp_ScanKind:$kind, Amp_NumberTensor:$source,
                       I64Attr:$dim);
  let results = (outs Amp_NumberTensor:$result);
  let assemblyFormat = "$kind $source `dim` $dim attr-dict `:` type($source)";
  let hasVerifier = 1;
}
