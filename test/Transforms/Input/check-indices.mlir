// RUN: amp-opt %s --amp-check-indices | FileCheck %s

// The tokens are checked once, not once for each feature.
// CHECK-LABEL: @embedding
// CHECK: amp.assert %{{.*}}, "an index is outside [0, 97)" : tensor<5x1xi1>
func.func @embedding(%table: tensor<97x8xf32>, %tokens: tensor<5x1xi64>) -> tensor<5x8xf32> {
  %0 = amp.broadcast %tokens : tensor<5x1xi64> -> tensor<5x8xi64>
  %1 = amp.gather %table, %0 dim 0 : tensor<97x8xf32>, tensor<5x8xi64> -> tensor<5x8xf32>
  return %1 : tensor<5x8xf32>
}

// CHECK-LABEL: @labels
// CHECK: arith.constant dense<-100>
// CHECK: %[[VALID:.*]] = arith.ori
// CHECK: amp.assert %[[VALID]], "a class label is outside [0, 8)"
func.func @labels(%logits: tensor<5x8xf32>, %labels: tensor<5xi64>) -> tensor<5xf32> {
  %0 = amp.cross_entropy %logits, %labels ignore -100 : tensor<5x8xf32>, tensor<5xi64> -> tensor<5xf32>
  return %0 : tensor<5xf32>
}

// CHECK-LABEL: @known_in_range
// CHECK-NOT: amp.assert
func.func @known_in_range(%x: tensor<8xf32>) -> tensor<2xf32> {
  %positions = amp.iota dim 0 : tensor<8xi64>
  %picks = arith.constant dense<[7, 0]> : tensor<2xi64>
  %0 = amp.gather %x, %positions dim 0 : tensor<8xf32>, tensor<8xi64> -> tensor<8xf32>
  %1 = amp.gather %0, %picks dim 0 : tensor<8xf32>, tensor<2xi64> -> tensor<2xf32>
  return %1 : tensor<2xf32>
}
