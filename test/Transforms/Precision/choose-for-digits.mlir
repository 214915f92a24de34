// RUN: amp-opt %s --split-input-file --amp-choose-precision | FileCheck %s
// RUN: amp-opt %s --split-input-file --amp-choose-precision="dtype=f16" | FileCheck %s

!m = tensor<8x8xf32>
!i = tensor<8x8xi64>
// Only the product nearest to a choice is widened, and only if the loss follows.
// CHECK-LABEL: @train
// CHECK: amp.width = "narrow"
// CHECK: decides a discrete choice, in the argsort at moe.py:9", amp.width = "wide"
// CHECK: decides a discrete choice, in the fptosi {{.*}} amp.width = "wide"
// CHECK: amp.width = "narrow"
func.func @train(%x: !m, %w: !m) -> (tensor<f32>, !i) {
  %trunk = amp.matmul %x, %w : !m, !m -> !m
  %scores = amp.matmul %trunk, %w : !m, !m -> !m
  %order = amp.argsort %scores dim 1 : !m -> !i loc("moe.py":9:0)
  %routed = amp.gather %trunk, %order dim 1 : !m, !i -> !m
  %place = amp.matmul %routed, %w : !m, !m -> !m
  %index = arith.fptosi %place : !m to !i
  %picked = amp.gather %x, %index dim 1 : !m, !i -> !m
  %logits = amp.matmul %picked, %w : !m, !m -> !m
  %logged = amp.argsort %logits dim 1 : !m -> !i
  %sorted = amp.gather %logits, %logged dim 1 : !m, !i -> !m
  %loss = amp.reduce sum %sorted [0, 1] : !m -> tensor<f32>
  return %loss, %logged : tensor<f32>, !i
}

// -----

!m = tensor<8x8xf32>
!b = tensor<8x8xi1>
// A leaky ReLU is continuous. The same with a limit of one jumps, and so does a
// choice between other tensors.
// CHECK-LABEL: @comparisons
// CHECK: amp.width = "narrow"
// CHECK-COUNT-2: decides a discrete choice, in the cmp {{.*}} amp.width = "wide"
func.func @comparisons(%x: !m, %w: !m {amp.weight}) -> !m {
  %zero = arith.constant dense<0.0> : !m
  %one = arith.constant dense<1.0> : !m
  %slope = arith.constant dense<0.1> : !m
  %0 = amp.matmul %x, %w : !m, !m -> !m
  %positive = arith.cmpf ogt, %0, %zero : !m
  %leak = arith.mulf %0, %slope : !m
  %leaky = arith.select %positive, %0, %leak : !b, !m
  %1 = amp.matmul %leaky, %w : !m, !m -> !m
  %large = arith.cmpf ogt, %1, %one : !m
  %rest = arith.mulf %1, %slope : !m
  %jump = arith.select %large, %1, %rest : !b, !m
  %2 = amp.matmul %jump, %w : !m, !m -> !m
  %gate = arith.cmpf ogt, %2, %zero : !m
  %either = arith.select %gate, %x, %w : !b, !m
  return %either : !m
}

// -----

!m = tensor<8x8xf32>
!top = tensor<8x1xi64>
// Indices that leave may route, unless their scores leave too or are a vocabulary's.
// CHECK-LABEL: @forward
// CHECK: decides a discrete choice{{.*}} amp.width = "wide"
// CHECK-COUNT-2: amp.width = "narrow"
func.func @forward(%x: !m, %w: !m {amp.weight}, %words: tensor<8x20xf32> {amp.weight})
    -> (!top, !m, !top, !top) {
  %0 = amp.matmul %x, %w : !m, !m -> !m
  %expert = amp.argsort %0 dim 1 : !m -> !top
  %1 = amp.matmul %x, %w : !m, !m -> !m
  %class = amp.argsort %1 dim 1 : !m -> !top
  %2 = amp.matmul %x, %words : !m, tensor<8x20xf32> -> tensor<8x20xf32>
  %word = amp.argsort %2 dim 1 : tensor<8x20xf32> -> !top
  return %expert, %1, %class, %word : !top, !m, !top, !top
}

