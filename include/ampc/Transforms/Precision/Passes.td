// The passes that choose which values are 16-bit, and watch them.

def ChoosePrecision : Amp_Pass<"amp-choose-precision"> {
  let summary = "Decides how much of each matrix op stays f32, and why";
  let description = [{
    Changes no type. Afterwards each matrix op has a name, which is its module
    and its number among that module's matrix ops, and a width with its reason.
    The width follows from pins, from the repairs in `widen` and `widen-result`,
    from the ranges of the operands, and from the digits that the result's users
    need. A product that gives logits is marked for `--amp-center-logits`.
    A name that no op has is ignored, since another trace of the model may have
    that op. In f16, a tiny constant factor of the loss also gives the module an
    `amp.seed_boost`, by which a dynamic scale is multiplied.

    ```mlir
    %angles = amp.matmul %positions, %frequencies
    %y = math.cos %angles
    ```
    gains
    ```mlir
    {amp.op = "rotary#0", amp.width = "wide",
     amp.reason = "an operand holds positions up to 1023 steps from zero, ..."}
    ```
  }];
  let options = PrecisionOptions # [
    TargetOption,
    ListOption<"widen", "widen", "std::string", "The ops that are all f32">,
    ListOption<"widenResult", "widen-result", "std::string",
               "The ops whose result is f32">
  ];
}

def ChooseFp8 : Amp_Pass<"amp-choose-fp8"> {
  let summary = "Marks the products that are to have FP8 operands";
  let description = [{
    Follows `--amp-choose-precision`, and changes no type. It takes each product of
    plain matrices that nothing has widened, that gives no logits, and whose three
    sizes have a harmonic mean of at least `size`. That mean is in proportion to the
    arithmetic for each byte moved. `amp.use_fp8` overrides the size, the logits and
    `no-fp8`. A target without FP8 gets no marks, and a fallback that says so.

    ```mlir
    %y = amp.matmul %x, %w : ... -> tensor<4096x2048xf32>
    ```
    gains
    ```mlir
    {amp.fp8 = "tensor"}
    ```
  }];
  let options = [
    TargetOption,
    Option<"size", "size", "int64_t", "1024",
           "The least mean of a product's sizes, or 0 to take none by its size">,
    ListOption<"rowScales", "row-scales", "std::string",
               "The ops whose transposed copies have a scale for each row">,
    ListOption<"noFp8", "no-fp8", "std::string", "The ops that stay 16-bit">
  ];
}

def AssignPrecision : Amp_Pass<"amp-assign-precision"> {
  let summary = "Stores values in 16 bits where that is safe";
  let description = [{
    Gives each matrix op the width that `--amp-choose-precision` chose, and
    chooses likewise for any that has none. All other arithmetic stays f32. Each
    cast sits at the source of a chain of views, so the views stay free.

    ```mlir
    %y = amp.matmul %x, %w : ... -> tensor<16x8xf32>
    ```
    becomes
    ```mlir
    %x16 = arith.truncf %x
    %w16 = arith.truncf %w
    %y16 = amp.matmul %x16, %w16 : ... -> tensor<16x8xbf16>
    %y = arith.extf %y16
    ```
  }];
  let options = PrecisionOptions # [TargetOption];
}

def CheckOverflow : Amp_Pass<"amp-check-overflow"> {
  let summary = "Checks the f16 values whose overflow a later op could hide";
  let description = [{
    Afterwards an overflow at any f16 store of the forward pass makes a checked
    value non-finite. A value needs no check if its range fits, or if its
    infinity is sure to reach a checked one. The loss does not serve as a check,
    since a loss that is not finite skips no update by itself.

    ```mlir
    %y16 = amp.matmul %x16, %w16
    %z = math.tanh %y
    ```
    gains, for all three of its f16 values,
    ```mlir
    amp.check %y16
    ```
  }];
}

