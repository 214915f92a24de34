// Ops whose result at one position depends on a whole dimension's order.

class Amp_SortingOp<string mnemonic, list<Trait> traits>
    : Amp_InputOp<mnemonic, !listconcat([Pure, HasDecomposition], traits)> {
  let assemblyFormat = [{
    $source `dim` $dim attr-dict `:` type($source) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Amp_SortOp : Amp_SortingOp<"sort", [HasGradient]> {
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

def Amp_ArgSortOp : Amp_SortingOp<"argsort", []> {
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
