// RUN: amp-opt %s --amp-pipeline="stop-after=amp-expand-optimizer" | FileCheck %s --implicit-check-not=amp.random
// RUN: amp-opt %s --amp-pipeline="opt-level=O3 stop-after=amp-expand-optimizer" \
// RUN:   | FileCheck %s --check-prefix=O3 --implicit-check-not=master

// CHECK-DAG: amp.state moment @"w:master" : tensor<8xf32>
// CHECK-DAG: amp.store @"w:master", %{{.*}} : tensor<8xf32>
// CHECK-DAG: amp.store @w, %{{.*}} : tensor<8xbf16>
// O3: amp.random
amp.optimizer @sgd sgd {lr = 0.1}
amp.state parameter @w trained_by @sgd : tensor<8xbf16>
func.func @train() -> tensor<f32> {
  %w = amp.load @w : tensor<8xbf16>
  %wide = arith.extf %w : tensor<8xbf16> to tensor<8xf32>
  %loss = amp.reduce sum %wide [0] : tensor<8xf32> -> tensor<f32>
  return %loss : tensor<f32>
}
