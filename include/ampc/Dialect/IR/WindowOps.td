// Ops that read a fixed neighbourhood along some dimensions. Each names those
// in `dims` and keeps the rank, so it works in any layout.

class Amp_SpatialOp<string mnemonic, list<Trait> traits>
    : Amp_InputOp<mnemonic, !listconcat([Pure, HasDecomposition], traits)> {
  let hasVerifier = 1;
}

defvar Spatial = (ins Amp_WideTensor:$source, DenseI64ArrayAttr:$dims);
defvar Windows = (ins OptionalAttr<DenseI64ArrayAttr>:$window,
                      OptionalAttr<DenseI64ArrayAttr>:$strides,
                      OptionalAttr<DenseI64ArrayAttr>:$padding,
                      OptionalAttr<DenseI64ArrayAttr>:$dilation);

class Amp_WindowOp<string mnemonic, list<Trait> traits = [HasGradient]>
    : Amp_SpatialOp<mnemonic, traits> {
  let arguments = !con(Spatial, Windows);
  let results = (outs Amp_WideTensor:$result);
  let assemblyFormat = [{
    $source $dims (`window` $window^)? (`strides` $strides^)?
    (`padding` $padding^)? (`dilation` $dilation^)? attr-dict `:` type($source)
    `->` type($result)
  }];
}

def Amp_MaxPoolOp : Amp_WindowOp<"max_pool"> {
  let summary = "The largest element of each window";
  let description = [{
    Each setting has one number for each of `dims`. `strides` and `dilation`
    default to one, and `padding`, which is at both ends, to zero. The result's
    shape may count a last window that runs past the padding. With no `window`
    the pooling is adaptive: of `n` results from `m` elements, result `i` covers
    `[floor(i * m / n), ceil((i + 1) * m / n))`.

    The gradient goes to the one element that `amp.argmax_pool` names.

    ```mlir
    %y = amp.max_pool %x [1, 2] window [3, 3] strides [2, 2] padding [1, 1]
        : tensor<4x8x8x16xf32> -> tensor<4x4x4x16xf32>
    ```
  }];
}

def Amp_ArgMaxPoolOp : Amp_WindowOp<"argmax_pool", []> {
  let summary = "Where `amp.max_pool` finds each result";
  let description = [{
    The position is row-major over `dims`, in their given order. Of equal
    elements the first wins. A NaN beats any number, and the last NaN wins.

    ```mlir
    %i = amp.argmax_pool %x [1] window [2] strides [2]
        : tensor<4x8xf32> -> tensor<4x4xi64>
    ```
  }];
  let results = (outs Amp_IndexTensor:$result);
}

def Amp_AvgPoolOp : Amp_WindowOp<"avg_pool"> {
  let summary = "The mean of each window";
  let description = [{
    The windows are those of `amp.max_pool`. Each sum is divided by the number
    of elements in it; with `count_padding`, by that of elements and padding; and
    with `divisor`, by that.

    ```mlir
    %y = amp.avg_pool %x [1] window [3] padding [1] {count_padding}
        : tensor<4x8xf32> -> tensor<4x8xf32>
    ```
  }];
  let arguments = !con(Spatial, Windows,
      (ins UnitAttr:$count_padding, OptionalAttr<I64Attr>:$divisor));
}

def Amp_UnfoldOp : Amp_WindowOp<"unfold"> {
  let summary = "The elements of each window, one window after another";
  let description = [{
    The windows are those of `amp.max_pool`, but `window` is required. Padding
    reads as zero.

    ```mlir
    %y = amp.unfold %x [0] window [3] strides [2] : tensor<7xf32> -> tensor<9xf32>
    ```
  }];
}

def Amp_FoldOp : Amp_WindowOp<"fold"> {
  let summary = "Adds each element to the position that `amp.unfold` takes it from";
  let description = [{
    ```mlir
    %x = amp.fold %y [0] window [3] strides [2] : tensor<9xf32> -> tensor<7xf32>
    ```
  }];
}

def Amp_ResizeOp : Amp_SpatialOp<"resize", [HasGradient]> {
  let summary = "Resamples to a larger or smaller size";
  let description = [{
    Samples where PyTorch's `interpolate` does. `scales` are its scale factors,
    which differ from the ratios of the sizes when those have been rounded down.
    `align_corners` and `antialias` are for `linear` and `cubic` alone.

    ```mlir
    %y = amp.resize linear %x [1, 2] {align_corners}
        : tensor<4x8x8x16xf32> -> tensor<4x15x15x16xf32>
    ```
  }];
  let arguments = !con((ins Amp_Sampling:$sampling), Spatial,
      (ins OptionalAttr<DenseF64ArrayAttr>:$scales, UnitAttr:$align_corners,
           UnitAttr:$antialias));
  let results = (outs Amp_WideTensor:$result);
  let assemblyFormat = [{
    $sampling $source $dims (`scales` $scales^)? attr-dict `:` type($source) `->`
    type($result)
  }];
}

def Amp_ReflectPadOp : Amp_SpatialOp<"reflect_pad",
    [HasGradient, SameOperandsAndResultElementType]> {
  let summary = "Pads with a mirror image, which does not repeat the edge";
  let description = [{
    `before` is the padding at the start of each of `dims`, and the result's
    shape gives that at the end. A negative amount cuts. Other kinds of padding
    are an `amp.concat`.

    ```mlir
    %y = amp.reflect_pad %x [1] before [2] : tensor<4x8xf32> -> tensor<4x11xf32>
    ```
  }];
  let arguments = (ins Amp_Tensor:$source, DenseI64ArrayAttr:$dims,
                       DenseI64ArrayAttr:$before);
  let results = (outs Amp_Tensor:$result);
  let assemblyFormat = [{
    $source $dims `before` $before attr-dict `:` type($source) `->` type($result)
  }];
}

def Amp_ReverseOp : Amp_SpatialOp<"reverse",
    [HasGradient, SameOperandsAndResultType]> {
  let summary = "Reverses the order of positions along some dimensions";
  let description = [{
    ```mlir
    %y = amp.reverse %x [0, 1] : tensor<4x8xf32>
    ```
  }];
  let arguments = (ins Amp_Tensor:$source, DenseI64ArrayAttr:$dims);
  let results = (outs Amp_Tensor:$result);
  let assemblyFormat = "$source $dims attr-dict `:` type($source)";
}
