// The passes that build the backward pass.

def ExpandGradients : Amp_Pass<"amp-expand-gradients"> {
  let summary = "Makes each `amp.gradient` a part of the forward pass";
  let description = [{
    Afterwards no `amp.gradient` remains. It runs before precisions are chosen,
    so later passes treat its ops as any others, and differentiate them. Its
    matrix ops get `amp.unscaled`, which keeps them out of f16.

    ```mlir
    %y = math.sin %x
    %slope = amp.gradient (%y) with (%g) to (%x)
    ```
    becomes
    ```mlir
    %y = math.sin %x
    %cos = math.cos %x
    %slope = arith.mulf %g, %cos
    ```
  }];
}

def Differentiate : Amp_Pass<"amp-differentiate"> {
  let summary = "Appends the backward pass";
  let description = [{
    Afterwards `@train` ends in one `amp.update`, which has an f32 gradient for
    each trained parameter that the loss depends on. An activation's gradient
    has the activation's type. The step also returns an f32 gradient for each
    argument that has `amp.wants_gradient`. A `@forward` instead gains an f32
    argument for the gradient of each output that has one, and a result for that
    of each input. Custom gradients are inlined.

    An f16 matrix op that `scale` names, as in `head#0:20`, takes its result's
    gradient times 2^20. Its operands' gradients are divided by as much, in f32.

    ```mlir
    %loss = arith.mulf %w, %x
    ```
    gains
    ```mlir
    %seed = amp.seed
    %g = arith.mulf %seed, %x
    %applied, %overflowed = amp.update [@w] with %g loss %loss scale %seed
    ```
  }];
  let options = [
    ListOption<"scale", "scale", "std::string",
               "The ops whose gradients have a scale of their own">
  ];
}

def CompactGradients : Amp_Pass<"amp-compact-gradients"> {
  let summary = "Keeps only the rows of a table's gradient that a batch names";
  let description = [{
    Acts on a table of 1 MiB or more that is only looked up, with at least twice
    as many rows as there are tokens. The named rows are numbered from one, and
    their gradients summed in the same order as before. The whole gradient is
    then a lookup, in which all other rows read a row of zeros. Fusion never
    stores it, and `amp.sparse_gradient` lets the norm read the short tensor.

    ```mlir
    %g = amp.scatter_add %zeros, %tokens, %rows dim 0 : tensor<30000x64xf32>, ...
    ```
    becomes
    ```mlir
    %sums = amp.scatter_add %zeros, %places, %rows dim 0 : tensor<129x64xf32>, ...
    %g = amp.gather %sums, %numbers dim 0 {amp.sparse_gradient}
    ```
  }];
}

def ExposeGradients : Amp_Pass<"amp-expose-gradients"> {
  let summary = "Returns the gradients instead of applying them";
  let description = [{
    Takes the place of `--amp-expand-optimizer`. Afterwards the step stores
    nothing, and also returns each gradient and each buffer's next value.

    ```mlir
    amp.update [@w] with %g
    return %loss
    ```
    becomes
    ```mlir
    amp.publish %status
    return %loss, %g
    ```
  }];
}
