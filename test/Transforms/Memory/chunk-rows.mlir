// RUN: amp-opt %s --split-input-file --amp-assign-precision --amp-differentiate --amp-chunk-rows="rows=16" \
// RUN:   | FileCheck %s --check-prefixes=CHECK,CPU
// RUN: amp-opt %s --split-input-file --amp-assign-precision --amp-differentiate --amp-chunk-rows="rows=16 target=sm_90" \
// RUN:   | FileCheck %s --check-prefixes=CHECK,GPU
// RUN: amp-opt %s --split-input-file --amp-assign-precision --amp-differentiate --amp-chunk-rows \
// RUN:   | FileCheck %s --check-prefix=SMALL
// SMALL-NOT: amp.loop

// One loop has all three products. A GPU's weight is padded once, before it.
// CHECK-LABEL: @plain
// CHECK-NOT: 64x99x
// GPU: amp.concat {{.*}} -> tensor<8x104xbf16>
// CHECK: amp.loop 4 {{.*}} {amp.chunks}
// CPU: amp.matmul {{.*}} -> tensor<16x99xbf16>
// GPU: amp.matmul {{.*}} -> tensor<16x104xbf16>
// CHECK: amp.cross_entropy {{.*}} -> tensor<16xf32>
// CHECK: amp.add_product
// CHECK: amp.matmul {{.*}} -> tensor<16x8xf32>
// CHECK-NOT: amp.matmul
// CHECK-NOT: 64x99x
// CHECK: amp.update
amp.optimizer @sgd sgd {lr = 0.1}
amp.state parameter @plain trained_by @sgd : tensor<8x99xf32>
amp.state parameter @h trained_by @sgd : tensor<64x8xf32>
func.func @train(%labels: tensor<64xi64>) -> tensor<f32> {
  %h = amp.load @h : tensor<64x8xf32>
  %w = amp.load @plain : tensor<8x99xf32>
  %z = amp.matmul %h, %w : tensor<64x8xf32>, tensor<8x99xf32> -> tensor<64x99xf32>
  %each = amp.cross_entropy %z, %labels : tensor<64x99xf32>, tensor<64xi64> -> tensor<64xf32>
  %loss = amp.reduce sum %each [0] : tensor<64xf32> -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// Each row's gradient needs the total, so a second loop repeats the product. The
// padding of the last chunk is kept out of the weight's gradient.
// CHECK-LABEL: @coupled
// CHECK: amp.loop 2
// CHECK: amp.matmul
// CHECK-NOT: amp.add_product
// CHECK: amp.yield
// CHECK: math.tanh
// CHECK: amp.loop 2
// CHECK: amp.matmul
// CHECK: arith.select {{.*}} tensor<32x96xbf16>
// CHECK: amp.add_product
amp.optimizer @sgd sgd {lr = 0.1}
amp.state parameter @coupled trained_by @sgd : tensor<8x96xf32>
func.func @train(%h: tensor<41x8xf32>, %labels: tensor<41xi64>) -> tensor<f32> {
  %w = amp.load @coupled : tensor<8x96xf32>
  %z = amp.matmul %h, %w : tensor<41x8xf32>, tensor<8x96xf32> -> tensor<41x96xf32>
  %each = amp.cross_entropy %z, %labels : tensor<41x96xf32>, tensor<41xi64> -> tensor<41xf32>
  %total = amp.reduce sum %each [0] : tensor<41xf32> -> tensor<f32>
  %loss = math.tanh %total : tensor<f32>
  return %loss : tensor<f32>
}

// -----

// CHECK-LABEL: @returned
// CHECK-NOT: amp.loop
amp.optimizer @sgd sgd {lr = 0.1}
amp.state parameter @returned trained_by @sgd : tensor<8x96xf32>
func.func @train(%h: tensor<64x8xf32>, %labels: tensor<64xi64>) -> (tensor<f32>, tensor<64x96xf32>) {
  %w = amp.load @returned : tensor<8x96xf32>
  %z = amp.matmul %h, %w : tensor<64x8xf32>, tensor<8x96xf32> -> tensor<64x96xf32>
  %each = amp.cross_entropy %z, %labels : tensor<64x96xf32>, tensor<64xi64> -> tensor<64xf32>
  %loss = amp.reduce sum %each [0] : tensor<64xf32> -> tensor<f32>
  return %loss, %z : tensor<f32>, tensor<64x96xf32>
}