// -----

!m = tensor<8x8xf32>
// CHECK-LABEL: @variance
// CHECK: amp.width = "narrow"
// CHECK-COUNT-2: cancels in the sub at ssim.py:4, as a term of a variance or covariance", amp.width = "wide"
// A gated unit and a residual sum are none, even of a product.
// CHECK-COUNT-3: amp.width = "narrow"
func.func @variance(%input: !m, %blur: !m {amp.weight}, %w: !m {amp.weight}) -> (!m, !m) {
  %x = amp.matmul %input, %w : !m, !m -> !m
  %squares = arith.mulf %x, %x : !m
  %second = amp.matmul %blur, %squares : !m, !m -> !m
  %mean = amp.matmul %blur, %x : !m, !m -> !m
  %squared = arith.mulf %mean, %mean : !m
  %variance = arith.subf %second, %squared : !m loc("ssim.py":4:0)

  %h = arith.mulf %x, %input : !m
  %skip = amp.matmul %h, %w : !m, !m -> !m
  %gate = amp.matmul %h, %blur : !m, !m -> !m
  %up = amp.matmul %h, %w : !m, !m -> !m
  %gated = arith.mulf %gate, %up : !m
  %sum = arith.subf %skip, %gated : !m
  return %variance, %sum : !m, !m
}

// -----

!m = tensor<8x8xf32>
// CHECK-LABEL: @distance
// CHECK: as a term of a squared distance", amp.width = "wide"
// The lengths of other vectors cancel nothing.
// CHECK: amp.width = "narrow"
func.func @distance(%a: !m, %b: !m, %c: !m) -> (!m, !m) {
  %two = arith.constant dense<2.0> : !m
  %squares = arith.mulf %b, %b : !m
  %lengths = amp.reduce sum %squares [0] : !m -> tensor<8xf32>
  %columns = amp.broadcast %lengths : tensor<8xf32> -> !m
  %twice = arith.mulf %a, %two : !m
  %0 = amp.matmul %twice, %b : !m, !m -> !m
  %distances = arith.subf %columns, %0 : !m
  %1 = amp.matmul %a, %c : !m, !m -> !m
  %other = arith.subf %columns, %1 : !m
  return %distances, %other : !m, !m
}

// -----

!out = tensor<1x16x8xf32>
// CHECK-LABEL: @tiny_contractions
// CHECK-COUNT-2: it sums only 3 terms, {{.*}} amp.width = "wide"
// A stem, and a depthwise convolution.
// CHECK-COUNT-2: amp.width = "narrow"
func.func @tiny_contractions(%points: tensor<16x3xf32>, %w: tensor<3x8xf32>, %cloud: tensor<1x16x3xf32>,
    %pointwise: tensor<8x1x3xf32>, %stem: tensor<8x3x3xf32>, %depthwise: tensor<8x3x1xf32>)
    -> (tensor<16x8xf32>, !out, !out) {
  %0 = amp.matmul %points, %w : tensor<16x3xf32>, tensor<3x8xf32> -> tensor<16x8xf32>
  %1 = amp.convolution direct %cloud, %pointwise strides [1] dilations [1] padding [0] [0]
      : tensor<1x16x3xf32>, tensor<8x1x3xf32> -> !out
  %2 = amp.convolution direct %cloud, %stem strides [1] dilations [1] padding [1] [1]
      : tensor<1x16x3xf32>, tensor<8x3x3xf32> -> !out
  %3 = amp.convolution direct %2, %depthwise strides [1] dilations [1] padding [1] [1] {groups = 8}
      : !out, tensor<8x3x1xf32> -> !out
  return %0, %1, %3 : tensor<16x8xf32>, !out, !out
}
