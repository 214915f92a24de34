// RUN: amp-opt %s | amp-opt | FileCheck %s
// RUN: amp-opt %s --mlir-print-op-generic | amp-opt | FileCheck %s

// CHECK: amp.optimizer @adam adamw {lr = 1.000000e-03 : f64, weight_decay = 1.000000e-01 : f64}
amp.optimizer @adam adamw {lr = 1.0e-3, weight_decay = 0.1}
// CHECK: amp.loss_scale {growth_interval = 100 : i64, init = 1.024000e+03 : f64}
amp.loss_scale {init = 1024.0, growth_interval = 100}
// CHECK: amp.training {accumulate = 4 : i64}
amp.training {accumulate = 4}
// CHECK: amp.state parameter @w trained_by @adam : tensor<4x8xf32>
amp.state parameter @w trained_by @adam : tensor<4x8xf32>
// CHECK: amp.state buffer @"a \22b\22" : tensor<i64> = dense<7> : tensor<i64>
amp.state buffer @"a \"b\"" : tensor<i64> = dense<7> : tensor<i64>

// CHECK-LABEL: @structure
func.func @structure(%x: tensor<2x4xf32>, %i: tensor<3x8xi64>) {
  // CHECK: amp.load @w : tensor<4x8xf32>
  %w = amp.load @w : tensor<4x8xf32>
  // CHECK: amp.reshape %{{.*}} : tensor<2x4xf32> -> tensor<8xf32>
  %0 = amp.reshape %x : tensor<2x4xf32> -> tensor<8xf32>
  // CHECK: amp.transpose %{{.*}} [1, 0] : tensor<2x4xf32> -> tensor<4x2xf32>
  %1 = amp.transpose %x [1, 0] : tensor<2x4xf32> -> tensor<4x2xf32>
  // CHECK: amp.broadcast %{{.*}} : tensor<8xf32> -> tensor<3x8xf32>
  %2 = amp.broadcast %0 : tensor<8xf32> -> tensor<3x8xf32>
  // CHECK: amp.slice %{{.*}} dim 1 from 2 : tensor<3x8xf32> -> tensor<3x5xf32>
  %3 = amp.slice %2 dim 1 from 2 : tensor<3x8xf32> -> tensor<3x5xf32>
  // CHECK: amp.concat %{{.*}}, %{{.*}} dim 0 : tensor<3x8xf32>, tensor<4x8xf32> -> tensor<7x8xf32>
  %4 = amp.concat %2, %w dim 0 : tensor<3x8xf32>, tensor<4x8xf32> -> tensor<7x8xf32>
  // CHECK: amp.iota dim 1 : tensor<2x6xi64>
  %5 = amp.iota dim 1 : tensor<2x6xi64>
  // CHECK: amp.gather %{{.*}}, %{{.*}} dim 0 : tensor<4x8xf32>, tensor<3x8xi64> -> tensor<3x8xf32>
  %6 = amp.gather %w, %i dim 0 : tensor<4x8xf32>, tensor<3x8xi64> -> tensor<3x8xf32>
  // CHECK: amp.scatter_add %{{.*}} dim 0 : tensor<4x8xf32>, tensor<3x8xi64>, tensor<3x8xf32>
  %7 = amp.scatter_add %w, %i, %6 dim 0 : tensor<4x8xf32>, tensor<3x8xi64>, tensor<3x8xf32>
  // CHECK: amp.scatter_reduce max %{{.*}} dim 0 {exclude_base} : tensor<4x8xf32>, tensor<3x8xi64>, tensor<3x8xf32>
  %most = amp.scatter_reduce max %w, %i, %6 dim 0 {exclude_base} : tensor<4x8xf32>, tensor<3x8xi64>, tensor<3x8xf32>
  // CHECK: amp.reduce max %{{.*}} [0] : tensor<4x8xf32> -> tensor<8xf32>
  %8 = amp.reduce max %7 [0] : tensor<4x8xf32> -> tensor<8xf32>
  return
}

!heads = tensor<1x4x2x8xf32>

// CHECK-LABEL: @network
func.func @network(%x: tensor<4x4xf32>, %t: tensor<4xi64>, %q: !heads, %m: tensor<1x2x4x4xf32>) {
  // CHECK: amp.matmul %{{.*}}, %{{.*}} {pinned} : tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x4xf32>
  %0 = amp.matmul %x, %x {pinned} : tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x4xf32>
  // CHECK: amp.layer_norm %{{.*}} eps 1.000000e-05 : tensor<4x4xf32>
  %1 = amp.layer_norm %0 eps 1.0e-5 : tensor<4x4xf32>
  // CHECK: amp.dropout %{{.*}} rate 1.000000e-01 stream 3 : tensor<4x4xf32>
  %2 = amp.dropout %1 rate 0.1 stream 3 : tensor<4x4xf32>
  // CHECK: amp.cross_entropy %{{.*}}, %{{.*}} ignore -100 :
  %3 = amp.cross_entropy %2, %t ignore -100 : tensor<4x4xf32>, tensor<4xi64> -> tensor<4xf32>
  // CHECK: amp.attention %{{.*}} mask %{{.*}} {causal, scale = 5.000000e-01 : f64}
  %4 = amp.attention %q, %q, %q mask %m {scale = 0.5, causal} : (!heads, !heads, !heads, tensor<1x2x4x4xf32>) -> !heads
  return
}

// CHECK-LABEL: amp.kernel @embed columns 8 (%{{.*}}: memref<?xi64>,
amp.kernel @embed columns 8 (%tokens: memref<?xi64>, %table: memref<?xf32>, %out: memref<?xf32>) {
  // CHECK: %[[TOKEN:.*]] = amp.get %{{.*}}[row floordiv 2] : memref<?xi64>
  %token = amp.get %tokens[row floordiv 2] : memref<?xi64>
  // CHECK: amp.position [col]
  %col = amp.position [col]
  %inside = arith.cmpi slt, %col, %token : i64
  // CHECK: amp.get %{{.*}}[col + s0 * 8](%[[TOKEN]]) if %{{.*}} : memref<?xf32>
  %v = amp.get %table[s0 * 8 + col](%token) if %inside : memref<?xf32>
  // CHECK: amp.row_reduce sum %{{.*}} : f32
  %sum = amp.row_reduce sum %v : f32
  // CHECK: amp.put %{{.*}}, %{{.*}}[row] : memref<?xf32>
  amp.put %sum, %out[row] : memref<?xf32>
}
