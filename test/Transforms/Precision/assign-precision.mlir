// RUN: amp-opt %s --amp-assign-precision="opt-level=O0" | FileCheck %s --check-prefix=O0
// RUN: amp-opt %s --amp-assign-precision="opt-level=O1 dtype=f16" | FileCheck %s --check-prefix=O1
// RUN: amp-opt %s --amp-assign-precision | FileCheck %s

// O0-NOT: arith.truncf
// O0: amp.matmul {{.*}} amp.reason = "O0 is f32"
// O0-NOT: arith.truncf

// O1: amp.matmul {{.*}} : tensor<4x4xf16>, tensor<4x4xf16> -> tensor<4x4xf32>

// The cast goes before the transpose, and the residual sum stays f32.
// CHECK-LABEL: @residual
// CHECK-SAME: (%[[X:.*]]: tensor<4x4xf32>, %[[W:.*]]: tensor<4x4xf32>)
// CHECK-DAG: %[[X16:.*]] = arith.truncf %[[X]]
// CHECK-DAG: %[[W16:.*]] = arith.truncf %[[W]]
// CHECK: %[[WT:.*]] = amp.transpose %[[W16]]
// CHECK: %[[Y16:.*]] = amp.matmul %[[X16]], %[[WT]] {{.*}} -> tensor<4x4xbf16>
// CHECK: %[[Y:.*]] = arith.extf %[[Y16]]
// CHECK: arith.addf %[[X]], %[[Y]] : tensor<4x4xf32>
func.func @residual(%x: tensor<4x4xf32>, %w: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %0 = amp.transpose %w [1, 0] : tensor<4x4xf32> -> tensor<4x4xf32>
  %1 = amp.matmul %x, %0 : tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x4xf32>
  %2 = arith.addf %x, %1 : tensor<4x4xf32>
  return %2 : tensor<4x4xf32>
}

// CHECK-LABEL: @chain
// CHECK: %[[FIRST:.*]] = amp.matmul
// CHECK-NEXT: %[[SECOND:.*]] = amp.matmul %[[FIRST]], %[[FIRST]]
// CHECK-NEXT: %[[WIDE:.*]] = arith.extf %[[SECOND]]
// CHECK-NEXT: amp.matmul %[[WIDE]], %[[WIDE]] {{.*}} amp.reason = "pinned to f32"
func.func @chain(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %0 = amp.matmul %x, %x : tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x4xf32>
  %1 = amp.matmul %0, %0 : tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x4xf32>
  %2 = amp.matmul %1, %1 {pinned} : tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x4xf32>
  return %2 : tensor<4x4xf32>
}

// CHECK-LABEL: @small_slice
// CHECK: %[[SLICE:.*]] = amp.slice {{.*}} -> tensor<4x4xf32>
// CHECK: arith.truncf %[[SLICE]]
func.func @small_slice(%x: tensor<64x4xf32>) -> tensor<4x4xf32> {
  %0 = amp.slice %x dim 0 from 8 : tensor<64x4xf32> -> tensor<4x4xf32>
  %1 = amp.matmul %0, %0 : tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x4xf32>
  return %1 : tensor<4x4xf32>
}

!heads = tensor<1x4x2x8xf32>

// CHECK-LABEL: @mask_stays_wide
// CHECK: amp.attention {{.*}} : (tensor<1x4x2x8xbf16>, tensor<1x4x2x8xbf16>, tensor<1x4x2x8xbf16>, tensor<1x2x4x4xf32>)
func.func @mask_stays_wide(%x: !heads, %mask: tensor<1x2x4x4xf32>) -> !heads {
  %0 = amp.attention %x, %x, %x mask %mask {scale = 1.0} : (!heads, !heads, !heads, tensor<1x2x4x4xf32>) -> !heads
  return %0 : !heads
}
