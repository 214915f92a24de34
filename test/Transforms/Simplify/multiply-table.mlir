// RUN: amp-opt %s --amp-simplify | FileCheck %s

!table = tensor<3x8xf32>

// CHECK-LABEL: @columns
// CHECK: %[[ALL:.*]] = amp.matmul {{.*}} : tensor<8x8xf32>, tensor<8x3xf32> -> tensor<8x3xf32>
// CHECK: amp.gather {{.*}} dim 2 : tensor<4x2x3xf32>, tensor<4x2x5xi64> -> tensor<4x2x5xf32>
func.func @columns(%table: !table, %tokens: tensor<20x1xi64>, %x: tensor<4x2x8xf32>) -> tensor<4x2x5xf32> {
  %0 = amp.broadcast %tokens : tensor<20x1xi64> -> tensor<20x8xi64>
  %1 = amp.gather %table, %0 dim 0 : !table, tensor<20x8xi64> -> tensor<20x8xf32>
  %2 = amp.reshape %1 : tensor<20x8xf32> -> tensor<4x5x8xf32>
  %3 = amp.transpose %2 [0, 2, 1] : tensor<4x5x8xf32> -> tensor<4x8x5xf32>
  %4 = amp.matmul %x, %3 : tensor<4x2x8xf32>, tensor<4x8x5xf32> -> tensor<4x2x5xf32>
  return %4 : tensor<4x2x5xf32>
}

// CHECK-LABEL: @rows
// CHECK: amp.scatter_add {{.*}} dim 2 : tensor<4x2x3xf32>, tensor<4x2x5xi64>, tensor<4x2x5xf32>
// CHECK: amp.matmul %{{.*}}, %arg0 : tensor<8x3xf32>, tensor<3x8xf32>
func.func @rows(%table: !table, %tokens: tensor<20x1xi64>, %x: tensor<4x2x5xf32>) -> tensor<4x2x8xf32> {
  %0 = amp.broadcast %tokens : tensor<20x1xi64> -> tensor<20x8xi64>
  %1 = amp.gather %table, %0 dim 0 : !table, tensor<20x8xi64> -> tensor<20x8xf32>
  %2 = amp.reshape %1 : tensor<20x8xf32> -> tensor<4x5x8xf32>
  %3 = amp.matmul %x, %2 : tensor<4x2x5xf32>, tensor<4x5x8xf32> -> tensor<4x2x8xf32>
  return %3 : tensor<4x2x8xf32>
}

// A table with more rows than are looked up for each product would be more work.
// CHECK-LABEL: @long_table
// CHECK-NOT: amp.scatter_add
func.func @long_table(%table: tensor<6x8xf32>, %tokens: tensor<20x1xi64>, %x: tensor<4x2x5xf32>) -> tensor<4x2x8xf32> {
  %0 = amp.broadcast %tokens : tensor<20x1xi64> -> tensor<20x8xi64>
  %1 = amp.gather %table, %0 dim 0 : tensor<6x8xf32>, tensor<20x8xi64> -> tensor<20x8xf32>
  %2 = amp.reshape %1 : tensor<20x8xf32> -> tensor<4x5x8xf32>
  %3 = amp.matmul %x, %2 : tensor<4x2x5xf32>, tensor<4x5x8xf32> -> tensor<4x2x8xf32>
  return %3 : tensor<4x2x8xf32>
}
