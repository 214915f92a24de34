// The passes that add loss scaling and the guarded update.

def InsertLossScaling : Amp_Pass<"amp-insert-loss-scaling"> {
  let summary = "Scales the seed, unscales the gradients and adjusts the scale";
  let description = [{
    Follows `amp.loss_scale`. Afterwards no `amp.seed` remains, and `amp.update`
    still takes unscaled gradients. Those of arguments are returned unscaled too.
    A dynamic scale is a state, which follows the update's status.

    ```mlir
    %seed = amp.seed
    amp.update [@w] with %g
    ```
    becomes
    ```mlir
    %seed = amp.load @"amp:scale"
    %unscaled = arith.mulf %g, %inverse
    %applied, %overflowed = amp.update [@w] with %unscaled
    amp.store @"amp:scale", %next
    ```
  }];
}

def ExpandOptimizer : Amp_Pass<"amp-expand-optimizer"> {
  let summary = "Turns `amp.update` into a guarded transaction";
  let description = [{
    The gradient norm doubles as the finite check, so both take one read of the
    gradients, after accumulation. Afterwards each store of a weight, a moment
    or a buffer chooses between the new and the old value by the status, which
    is published first. An update is skipped if a gradient is not finite, if a
    check or an assertion fails, or if it would make a finite element of a buffer
    infinite, or a number NaN. The loss only decides what is blamed for
    a bad gradient: the forward pass or the scale.

    The rule of a custom optimizer is inlined, with the same choice at its stores.

    From O2 with `weight-copies`, matrix ops read 16-bit copies that the update
    writes, and `@"amp:refresh"` rebuilds. A convolution's weight is instead
    narrowed as it is transposed. Without that option every step narrows the f32
    weights, and at O3 stores the rounded update in them. A 16-bit parameter gets an
    f32 master weight, or at O3 is rounded stochastically.

    With accumulation, all but a window's last micro-batch run
    `@"amp:accumulate"`. That stores each buffer in a staged copy, or without
    `stage-buffers` in the buffer itself, if the call has no cause to skip. With
    several ranks, an update takes their mean gradient, and every status counts
    the failures of all.

    With `shard`, each moment, master weight and accumulated sum has the shape of
    this rank's part. Each call reduce-scatters the gradients. An update gathers
    the new weights, and only then stores anything. A custom rule must be
    elementwise, or be named in `unsharded`.

    ```mlir
    amp.update [@w] with %g
    ```
    becomes
    ```mlir
    amp.publish %status
    %kept = arith.select %applied, %new, %w
    amp.store @w, %kept
    %narrow = arith.truncf %kept
    amp.store @"w:half", %narrow
    ```
  }];
  let options = PrecisionOptions # [
    Option<"ranks", "ranks", "int32_t", "1", "The processes that train together">,
    Option<"rank", "rank", "int32_t", "0", "This process's number, from zero">,
    Option<"shard", "shard", "bool", "false",
           "Split the optimizer's state and the gradients by rank">,
    ListOption<"unsharded", "unsharded", "std::string",
               "The optimizers whose state stays whole all the same">,
    Option<"bucketBytes", "bucket-bytes", "int64_t", "25 << 20",
           "The size at which a bucket of gradients is summed">,
    Option<"weightCopies", "weight-copies", "bool", "true",
           "Keep 16-bit copies of weights from step to step">,
    Option<"stageBuffers", "stage-buffers", "bool", "true",
           "Hold back a window's stores to buffers until its update">,
    Option<"keepGradients", "keep-gradients", "bool", "false",
           "Also return each parameter's gradient">
  ];
}

def ReportFaults : Amp_Pass<"amp-report-faults"> {
  let summary = "Turns the assertions and checks of `@forward` into a status";
  let description = [{
    Afterwards the function has no `amp.assert` or `amp.check`. It publishes its
    first broken assertion, and whether a check failed, as early as it can. After
    either it leaves its buffers as they were.

    ```mlir
    amp.assert %in_range, "an index is outside [0, 97)"
    ```
    becomes
    ```mlir
    amp.publish %status faults ["an index is outside [0, 97)"]
    ```
  }];
}