def ZeroIgnoredRows : Amp_Pass<"amp-zero-ignored-rows"> {
  let summary = "Gives zeros to a vocabulary's product where the label is ignored";
  let description = [{
    Afterwards a 16-bit product with many columns, which only a cross-entropy
    reads, has zeros in the rows of its left operand whose label is ignored. The
    CPU's integer products skip those rows. Views, casts, a bias, a scale and a
    soft cap may lie between the two ops.

    ```mlir
    %y = amp.matmul %h, %w
    %l = amp.cross_entropy %y, %labels ignore -100
    ```
    becomes, in short,
    ```mlir
    %y = amp.matmul select(%labels == -100, 0, %h), %w
    %l = amp.cross_entropy %y, %labels ignore -100
    ```
  }];
}

def CenterLogits : Amp_Pass<"amp-center-logits"> {
  let summary = "Takes the logits' common offset out before they are rounded";
  let description = [{
    Afterwards each 16-bit product with `amp.logits` reads its weight less a mean
    over the classes. That moves each row of the result by one number, which is
    added back in f32 unless only softmaxes read it. The pass follows
    `--amp-differentiate`, so the backward pass can keep the weight as it is, and
    the centered copy dies with the product.

    ```mlir
    %w16 = arith.truncf %w
    %y16 = amp.matmul %h16, %w16 {amp.logits = "absolute"}
    %y = arith.extf %y16
    ```
    becomes, in short,
    ```mlir
    %w16 = arith.truncf (%w - %mean)
    %y16 = amp.matmul %h16, %w16
    %y = arith.extf %y16 + sum(%h * %mean)
    ```
  }];
  let options = [TargetOption];
}

def InsertProbes : Amp_Pass<"amp-insert-probes"> {
  let summary = "Marks the values and gradients that a replay measures";
  let description = [{
    Afterwards each matrix op's operands and result have a probe, and a tap for
    their gradients. With `every-op`, so has each float that is not a plain view.
    A probe says whether the chosen width stores its value in 16 bits. The
    function asserts and stores nothing, and `unused-outputs` are detached. In a
    step, the loss and the buffers' elements that would stop being finite have
    probes too.

    ```mlir
    %y = math.sqrt %x
    ```
    becomes
    ```mlir
    %tapped = amp.tap computed %x
    %y = math.sqrt %tapped
    amp.probe computed %y
    ```
  }];
  let options = [
    Option<"everyOp", "every-op", "bool", "false", "Probe all values">,
    PrecisionOptions[1],
    TargetOption,
    ListOption<"unusedOutputs", "unused-outputs", "int64_t",
               "The outputs of `@forward` that get no gradient">
  ];
}

def CollectProbes : Amp_Pass<"amp-collect-probes"> {
  let summary = "Returns each probe's least and greatest element";
  let description = [{
    Takes the place of loss scaling and the optimizer. Afterwards the function is
    a lone `@forward` that holds both passes and returns only measurements. The
    module lists the probes, each with the nearest ones that it is computed from.

    ```mlir
    amp.probe computed %y
    ```
    becomes
    ```mlir
    %least = amp.reduce min %y
    %greatest = amp.reduce max %y
    return %least, %greatest
    ```
  }];
  let options = [
    Option<"samples", "samples", "bool", "false",
           "Also return a sample of each matrix op's result and its gradient">,
    Option<"sizes", "sizes", "bool", "false",
           "Return the greatest and the mean magnitude of each 16-bit probe">
  ];
}

def ProbeRounding : Amp_Pass<"amp-probe-rounding"> {
  let summary = "Returns how far each matrix op's rounding moves its users";
  let description = [{
    Afterwards the function is a lone `@forward` that returns only measurements.
    Each op that will be 16-bit has a twin, whose operands are scaled so that they
    round differently. The arithmetic that follows is repeated on the twin's
    result. A probe gives the sum of the differences and the sum of the magnitudes.

    | role | what is compared |
    |---|---|
    | `product` | a 16-bit op's result and its twin's |
    | `operand` | in f16, an operand before and after it is rounded |
    | `outcome` | a later matrix op's operand, the loss's terms, their gradient, or an output |
    | `computed` | nothing: an f32 matrix op, which may hand errors on |

    Each `product` and `computed` adds an argument. At one the op's errors count,
    and at zero they do not, so one program can try any set of ops.

    ```mlir
    %y = amp.matmul %x, %w
    ```
    gains
    ```mlir
    %xc = arith.mulf %x, %c
    %wc = arith.mulf %w, %c
    %scaled = amp.matmul %xc, %wc
    %twin = arith.mulf %scaled, %inverse_square_of_c
    ```
  }];
  let options = [
    PrecisionOptions[1], TargetOption,
    Option<"inherits", "inherits", "bool", "false",
           "A twin reads its operands' twins, so that errors add up. Of the "
           "outcomes, no matrix op's operand is compared">
  ];
}

