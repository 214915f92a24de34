// RUN: amp-opt %s --amp-simplify | FileCheck %s

!heads = tensor<2x4x3x8xf32>
!keys = tensor<2x4x8x3xf32>
!scores = tensor<2x4x3x3xf32>

// CHECK-LABEL: @causal_with_dropout
// CHECK-NOT: amp.matmul
// CHECK: amp.attention %{{[0-9]+}}, %{{[0-9]+}}, %{{[0-9]+}} mask %{{[0-9]+}} {dropout = 2.500000e-01 : f64, scale = 1.250000e-01 : f64, stream = 5 : i64}
// CHECK-NOT: amp.matmul
func.func @causal_with_dropout(%q: !heads, %kT: !keys, %v: !heads) -> !heads {
  %eight = arith.constant dense<8.0> : !scores
  %hidden = arith.constant dense<0xFF800000> : !scores
  %later = arith.constant dense<[[false, true, true], [false, false, true], [false, false, false]]> : tensor<3x3xi1>
  %mask = amp.broadcast %later : tensor<3x3xi1> -> tensor<2x4x3x3xi1>
  %0 = amp.matmul %q, %kT : !heads, !keys -> !scores
  %1 = arith.divf %0, %eight : !scores
  %2 = arith.select %mask, %hidden, %1 : tensor<2x4x3x3xi1>, !scores
  %3 = amp.softmax %2 : !scores
  %4 = amp.dropout %3 rate 0.25 stream 5 : !scores
  %5 = amp.matmul %4, %v : !scores, !heads -> !heads
  return %5 : !heads
}

// A mask that is added before the scale is scaled too.
// CHECK-LABEL: @mask_then_scale
// CHECK: %[[MASK:.*]] = arith.mulf %arg3, %cst
// CHECK: amp.attention {{.*}} mask %[[MASK]] {scale = 5.000000e-01 : f64}
func.func @mask_then_scale(%q: !heads, %kT: !keys, %v: !heads, %mask: !scores) -> !heads {
  %half = arith.constant dense<0.5> : !scores
  %0 = amp.matmul %q, %kT : !heads, !keys -> !scores
  %1 = arith.addf %mask, %0 : !scores
  %2 = arith.mulf %1, %half : !scores
  %3 = amp.softmax %2 : !scores
  %4 = amp.matmul %3, %v : !scores, !heads -> !heads
  return %4 : !heads
}

// A row that is all fill gets a query of zeros, and no mask.
// CHECK-LABEL: @finite_fill
// CHECK: amp.reduce min
// CHECK: %[[QUERY:.*]] = arith.select %{{.*}}, %cst{{.*}}, %arg0
// CHECK: %[[BY_POSITION:.*]] = amp.transpose %[[QUERY]]
// CHECK: amp.attention %[[BY_POSITION]], {{.*}} mask
func.func @finite_fill(%q: !heads, %kT: !keys, %v: !heads, %mask: tensor<2x4x3x3xi1>) -> !heads {
  %low = arith.constant dense<-1.0e9> : !scores
  %0 = amp.matmul %q, %kT : !heads, !keys -> !scores
  %1 = arith.select %mask, %low, %0 : tensor<2x4x3x3xi1>, !scores
  %2 = amp.softmax %1 : !scores
  %3 = amp.matmul %2, %v : !scores, !heads -> !heads
  return %3 : !heads
}

// CHECK-LABEL: @fill_that_counts
// CHECK-NOT: amp.attention
func.func @fill_that_counts(%q: !heads, %kT: !keys, %v: !heads, %mask: tensor<2x4x3x3xi1>) -> !heads {
  %low = arith.constant dense<-10.0> : !scores
  %0 = amp.matmul %q, %kT : !heads, !keys -> !scores
  %1 = arith.select %mask, %low, %0 : tensor<2x4x3x3xi1>, !scores
  %2 = amp.softmax %1 : !scores
  %3 = amp.matmul %2, %v : !scores, !heads -> !heads
  return %3 : !heads
}

// CHECK-LABEL: @weights_are_returned
// CHECK-NOT: amp.attention
func.func @weights_are_returned(%q: !heads, %kT: !keys, %v: !heads) -> (!heads, !scores) {
  %0 = amp.matmul %q, %kT : !heads, !keys -> !scores
  %1 = amp.softmax %0 : !scores
  %2 = amp.matmul %1, %v : !scores, !heads -> !heads
  return %2, %1 : !heads, !scores
}

// CHECK-LABEL: @soft_cap
// CHECK: amp.attention {{.*}} mask %arg3 {scale = 2.500000e-01 : f64, soft_cap = 3.200000e+01 : f64}
func.func @soft_cap(%q: !heads, %kT: !keys, %v: !heads, %mask: !scores) -> !heads {
  %cap = arith.constant dense<32.0> : !scores
  %divisor = arith.constant dense<128.0> : !scores
  %0 = amp.matmul %q, %kT : !heads, !keys -> !scores
  %1 = arith.divf %0, %divisor : !scores
  %2 = math.tanh %1 : !scores
  %3 = arith.mulf %2, %cap : !scores
  %4 = arith.addf %3, %mask : !scores
  %5 = amp.softmax %4 : !scores
  %6 = amp.matmul %5, %v : !scores, !heads -> !heads
  return %6 : !heads
}

// CHECK-LABEL: @mask_within_the_cap
// CHECK-NOT: amp.attention
func.func @mask_within_the_cap(%q: !heads, %kT: !keys, %v: !heads, %mask: !scores) -> !heads {
  %0 = amp.matmul %q, %kT : !heads, !keys -> !scores
  %1 = arith.addf %0, %mask : !scores
  %2 = math.tanh %1 : !scores
  %3 = amp.softmax %2 : !scores
  %4 = amp.matmul %3, %v : !scores, !heads -> !heads
  return %4 : !heads
}

!many = tensor<2x3x6x8xf32>

// Only heads that repeat in runs are a group. The second op's repeat in turns.
// CHECK-LABEL: @grouped_heads
// CHECK: amp.attention {{.*}} : (tensor<2x3x6x8xf32>, tensor<2x3x2x8xf32>, tensor<2x3x2x8xf32>)
// CHECK: amp.attention {{.*}} : (tensor<2x3x6x8xf32>, tensor<2x3x6x8xf32>, tensor<2x3x6x8xf32>)
func.func @grouped_heads(%q: !many, %inRuns: tensor<2x2x1x3x8xf32>, %inTurns: tensor<2x3x1x2x8xf32>) -> (!many, !many) {
  %0 = amp.broadcast %inRuns : tensor<2x2x1x3x8xf32> -> tensor<2x2x3x3x8xf32>
  %1 = amp.reshape %0 : tensor<2x2x3x3x8xf32> -> tensor<2x6x3x8xf32>
  %2 = amp.transpose %1 [0, 2, 1, 3] : tensor<2x6x3x8xf32> -> !many
  %3 = amp.attention %q, %2, %2 {scale = 1.0} : (!many, !many, !many) -> !many
  %4 = amp.broadcast %inTurns : tensor<2x3x1x2x8xf32> -> tensor<2x3x3x2x8xf32>
  %5 = amp.reshape %4 : tensor<2x3x3x2x8xf32> -> !many
  %6 = amp.attention %q, %5, %5 {scale = 1.0} : (!many, !many, !many) -> !many
  return %3, %6 : !many, !many
}
