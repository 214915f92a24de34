// Convolution, and the norms that go with it.

def Amp_ConvolutionOp : Amp_InputOp<"convolution", [IsCommand,
    Pure, HasGradient, Amp_MatrixOp,
    AllElementTypesMatch<["lhs", "rhs"]>]> {
  let summary = "Convolution over one, two or three dimensions, channels last";
  let description = [{
    A convolution relates an input `[batch, position..., channel]`, a weight
    `[filter, position..., channel of the group]` and an output
    `[batch, position..., filter]`. The op takes two of these shapes and gives
    the third.

    | kind | operands | result |
    |---|---|---|
    | `direct` | input, weight | the output |
    | `transposed` | output, weight | the input's gradient, which is a transposed convolution |
    | `weight` | input, output | the weight's gradient |

    `padding` gives the zeros before each dimension of the input, and then those
    after it. The latter may be negative: a transposed convolution's output
    padding is taken off them. `groups` splits the channels and the filters into
    that many separate convolutions, and `pinned` keeps the op in f32.

    A model that keeps its channels first transposes around the op, and
    `--amp-propagate-layout` cancels those transposes. A bias follows as ordinary
    arithmetic, and is fused.

    ```mlir
    %y = amp.convolution direct %x, %w strides [2, 2] dilations [1, 1]
        padding [1, 1] [1, 1] {groups = 2}
        : tensor<4x8x8x6xf32>, tensor<16x3x3x3xf32> -> tensor<4x4x4x16xf32>
    ```
  }];
  let arguments = (ins Amp_ConvolutionKind:$kind, Amp_FloatTensor:$lhs,
      Amp_FloatTensor:$rhs, DenseI64ArrayAttr:$strides,
      DenseI64ArrayAttr:$dilations, DenseI64ArrayAttr:$padding,
      DenseI64ArrayAttr:$end_padding,
      DefaultValuedOptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>, "1">
          :$groups,
      UnitAttr:$pinned);
  let results = (outs Amp_FloatTensor:$result);
  let assemblyFormat = [{
    $kind $lhs `,` $rhs `strides` $strides `dilations` $dilations
    `padding` $padding $end_padding attr-dict `:` type($lhs) `,` type($rhs) `->`
    type($result)
  }];
  let extraClassDeclaration = [{
    unsigned getNumMatrixOperands() { return 2; }

    /// The operands and the result, by the shapes that they have.
    struct Tensors {
      ::mlir::Value input, weight, output;
    };
    Tensors getTensors();

    /// The same convolution of other tensors. It gives the one that is null,
    /// with the type `result`.
    ::mlir::Value solve(::ampc::TensorBuilder &builder, Tensors known,
                        ::mlir::Type result);
  }];
  let hasVerifier = 1;
}

class Amp_NormOp<string mnemonic, list<Trait> traits = []>
    : Amp_InputOp<mnemonic, traits # [Pure, HasGradient, HasDecomposition]> {
  let results = (outs Amp_WideTensor:$result);
  let hasVerifier = 1;
}

def Amp_NormalizeOp : Amp_NormOp<"normalize",
    [AllTypesMatch<["source", "result"]>, AllTypesMatch<["scale", "shift"]>]> {
  let summary = "Batch, group or instance norm, with its scale and shift";
  let description = [{
    Gives the source a mean of zero and a variance of one over `dims`, which may
    come in any order. It then applies `scale` and `shift`, which have the
    source's rank and broadcast against it.

    The statistics take one pass over a large source. They are sums of distances
    from the mean of a small sample, so a mean far from zero costs no accuracy.
    The gradient takes one pass for all of its sums, and one for the source's.

    ```mlir
    %y = amp.normalize %x, %scale, %shift [0, 2] eps 1.0e-5
        : tensor<16x8x5xf32>, tensor<1x8x1xf32>
    ```
  }];
  let arguments = (ins Amp_WideTensor:$source, Amp_WideTensor:$scale,
                       Amp_WideTensor:$shift, DenseI64ArrayAttr:$dims,
                       F64Attr:$eps);
  let assemblyFormat = [{
    $source `,` $scale `,` $shift $dims `eps` $eps attr-dict `:` type($source)
    `,` type($scale)
  }];
}

class Amp_MomentOp<string mnemonic, string what> : Amp_NormOp<mnemonic> {
  let summary = what # " over some dimensions, which remain with a size of one";
  let description = [{
    It costs nothing beside an `amp.normalize` of the same source and `dims`, so
    it serves for running statistics.

    ```mlir
    %y = amp.}] # mnemonic # [{ %x [0, 2] : tensor<16x8x5xf32> -> tensor<1x8x1xf32>
    ```
  }];
  let arguments = (ins Amp_WideTensor:$source, DenseI64ArrayAttr:$dims);
  let assemblyFormat = [{
    $source $dims attr-dict `:` type($source) `->` type($result)
  }];
}

def Amp_MeanOp : Amp_MomentOp<"mean", "The mean">;
def Amp_VarianceOp : Amp_MomentOp<"variance", "The uncorrected variance">;