def ProbeGradients : Amp_Pass<"amp-probe-gradients"> {
  let summary = "Marks the gradients that are stored in 16 bits";
  let description = [{
    Follows `--amp-assign-precision`. Afterwards each op that was narrowed has a
    tap on its result, and on each operand whose gradient is 16-bit. The function
    asserts and stores nothing, and `unused-outputs` are detached. To see what f16
    would lose, the pipeline narrows to bf16, which has f32's range.

    ```mlir
    %y = amp.matmul %x16, %w16
    ```
    becomes
    ```mlir
    %x = amp.tap operand %x16
    %product = amp.matmul %x, %w16
    %y = amp.tap product %product
    ```
  }];
  let options = [
    TargetOption,
    ListOption<"unusedOutputs", "unused-outputs", "int64_t",
               "The outputs of `@forward` that get no gradient">
  ];
}

def QuantizeProducts : Amp_Pass<"amp-quantize-products"> {
  let summary = "Gives the marked products and their gradients FP8 operands";
  let description = [{
    Follows `--amp-differentiate`. A gradient becomes E5M2, and any other operand
    E4M3. Each is rounded once, with a power of two for each row as it lies in
    memory, so that fusion can join that to the kernel which makes it. A product that
    sums across those rows gets a transposed copy. Under `tensor` that has one scale
    and is made of the 8 bits, and under `rows` it is rounded afresh by its own rows.
    The library applies a tensor's scale, and the result's readers those of rows.

    ```mlir
    %y = amp.matmul %x, %w_transposed {amp.fp8 = "tensor"}
    ```
    becomes
    ```mlir
    %x8 = arith.truncf %x_over_its_scales
    %w8 = arith.truncf %w_over_its_scales
    %sums = amp.scaled_matmul %x8, %w8
    %y = arith.mulf %sums_times_x_scales, %w_scales
    ```
  }];
}

def EmulateFp8 : Amp_Pass<"amp-emulate-fp8"> {
  let summary = "Multiplies FP8 operands in bf16, which holds them exactly";
  let description = [{
    For the CPU, which has no FP8 arithmetic. Afterwards there is no
    `amp.scaled_matmul`.

    ```mlir
    %y = amp.scaled_matmul %x8, %w8 times %scale
    ```
    becomes
    ```mlir
    %sums = amp.matmul %x16, %w16_transposed
    %y = arith.mulf %sums, %scale
    ```
  }];
}

def ProbeFp8 : Amp_Pass<"amp-probe-fp8"> {
  let summary = "Measures what FP8 does to each marked product and its gradients";
  let description = [{
    Follows `--amp-assign-precision`, and differentiates the function itself.
    Afterwards it is a lone `@forward` that returns two relative errors for each
    product: under `tensor`, and under `rows`. They are those of a sample of the
    result's rows and columns, each of which counts alike however small it is.
    The first is at least what one scale does to an operand's worst column.
    Every op still runs in 16 bits, so none inherits another's error.

    ```mlir
    %y = amp.matmul %x, %w {amp.fp8 = "tensor"}
    ```
    gains
    ```mlir
    %exact = amp.matmul %some_rows, %some_columns
    %rounded = amp.matmul %those_rows_through_fp8, %those_columns_through_fp8
    ```
  }];
  let options = [
    ListOption<"unusedOutputs", "unused-outputs", "int64_t",
               "The outputs of `@forward` that get no gradient">
  ];
}
