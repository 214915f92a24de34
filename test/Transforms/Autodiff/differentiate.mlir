// RUN: amp-opt %s --split-input-file --verify-diagnostics --amp-differentiate | FileCheck %s
// RUN: amp-opt %inputs/linear.mlir --amp-assign-precision --amp-differentiate | FileCheck %s --check-prefix=MIXED

// An activation's gradient is 16-bit and a weight's is f32. The input and the
// frozen and unused parameters get none.
// MIXED: amp.seed
// MIXED: %[[HIDDEN:.*]] = amp.matmul {{.*}} -> tensor<16x8xbf16>
// MIXED-NOT: amp.matmul
// MIXED: %[[W:.*]] = amp.matmul %{{.*}}, %[[HIDDEN]] : tensor<4x16xbf16>, tensor<16x8xbf16> -> tensor<4x8xf32>
// MIXED-NEXT: amp.update [@w] with %[[W]] loss

amp.optimizer @opt sgd {lr = 0.1}
amp.state parameter @w trained_by @opt : tensor<f32>

// Two loads of a tied parameter give one sum, and a detached use gives nothing.
// CHECK: func.func @train(%[[X:.*]]: tensor<f32>)
// CHECK: %[[DETACHED:.*]] = amp.detach
// CHECK: %[[LOSS:.*]] = arith.addf
// CHECK-NEXT: %[[SEED:.*]] = amp.seed
// CHECK-NEXT: %[[SECOND:.*]] = arith.mulf %[[SEED]], %[[DETACHED]]
// CHECK-NEXT: %[[FIRST:.*]] = arith.mulf %[[SEED]], %[[X]]
// CHECK-NEXT: %[[SUM:.*]] = arith.addf %[[SECOND]], %[[FIRST]]
// CHECK-NEXT: amp.update [@w] with %[[SUM]] loss %[[LOSS]] scale %[[SEED]]
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  %a = amp.load @w : tensor<f32>
  %b = amp.load @w : tensor<f32>
  %constant = amp.detach %a : tensor<f32>
  %0 = arith.mulf %a, %x : tensor<f32>
  %1 = arith.mulf %b, %constant : tensor<f32>
  %loss = arith.addf %0, %1 : tensor<f32>
  return %loss : tensor<f32>
}

// -----

!heads = tensor<1x4x2x8xf32>
amp.optimizer @opt sgd {lr = 0.1}
amp.state parameter @q trained_by @opt : !heads

// CHECK: %[[OUT:.*]] = amp.attention
// CHECK: %[[Q:[a-z_]+]], {{.*}} = amp.attention_grad %[[OUT]],
// CHECK: amp.update [@q] with %[[Q]] loss
func.func @train(%x: !heads) -> tensor<f32> {
  %q = amp.load @q : !heads
  %0 = amp.attention %q, %x, %x {scale = 1.0} : (!heads, !heads, !heads) -> !heads
  %loss = amp.reduce sum %0 [0, 1, 2, 3] : !heads -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

amp.state parameter @frozen : tensor<f32>

func.func @train() -> tensor<f32> {
  // expected-error @below {{the loss depends on no trained parameter}}
  %0 = amp.load @frozen : tensor<f32>
  return %0 : tensor<f32>
}

// -----

!heads = tensor<3x4x2x8xf32>
!bias = tensor<2x4x4xf32>
!scores = tensor<3x2x4x4xf32>

amp.optimizer @opt sgd {lr = 0.1}
amp.state parameter @bias trained_by @opt : !bias

// Each layer's gradient of a shared bias is summed over the batch and added at once.
// CHECK: amp.attention_grad
// CHECK-NEXT: amp.reduce sum %mask_gradient [0]
// CHECK: amp.attention_grad
// CHECK-NEXT: amp.reduce sum %mask_gradient{{.*}} [0]
// CHECK-NEXT: %[[SUM:.*]] = arith.addf {{.*}} {amp.stored}
// CHECK: amp.update [@bias] with %[[SUM]] loss
func.func @train(%x: !heads, %padding: !scores) -> tensor<f32> {
  %bias = amp.load @bias : !bias
  %each = amp.broadcast %bias : !bias -> !scores
  %mask = arith.addf %each, %padding : !scores
  %0 = amp.attention %x, %x, %x mask %mask {scale = 1.0} : (!heads, !heads, !heads, !scores) -> !heads
  %1 = amp.attention %0, %0, %0 mask %mask {scale = 1.0} : (!heads, !heads, !heads, !scores) -> !heads
  %loss = amp.reduce sum %1 [0, 1, 2, 3] : !heads -> tensor<f32>
  return %loss : tensor<f32>
}
