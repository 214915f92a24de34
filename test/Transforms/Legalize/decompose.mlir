// RUN: amp-opt %s --amp-decompose --amp-simplify | FileCheck %s

// CHECK: amp.state control @"amp:seed"

// CHECK-LABEL: @softmax
// CHECK: amp.reduce max %{{.*}} [1] : tensor<6x8xf32> -> tensor<6xf32>
// CHECK: math.exp
// CHECK: amp.reduce sum %{{.*}} [1] : tensor<6x8xf32> -> tensor<6xf32>
func.func @softmax(%x: tensor<2x3x8xf32>) -> tensor<2x3x8xf32> {
  %0 = amp.softmax %x : tensor<2x3x8xf32>
  %1 = amp.detach %0 : tensor<2x3x8xf32>
  return %1 : tensor<2x3x8xf32>
}

// CHECK-LABEL: @dropout
// CHECK-DAG: amp.load @"amp:counter"
// CHECK-DAG: amp.iota dim 0 : tensor<8xi64>
// CHECK: arith.cmpi uge
func.func @dropout(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = amp.dropout %x rate 0.5 stream 1 : tensor<8xf32>
  return %0 : tensor<8xf32>
}

// CHECK-LABEL: @columns
// CHECK: amp.block_sum %{{.*}} rows 32 : tensor<70x8xf32> -> tensor<3x8xf32>
// CHECK: amp.block_sum %{{.*}} rows 3 : tensor<3x8xf32> -> tensor<1x8xf32>
func.func @columns(%x: tensor<7x10x8xf32>) -> tensor<8xf32> {
  %0 = amp.reduce sum %x [0, 1] : tensor<7x10x8xf32> -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// CHECK-LABEL: @middle
// CHECK: amp.transpose %{{.*}} [0, 2, 1]
// CHECK: amp.reduce min %{{.*}} [1] : tensor<8x3xf32>
func.func @middle(%x: tensor<2x3x4xf32>) -> tensor<2x4xf32> {
  %0 = amp.reduce min %x [1] : tensor<2x3x4xf32> -> tensor<2x4xf32>
  return %0 : tensor<2x4xf32>
}

// A prime length is padded to whole pieces.
// CHECK-LABEL: @long_sum
// CHECK: amp.concat
// CHECK: amp.reduce sum %{{.*}} [1] : tensor<25x4096xf32>
// CHECK: amp.reduce sum %{{.*}} [1] : tensor<1x25xf32>
func.func @long_sum(%x: tensor<100003xf32>) -> tensor<f32> {
  %0 = amp.reduce sum %x [0] : tensor<100003xf32> -> tensor<f32>
  return %0 : tensor<f32>
}

!heads = tensor<2x4x3x8xf32>

// CHECK-LABEL: @matrix_ops
// CHECK: amp.matmul {{.*}} : tensor<8x3x8xf32>, tensor<8x8x5xf32> -> tensor<8x3x5xf32>
func.func @matrix_ops(%x: !heads, %w: tensor<2x4x8x5xf32>) -> tensor<2x4x3x5xf32> {
  %1 = amp.matmul %x, %w : !heads, tensor<2x4x8x5xf32> -> tensor<2x4x3x5xf32>
  return %1 : tensor<2x4x3x5xf32>
}
