// The passes that decide what is kept, for how long, and where.

def SplitBackward : Amp_Pass<"amp-split-backward"> {
  let summary = "Moves the backward pass of `@forward` to a function of its own";
  let description = [{
    Afterwards `@forward` also returns what `@"amp:backward"` needs, each tensor
    with its offset in the saved memory. Those are the values that fusion would
    store anyway, less any that is cheap to make again from the others, and on a
    CPU less the copies of weights. What is saved does not depend on
    `unused-outputs`. A function that draws random numbers now advances the counter.

    ```mlir
    func.func @forward(%x, %g {amp.gradient_of = 0}) {
      %y = amp.matmul %x, %x
      return %y, %dx
    }
    ```
    becomes
    ```mlir
    func.func @forward(%x) { ... return %y }
    func.func @"amp:backward"(%g {amp.gradient_of = 0}, %x {amp.input = 0}) {
      ... return %dx
    }
    ```
  }];
  let options = [
    ListOption<"unusedOutputs", "unused-outputs", "int64_t",
               "The outputs that get no gradient">,
    TargetOption
  ];
}

def Recompute : Amp_Pass<"amp-recompute"> {
  let summary = "Repeats the commands of a recomputed section in the backward pass";
  let description = [{
    Afterwards the backward pass reads no large value that lies within such a
    section. It runs after fusion and repeats the very same kernels and library
    calls, so no bit of a result changes. A value is kept all the same if the
    forward pass reads it outside its section, or if it is under a sixteenth of
    the section's largest.

    ```mlir
    %h = amp.matmul %x, %w1 {amp.sections = array<i64: 0>}
    %y = amp.matmul %h, %w2 {amp.sections = array<i64: 0>}
    %dw2 = amp.matmul %hT, %dy {amp.sections = array<i64: -2>}
    ```
    becomes
    ```mlir
    %h = amp.matmul %x, %w1
    %y = amp.matmul %h, %w2
    %again = amp.matmul %x, %w1
    %dw2 = amp.matmul %againT, %dy
    ```
  }];
}

def ShortenLives : Amp_Pass<"amp-shorten-lives"> {
  let summary = "Reorders and repeats commands, so that less is alive at once";
  let description = [{
    A product, a convolution or a large launch waits for its first reader, if
    its results are at least twice what must be kept for it meanwhile. So a
    weight's gradient takes the place of activations that are done with. If
    copies of weights make an eighth of the peak, each is made again for the
    backward pass, except for plain casts on a CUDA `target`. No result changes.

    ```mlir
    %dw = amp.matmul %x, %dy
    %dx = amp.matmul %dy, %w
    %norm = amp.launch @squares [1, 4096] (%dw)
    ```
    becomes
    ```mlir
    %dx = amp.matmul %dy, %w
    %dw = amp.matmul %x, %dy
    %norm = amp.launch @squares [1, 4096] (%dw)
    ```
  }];
  let options = [TargetOption];
}

def PlanMemory : Amp_Pass<"amp-plan-memory"> {
  let summary = "Gives every computed tensor a place";
  let description = [{
    Afterwards each op that computes has `amp.buffer_assignment`, and the module has
    `amp.arena_bytes`. A place is an offset in the arena, shared by tensors whose
    lives do not overlap. A stored result goes straight into its state when
    nothing still needs the old value. `@forward` and its backward pass compute
    their results where the host wants them, at places such as `{result = 0}`.

    ```mlir
    %y, %new = amp.launch @update ...
    amp.store @w, %new
    ```
    becomes
    ```mlir
    %y, %new = amp.launch @update ... {amp.buffer_assignment = [256, @w]}
    amp.store @w, %new
    ```
  }];
}
