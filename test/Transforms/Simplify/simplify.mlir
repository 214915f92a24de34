// RUN: amp-opt %s --amp-simplify | FileCheck %s

// CHECK-LABEL: @views_cancel
// CHECK-SAME: (%[[X:.*]]: tensor<2x3x4xf32>)
// CHECK-NEXT: return %[[X]]
func.func @views_cancel(%x: tensor<2x3x4xf32>) -> tensor<2x3x4xf32> {
  %0 = amp.transpose %x [1, 2, 0] : tensor<2x3x4xf32> -> tensor<3x4x2xf32>
  %1 = amp.reshape %0 : tensor<3x4x2xf32> -> tensor<24xf32>
  %2 = amp.reshape %1 : tensor<24xf32> -> tensor<3x4x2xf32>
  %3 = amp.transpose %2 [2, 0, 1] : tensor<3x4x2xf32> -> tensor<2x3x4xf32>
  %4 = amp.concat %3, %3 dim 0 : tensor<2x3x4xf32>, tensor<2x3x4xf32> -> tensor<4x3x4xf32>
  %5 = amp.slice %4 dim 0 from 2 : tensor<4x3x4xf32> -> tensor<2x3x4xf32>
  return %5 : tensor<2x3x4xf32>
}

// CHECK-LABEL: @constants_fold
// CHECK-NEXT: arith.constant dense<6.000000e+00> : tensor<2x3xf32>
// CHECK-NEXT: return
func.func @constants_fold() -> tensor<2x3xf32> {
  %three = arith.constant dense<3.0> : tensor<f32>
  %0 = amp.broadcast %three : tensor<f32> -> tensor<2x3xf32>
  %1 = arith.addf %0, %0 : tensor<2x3xf32>
  return %1 : tensor<2x3xf32>
}

// CHECK-LABEL: @cube
// CHECK-SAME: (%[[X:.*]]: tensor<4xf32>)
// CHECK-NEXT: %[[SQUARE:.*]] = arith.mulf %[[X]], %[[X]]
// CHECK-NEXT: %[[CUBE:.*]] = arith.mulf %[[SQUARE]], %[[X]]
// CHECK-NEXT: return %[[CUBE]], %[[SQUARE]]
func.func @cube(%x: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %three = arith.constant dense<3.0> : tensor<4xf32>
  %0 = math.powf %x, %three : tensor<4xf32>
  %1 = arith.mulf %x, %x : tensor<4xf32>
  return %0, %1 : tensor<4xf32>, tensor<4xf32>
}

// CHECK-LABEL: @unit_transpose
// CHECK-NEXT: amp.reshape
func.func @unit_transpose(%x: tensor<1x4xf32>) -> tensor<4x1xf32> {
  %0 = amp.transpose %x [1, 0] : tensor<1x4xf32> -> tensor<4x1xf32>
  return %0 : tensor<4x1xf32>
}

// CHECK-LABEL: @compute_before_broadcast
// CHECK: arith.mulf {{.*}} : tensor<3xf32>
// CHECK-NEXT: amp.broadcast
// CHECK-NEXT: return
func.func @compute_before_broadcast(%x: tensor<3xf32>) -> tensor<2x3xf32> {
  %two = arith.constant dense<2.0> : tensor<2x3xf32>
  %0 = amp.broadcast %x : tensor<3xf32> -> tensor<2x3xf32>
  %1 = arith.mulf %0, %two : tensor<2x3xf32>
  return %1 : tensor<2x3xf32>
}

// CHECK-LABEL: @transposed_product
// CHECK-SAME: (%[[A:.*]]: tensor<2x3xf32>, %[[B:.*]]: tensor<3x4xf32>)
// CHECK-NEXT: %[[BT:.*]] = amp.transpose %[[B]]
// CHECK-NEXT: %[[AT:.*]] = amp.transpose %[[A]]
// CHECK-NEXT: amp.matmul %[[BT]], %[[AT]] {pinned}
// CHECK-NEXT: return
func.func @transposed_product(%a: tensor<2x3xf32>, %b: tensor<3x4xf32>) -> tensor<4x2xf32> {
  %0 = amp.matmul %a, %b {pinned} : tensor<2x3xf32>, tensor<3x4xf32> -> tensor<2x4xf32>
  %1 = amp.transpose %0 [1, 0] : tensor<2x4xf32> -> tensor<4x2xf32>
  return %1 : tensor<4x2xf32>
}

// CHECK-LABEL: @scatters_onto_addend
// CHECK-SAME: (%[[DENSE:[^:]*]]:
// CHECK-NEXT: %[[FIRST:.*]] = amp.scatter_add %[[DENSE]],
// CHECK-NEXT: amp.scatter_add %[[FIRST]],
// CHECK-NEXT: return
func.func @scatters_onto_addend(%dense: tensor<8xf32>, %i: tensor<3xi64>, %u: tensor<3xf32>) -> tensor<8xf32> {
  %zeros = arith.constant dense<0.0> : tensor<8xf32>
  %0 = amp.scatter_add %zeros, %i, %u dim 0 : tensor<8xf32>, tensor<3xi64>, tensor<3xf32>
  %1 = amp.scatter_add %0, %i, %u dim 0 : tensor<8xf32>, tensor<3xi64>, tensor<3xf32>
  %2 = arith.addf %1, %dense : tensor<8xf32>
  return %2 : tensor<8xf32>
}

// CHECK-LABEL: @scatter_onto_addend
// CHECK-SAME: (%[[DENSE:[^:]*]]:
// CHECK-NEXT: amp.scatter_add %[[DENSE]],
// CHECK-NEXT: return
func.func @scatter_onto_addend(%dense: tensor<8xf32>, %i: tensor<3xi64>, %u: tensor<3xf32>) -> tensor<8xf32> {
  %zeros = arith.constant dense<0.0> : tensor<8xf32>
  %0 = amp.scatter_add %zeros, %i, %u dim 0 : tensor<8xf32>, tensor<3xi64>, tensor<3xf32>
  %1 = arith.addf %0, %dense : tensor<8xf32>
  return %1 : tensor<8xf32>
}
