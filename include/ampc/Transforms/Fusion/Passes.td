// The passes that gather ops into kernels.

def Fuse : Amp_Pass<"amp-fuse"> {
  let summary = "Gathers all the work between library calls into kernels";
  let description = [{
    A value is stored only if a library needs it, if it ends a reduction, or if
    recomputing it would cost more. Stored values then share a kernel when one
    feeds another in place, or when they read the same data. Afterwards the
    functions hold only loads, launches, library calls and their strided
    operands, the status and stores. Equal kernels are one `amp.kernel`. On the
    CPU, a matmul's right operand that only narrows a state is read from that
    state, with no kernel.

    ```mlir
    %sum = arith.addf %x, %bias
    %y = math.tanh %sum
    ```
    becomes
    ```mlir
    %y = amp.launch @elementwise_5f2c [16, 8] (%x, %bias)
    ```
  }];
  let options = [
    Option<"unfused", "unfused", "bool", "false",
           "Give each op but a view a kernel of its own, for comparison">,
    TargetOption
  ];
}

def BatchLaunches : Amp_Pass<"amp-batch-launches"> {
  let summary = "Joins independent launches, so that a GPU runs them as one";
  let description = [{
    Between two library calls, each launch moves up to just after the last one
    that it must follow: those that make its operands, and those that read what
    it may overwrite. Launches that end up side by side form a batch, whose first
    has `amp.batch`, their number. A scatter stays alone, and so does a large
    launch that needs a schedule of its own. The casts of weights first move to
    the start of the step, so that they make one batch.

    ```mlir
    %a = amp.launch @squares [576, 4096] (%g)
    %b = amp.launch @sum [1, 576] (%a)
    %c = amp.launch @squares [144, 4096] (%h)
    ```
    becomes
    ```mlir
    %a = amp.launch @squares [576, 4096] (%g) {amp.batch = 2}
    %c = amp.launch @squares [144, 4096] (%h)
    %b = amp.launch @sum [1, 576] (%a)
    ```
  }];
}

def PairLoops : Amp_Pass<"amp-pair-loops"> {
  let summary = "Lets a CPU run both directions of a recurrent layer at once";
  let description = [{
    Two consecutive loops that differ in direction, have invariants of the same types
    and do not depend on each other end up side by side. The first has
    `amp.batch = 2`. Whatever needed it before the second now follows both.

    ```mlir
    %a = amp.loop 50 carry (%zeros) over (%x) with ()
    %b = amp.launch @relu [50, 8] (%a)
    %c = amp.loop 50 reverse carry (%zeros) over (%x) with ()
    ```
    becomes
    ```mlir
    %a = amp.loop 50 carry (%zeros) over (%x) with () {amp.batch = 2}
    %c = amp.loop 50 reverse carry (%zeros) over (%x) with ()
    %b = amp.launch @relu [50, 8] (%a)
    ```
  }];
}

def GeneralizeKernels : Amp_Pass<"amp-generalize-kernels"> {
  let summary = "Passes the numbers that depend on symbolic sizes to kernels";
  let description = [{
    Acts only on a module that `--amp-specialize` has read. Afterwards a kernel
    holds the model's own sizes, and takes the others from its launches. So
    another shape mostly finds the same kernels, whose machine code is cached.

    ```mlir
    amp.kernel @rows columns 37 (%x: ...) { amp.get %x[row * 37 + col] ... }
    ```
    becomes
    ```mlir
    amp.kernel @rows (%x: ..., %n: i64, %m: i64) attributes {most_columns = 1024} {
      %row = amp.position [row]
      %start = arith.muli %row, %m
      amp.get %x[col + s0](%start) ...
    }
    ```
  }];
  let options = [
    TargetOption
  ];
}
