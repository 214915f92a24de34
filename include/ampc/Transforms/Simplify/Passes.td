// The passes that rewrite the fp32 forward pass into a cheaper, equal one.

def Simplify : Amp_Pass<"amp-simplify"> {
  let summary = "Folds constants and views, recognises attention, and runs CSE";
  let description = [{
    Afterwards no value is computed twice or unused, and arithmetic on broadcast
    values happens before the broadcast. Small constant powers are products. A
    product of a softmax of scaled, capped and masked scores is one
    `amp.attention`, and keys and values are not repeated for a group of heads.
    A product with rows that are looked up in a small table is taken with the
    table itself.

    ```mlir
    %s = amp.matmul %q, %kT
    %p = amp.softmax %s
    %y = amp.matmul %p, %v
    ```
    becomes, between reshapes,
    ```mlir
    %y = amp.attention %q, %k, %v {scale = 1.0}
    ```
  }];
}

def PropagateLayout : Amp_Pass<"amp-propagate-layout"> {
  let summary = "Keeps channels last from one convolution to the next";
  let description = [{
    A convolution takes its channels last, so a model that keeps them first
    transposes around each one. Afterwards the norms, pools and arithmetic
    between convolutions work channels last too, and those transposes are gone.
    One remains only where an op needs the model's own order.

    ```mlir
    %first = amp.transpose %conv [0, 3, 1, 2]
    %y = amp.max_pool %first [2, 3] window [2, 2]
    %last = amp.transpose %y [0, 2, 3, 1]
    ```
    becomes
    ```mlir
    %last = amp.max_pool %conv [1, 2] window [2, 2]
    ```
  }];
}
