// RUN: amp-opt %s --split-input-file --amp-compact-gradients | FileCheck %s
// RUN: amp-opt %s --split-input-file --amp-compact-gradients --amp-expand-optimizer | FileCheck %s --check-prefix=NORM

// CHECK-LABEL: @long_table
// CHECK: amp.scan sum {{.*}} : tensor<8192xi32>
// CHECK: %[[SUMS:.*]] = amp.scatter_add {{.*}} : tensor<7x32xf32>, tensor<6x32xi32>, tensor<6x32xf32>
// CHECK: %[[WHOLE:.*]] = amp.gather %[[SUMS]], {{.*}} {amp.sparse_gradient} : {{.*}} -> tensor<8192x32xf32>
// CHECK: amp.update {{.*}} with %[[WHOLE]]
// NORM-LABEL: @long_table
// NORM: %[[SUMS:.*]] = amp.scatter_add {{.*}} : tensor<7x32xf32>
// NORM: arith.mulf %[[SUMS]], %[[SUMS]]
amp.optimizer @opt sgd {lr = 0.1}
amp.state parameter @long_table trained_by @opt : tensor<8192x32xf32>
func.func @train(%tokens: tensor<6x1xi64>, %rows: tensor<6x32xf32>, %loss: tensor<f32>) -> tensor<f32> {
  %zeros = arith.constant dense<0.0> : tensor<8192x32xf32>
  %indices = amp.broadcast %tokens : tensor<6x1xi64> -> tensor<6x32xi64>
  %g = amp.scatter_add %zeros, %indices, %rows dim 0 : tensor<8192x32xf32>, tensor<6x32xi64>, tensor<6x32xf32>
  %seed = amp.seed
  %applied, %overflowed = amp.update [@long_table] with %g loss %loss scale %seed : tensor<8192x32xf32>
  return %loss : tensor<f32>
}

// -----

// CHECK-LABEL: @many_tokens
// CHECK-NOT: amp.gather
// CHECK: return
amp.optimizer @opt sgd {lr = 0.1}
amp.state parameter @many_tokens trained_by @opt : tensor<8192x32xf32>
func.func @train(%tokens: tensor<4096x1xi64>, %rows: tensor<4096x32xf32>, %loss: tensor<f32>) -> tensor<f32> {
  %zeros = arith.constant dense<0.0> : tensor<8192x32xf32>
  %indices = amp.broadcast %tokens : tensor<4096x1xi64> -> tensor<4096x32xi64>
  %g = amp.scatter_add %zeros, %indices, %rows dim 0 : tensor<8192x32xf32>, tensor<4096x32xi64>, tensor<4096x32xf32>
  %seed = amp.seed
  %applied, %overflowed = amp.update [@many_tokens] with %g loss %loss scale %seed : tensor<8192x32xf32>
  return %loss : tensor<f32>
}

// -----

// The table is also a matrix operand, so its gradient is dense anyway.
// CHECK-LABEL: @tied
// CHECK-NOT: amp.gather
// CHECK: return
amp.optimizer @opt sgd {lr = 0.1}
amp.state parameter @tied trained_by @opt : tensor<8192x32xf32>
func.func @train(%tokens: tensor<6x1xi64>, %rows: tensor<6x32xf32>, %dense: tensor<8192x32xf32>, %loss: tensor<f32>) -> tensor<f32> {
  %zeros = arith.constant dense<0.0> : tensor<8192x32xf32>
  %indices = amp.broadcast %tokens : tensor<6x1xi64> -> tensor<6x32xi64>
  %sparse = amp.scatter_add %zeros, %indices, %rows dim 0 : tensor<8192x32xf32>, tensor<6x32xi64>, tensor<6x32xf32>
  %g = arith.addf %sparse, %dense : tensor<8192x32xf32>
  %seed = amp.seed
  %applied, %overflowed = amp.update [@tied] with %g loss %loss scale %seed : tensor<8192x32xf32>
  return %loss : tensor<f32>
}
