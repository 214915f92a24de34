// The passes that decide what is kept, for how long, and where.

def ChunkRows : Amp_Pass<"amp-chunk-rows"> {
  let summary = "Computes logits and their gradients in chunks of rows";
  let description = [{
    It finds each large product of the forward pass whose result feeds only
    row-wise work, reductions and its own gradients. Afterwards all of that is a
    loop over chunks of rows, and no such result is ever whole. If a row's
    gradient depends on other rows, a second loop computes the product again.

    ```mlir
    %logits = amp.matmul %h, %w
    %losses = amp.cross_entropy %logits, %labels
    %dw = amp.matmul %hT, %dlogits
    ```
    becomes
    ```mlir
    %dw, %losses = amp.loop 4 carry (%zeros) over (%h, %labels) with (%w) {
      %logits = amp.matmul %h, %w
      %losses = amp.cross_entropy %logits, %labels
      %sum = amp.add_product %dw, %hT, %dlogits
      amp.yield %sum, %losses
    }
    ```
  }];
  let options = [
    Option<"rows", "rows", "int64_t", "0",
           "The fewest rows of a chunk. Zero for what suits the target">,
    TargetOption
  ];
}

def SplitBackward : Amp_Pass<"amp-split-backward"> {
  let summary = "Moves the backward pass of `@forward` to a function of its own";
  let description = [{
    Afterwards `@forward` also returns what `@"amp:backward"` needs, each tensor
    with its offset in the saved memory. Those are the values that fusion would
    store anyway, less any that is cheap to make again from the others, and on a
    CPU less the copies of weights. More are recomputed to meet `saved-share`, or
    the module's `amp.live_limit`. What is saved does not depend on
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
    Option<"savedShare", "saved-share", "double", "1",
           "The part of the usual bytes that may be saved">,
    TargetOption
  ];
}

def Recompute : Amp_Pass<"amp-recompute"> {
  let summary = "Repeats commands of the forward pass, so as not to keep their results";
  let description = [{
    It runs after fusion and repeats the very same kernels and library calls, so
    no bit of a result changes. Each is repeated at most once. It drops:

    - the values within a recomputed section, unless the forward pass reads them
      outside it, or they are under a sixteenth of the section's largest;
    - the copies of weights, if they make an eighth of the peak, except for plain
      casts on a CUDA `target`;
    - those that are cheapest to make again, until no more bytes are alive than
      the module's `amp.live_limit`, or no further one would help.

    ```mlir
    %h = amp.matmul %x, %w1 {amp.sections = array<i64: 0>}
    %y = amp.matmul %h, %w2 {amp.sections = array<i64: 0>}
    %dw2 = amp.matmul %hT, %dy {amp.sections = array<i64: -2>}
    ```
    becomes
    ```mlir
    %h = amp.matmul %x, %w1
    %y = amp.matmul %h, %w2
    %again = amp.matmul %x, %w1 {amp.recomputed}
    %dw2 = amp.matmul %againT, %dy
    ```
  }];
  let options = [TargetOption];
}

def ShortenLives : Amp_Pass<"amp-shorten-lives"> {
  let summary = "Reorders commands, so that less is alive at once";
  let description = [{
    A product, a convolution or a large launch waits for its first reader, if
    its results are at least twice what must be kept for it meanwhile. So a
    weight's gradient takes the place of activations that are done with. No
    result changes.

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
