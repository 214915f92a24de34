// RUN: amp-opt %s --amp-pipeline="stop-after=amp-split-backward" | FileCheck %s

// A weight that is stored as nn.Linear stores it gets its gradient in that order,
// although the norm reads it too. An update that transposed it would be slow.
// CHECK-NOT: amp.matmul {{.*}} -> tensor<1x32x48xf32>
// CHECK: amp.matmul {{.*}} -> tensor<1x48x32xf32>
// CHECK-NOT: amp.matmul
amp.optimizer @group sgd {lr = 0.1 : f64}
amp.state parameter @weight trained_by @group : tensor<48x32xf32>
func.func @train(%x: tensor<16x32xf32>, %y: tensor<16xi64>) -> tensor<f32> {
  %w = amp.load @weight : tensor<48x32xf32>
  %t = amp.transpose %w [1, 0] : tensor<48x32xf32> -> tensor<32x48xf32>
  %z = amp.matmul %x, %t : tensor<16x32xf32>, tensor<32x48xf32> -> tensor<16x48xf32>
  %l = amp.cross_entropy %z, %y : tensor<16x48xf32>, tensor<16xi64> -> tensor<16xf32>
  %loss = amp.reduce sum %l [0] : tensor<16xf32> -> tensor<f32>
  return %loss : tensor<f32>
}
