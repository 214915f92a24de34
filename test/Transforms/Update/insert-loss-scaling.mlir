// RUN: amp-opt %s --split-input-file --verify-diagnostics --amp-insert-loss-scaling | FileCheck %s
// RUN: amp-opt %inputs/linear.mlir --amp-pipeline="dtype=f16 stop-after=amp-insert-loss-scaling" | FileCheck %s --check-prefix=F16
// RUN: amp-opt %inputs/linear.mlir --amp-pipeline="dtype=bf16 stop-after=amp-insert-loss-scaling" | FileCheck %s --check-prefix=BF16

// F16: amp.state control @"amp:scale" : tensor<f32> = dense<6.553600e+04>
// BF16: amp.loss_scale {fixed = 1.000000e+00 : f64}
// BF16-NOT: amp:scale

amp.optimizer @opt sgd {lr = 0.1}
amp.state parameter @w trained_by @opt : tensor<f32>
amp.loss_scale {fixed = 128.0}

// CHECK: %[[SCALE:.*]] = arith.constant dense<1.280000e+02>
// CHECK: %[[SCALED:.*]] = arith.mulf %[[SCALE]], %arg0
// CHECK: %[[INVERSE:.*]] = arith.constant dense<7.812500e-03>
// CHECK: %[[UNSCALED:.*]] = arith.mulf %[[SCALED]], %[[INVERSE]]
// CHECK: amp.update [@w] with %[[UNSCALED]] loss %arg0 scale %[[SCALE]]
// CHECK-NEXT: return
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  %seed = amp.seed
  %g = arith.mulf %seed, %x : tensor<f32>
  %applied, %overflowed = amp.update [@w] with %g loss %x scale %seed : tensor<f32>
  return %x : tensor<f32>
}

// -----

amp.optimizer @opt sgd {lr = 0.1}
amp.state parameter @w trained_by @opt : tensor<f32>
amp.loss_scale {max = 1024.0, min = 4.0, growth_interval = 7}

// The first scale is brought under the ceiling.
// CHECK: amp.state control @"amp:scale" : tensor<f32> = dense<1.024000e+03>
// CHECK: %[[SCALE:.*]] = amp.load @"amp:scale"
// CHECK: %[[APPLIED:.*]], %[[OVERFLOWED:.*]] = amp.update
// CHECK: arith.constant dense<7>
// CHECK: %[[GROWS:.*]] = arith.andi %[[APPLIED]]
// CHECK: %[[CEILING:.*]] = arith.constant dense<1.024000e+03>
// CHECK: %[[LARGER:.*]] = arith.minimumf %{{.*}}, %[[CEILING]]
// CHECK: %[[FLOOR:.*]] = arith.constant dense<4.000000e+00>
// CHECK: %[[SMALLER:.*]] = arith.maximumf %{{.*}}, %[[FLOOR]]
// CHECK: %[[CALM:.*]] = arith.select %[[GROWS]], %[[LARGER]], %[[SCALE]]
// CHECK: %[[NEXT:.*]] = arith.select %[[OVERFLOWED]], %[[SMALLER]], %[[CALM]]
// CHECK: amp.store @"amp:scale", %[[NEXT]]
// CHECK: amp.store @"amp:growth_tracker"
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  %seed = amp.seed
  %applied, %overflowed = amp.update [@w] with %seed loss %x scale %seed : tensor<f32>
  return %x : tensor<f32>
}

// -----

// expected-error @below {{run --amp-differentiate first}}
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}
