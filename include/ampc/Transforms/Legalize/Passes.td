// The passes that rewrite ops into those that the target's kernels and libraries run.

def LowerAttention : Amp_Pass<"amp-lower-attention"> {
  let summary = "Turns attention into library calls, or into loops over blocks";
  let description = [{
    Afterwards no `amp.attention` or `amp.attention_grad` remains, and no score
    is kept for the backward pass. What a mask hides by position alone becomes a
    bound of the call, and the rest of the mask keeps only the dimensions along
    which it varies. What the target's library cannot run, or with `blocks`
    everything, is a loop over blocks of queries in each direction.

    ```mlir
    %seen = arith.andi %past, %real
    %mask = arith.select %seen, %zeros, %minus_infinity
    %y = amp.attention %q, %k, %v mask %mask {scale = 1.0}
    ```
    becomes
    ```mlir
    %mask = arith.select %real, %zeros, %minus_infinity
    %y, %statistics = amp.flash_attention %q, %k, %v mask %mask {causal, scale = 1.0}
    ```
  }];
  let options = [
    Option<"blocks", "blocks", "bool", "false", "Call no library">,
    TargetOption
  ];
}

def LowerSort : Amp_Pass<"amp-lower-sort"> {
  let summary = "Turns sorts into calls of the CPU's library";
  let description = [{
    Afterwards no `amp.sort`, `amp.argsort` or `amp.sort_places` remains. On CUDA
    this pass does not run, and `--amp-decompose` makes a merge sort of them.

    ```mlir
    %top = amp.sort %x dim 1 : tensor<4x100xf32> -> tensor<4x5xf32>
    ```
    becomes
    ```mlir
    %order = amp.sort_rows %keys : tensor<4x100xi32> -> tensor<4x5xi32>
    %top = amp.gather %x, %order dim 1
    ```
  }];
}

def Decompose : Amp_Pass<"amp-decompose"> {
  let summary = "Breaks layers and reductions into what kernels are made of";
  let description = [{
    Afterwards every matmul has three dimensions, and no layer, random or detach
    op remains. Each reduction is along the rows of a matrix, or is an
    `amp.block_sum` of its columns. A long one has two stages, so that it runs in
    parallel with no atomics.

    ```mlir
    %b = amp.reduce sum %x [0] : tensor<1024x8xf32> -> tensor<8xf32>
    ```
    becomes
    ```mlir
    %partial = amp.block_sum %x rows 32
    %total = amp.block_sum %partial rows 32
    %b = amp.reshape %total
    ```
  }];
}

def AssignLayout : Amp_Pass<"amp-assign-layout"> {
  let summary = "Pads matrices so that their products stay on tensor cores";
  let description = [{
    cuBLASLt's fast kernels need each row to start at a multiple of 16 bytes.
    Afterwards that holds for every unbatched 16-bit product, in each dimension
    of 64 or more that lies along memory. The padding is zeros and lives in the
    arena: no state changes shape. The channels of a 16-bit convolution with one
    group are padded likewise. Each also gives a 16-bit result, which is widened
    if need be, since cuDNN has no kernels for its gradients that write f32.

    ```mlir
    %y = amp.matmul %x, %w : ... -> tensor<1x64x50257xbf16>
    ```
    becomes
    ```mlir
    %padded = amp.concat %w, %zeros dim 2
    %wide = amp.matmul %x, %padded : ... -> tensor<1x64x50264xbf16>
    %y = amp.slice %wide dim 2 from 0
    ```
  }];
}

def FuseEpilogues : Amp_Pass<"amp-fuse-epilogues"> {
  let summary = "Hands a bias, or a bias and GELU, to the matrix library";
  let description = [{
    Acts only where that saves a whole kernel: when the sum with the bias, or its
    GELU, is stored in the product's own 16-bit type. The library's GELU is the
    tanh form, which is recognised as a polynomial however it is spelt; the erf
    form is left alone. So is ReLU, as the library does not promise to keep NaN.

    ```mlir
    %product = amp.matmul %x, %w
    %wide = arith.extf %product
    %sum = arith.addf %wide, %bias
    %y = arith.truncf %sum
    ```
    becomes
    ```mlir
    %narrow = arith.truncf %bias
    %y = amp.linear %x, %w bias %narrow
    ```
  }];
}
