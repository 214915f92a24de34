// The passes that read and check the input format.

def Specialize : Amp_Pass<"amp-specialize"> {
  let summary = "Turns symbolic sizes into numbers";
  let description = [{
    Afterwards every shape and setting is static. A module that names sizes
    arrives as text, which this pass reads once it has evaluated each formula
    and checked each `$require`. It notes which numbers vary, for
    `--amp-generalize-kernels`. Any other module is left as it is.

    ```mlir
    %y = amp.slice %x dim 0 from $(n - 1) : tensor<$(n)xf32> -> tensor<1xf32>
    ```
    becomes, with `sizes=n=8`,
    ```mlir
    %y = amp.slice %x dim 0 from 7 : tensor<8xf32> -> tensor<1xf32>
    ```
  }];
  let options = [
    Option<"sizes", "sizes", "std::string", "",
           "The value of each size, as in batch=16,length=9">
  ];
}

def VerifyInput : Amp_Pass<"amp-verify-input"> {
  let summary = "Checks that a module is a step in the input format";
  let description = [{
    Changes nothing. Afterwards the module is known to hold state, settings,
    `@train` or `@forward`, and private functions, with only the ops and types
    that later passes handle.
  }];
}

def InlineCalls : Amp_Pass<"amp-inline-calls"> {
  let summary = "Replaces each call by the body of its function";
  let description = [{
    Afterwards no `amp.call` remains, and the only private functions are custom
    gradients and update rules. Each further call of a function has random
    streams of its own.

    ```mlir
    %y = amp.call @round(%x) backward @pass_through recompute
    ```
    becomes
    ```mlir
    amp.section recomputed
    %rounded = math.roundeven %x
    %y = amp.custom_gradient @pass_through(%x) gives (%rounded)
    amp.section kept
    ```
  }];
}

def AssignRank : Amp_Pass<"amp-assign-rank"> {
  let summary = "Makes the step that of one process among several";
  let description = [{
    Afterwards each rank draws random numbers of its own. A step that runs
    `alone` has no `amp.sum_ranks` left.

    ```mlir
    %u = amp.random stream 3
    ```
    becomes, for rank 1,
    ```mlir
    %u = amp.random stream 4294967299
    ```
  }];
  let options = [
    Option<"rank", "rank", "int32_t", "0", "This process's number, from zero">,
    Option<"alone", "alone", "bool", "true", "No other rank takes part">
  ];
}

def CheckIndices : Amp_Pass<"amp-check-indices"> {
  let summary = "Asserts that indices and class labels are in range";
  let description = [{
    Kernels clamp every index, so none reads out of bounds. Afterwards a step
    that needed the clamp also fails, with the op's source line.

    ```mlir
    %y = amp.gather %table, %tokens dim 0
    ```
    gains
    ```mlir
    amp.assert %in_range, "an index is outside [0, 97)"
    ```
  }];
}
