// RUN: amp-opt %s --amp-inline-calls --amp-differentiate | FileCheck %s --implicit-check-not=@bounded --implicit-check-not=math.cos
// RUN: amp-opt %s --amp-pipeline="dtype=f16 target=sm_80" -o %t

amp.optimizer @sgd sgd {lr = 0.1}
amp.state parameter @w trained_by @sgd : tensor<f32>

func.func private @sine(%x: tensor<f32>) -> tensor<f32> {
  %y = math.sin %x : tensor<f32>
  return %y : tensor<f32>
}
func.func private @bounded(%x: tensor<f32>, %y: tensor<f32>, %dy: tensor<f32>) -> tensor<f32> {
  %dx = math.tanh %dy : tensor<f32>
  return %dx : tensor<f32>
}

// The function takes the place of the body's derivative, and sees no loss scale.
// CHECK: %[[SEED:.*]] = amp.seed
// CHECK: %[[INVERSE:.*]] = arith.divf %{{.*}}, %[[SEED]]
// CHECK: %[[TRUE:.*]] = arith.mulf %[[SEED]], %[[INVERSE]]
// CHECK: %[[DX:.*]] = math.tanh %[[TRUE]]
// CHECK: %[[SCALED:.*]] = arith.mulf %[[DX]], %[[SEED]]
// CHECK: amp.update [@w] with %[[SCALED]]
func.func @train() -> tensor<f32> {
  %w = amp.load @w : tensor<f32>
  %y = amp.call @sine(%w) backward @bounded : (tensor<f32>) -> tensor<f32>
  return %y : tensor<f32>
}
