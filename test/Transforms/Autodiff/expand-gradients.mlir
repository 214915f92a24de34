// RUN: amp-opt %s --split-input-file --verify-diagnostics --amp-expand-gradients --amp-simplify --amp-choose-precision=dtype=f16 | FileCheck %s

// No gradient passes a detach, and an input that nothing reaches gets zeros.
// CHECK-LABEL: @slopes
// CHECK-SAME: (%[[X:.*]]: tensor<f32>, %[[Z:.*]]: tensor<f32>, %[[G:.*]]: tensor<f32>)
// CHECK-DAG: %[[ZERO:.*]] = arith.constant dense<0.0
// CHECK-DAG: %[[COS:.*]] = math.cos %[[X]]
// CHECK: %[[DX:.*]] = arith.mulf %[[G]], %[[COS]]
// CHECK: return %[[DX]], %[[ZERO]]
func.func @slopes(%x: tensor<f32>, %z: tensor<f32>, %g: tensor<f32>) -> (tensor<f32>, tensor<f32>) {
  %sine = math.sin %x : tensor<f32>
  %fixed = amp.detach %z : tensor<f32>
  %y = arith.addf %sine, %fixed : tensor<f32>
  %d:2 = amp.gradient (%y) with (%g) to (%x, %z)
      : (tensor<f32>, tensor<f32>, tensor<f32>, tensor<f32>) -> (tensor<f32>, tensor<f32>)
  return %d#0, %d#1 : tensor<f32>, tensor<f32>
}

// -----

// CHECK-LABEL: @unscaled
// CHECK: amp.matmul {{.*}} "its gradients have no loss scale, and could underflow f16", amp.unscaled, amp.width = "wide"
func.func @unscaled(%x: tensor<8x8xf32>, %w: tensor<8x8xf32>, %g: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %y = amp.matmul %x, %w : tensor<8x8xf32>, tensor<8x8xf32> -> tensor<8x8xf32>
  %dx = amp.gradient (%y) with (%g) to (%x) : (tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  return %dx : tensor<8x8xf32>
}

// -----

func.func @attention(%x: tensor<1x2x1x8xf32>) -> tensor<1x2x1x8xf32> {
  // expected-error @below {{ampc has no second derivative of attention}}
  %y = amp.attention %x, %x, %x {scale = 1.0}
      : (tensor<1x2x1x8xf32>, tensor<1x2x1x8xf32>, tensor<1x2x1x8xf32>) -> tensor<1x2x1x8xf32>
  %dx = amp.gradient (%y) with (%x) to (%x)
      : (tensor<1x2x1x8xf32>, tensor<1x2x1x8xf32>, tensor<1x2x1x8xf32>) -> tensor<1x2x1x8xf32>
  return %dx : tensor<1x2x1x8xf32>
}
