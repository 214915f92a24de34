// RUN: amp-opt %s --amp-pipeline="opt-level=O0 stop-after=amp-decompose" | amp-opt --amp-simplify | FileCheck %s

amp.optimizer @rms rmsprop {lr = 0.1, alpha = 0.5, centered}
amp.state parameter @w trained_by @rms : tensor<4xf32>

// CHECK-DAG: amp.state hyperparameter @"rms:alpha" : tensor<f32> = dense<5.000000e-01>
// CHECK-DAG: amp.state moment @"w:square_avg"
// CHECK-DAG: amp.state moment @"w:grad_avg"
// CHECK-LABEL: func.func @train
// CHECK: %[[ZERO:.*]] = arith.constant dense<0.000000e+00> : tensor<f32>
// CHECK: arith.mulf %arg0, %arg0
// CHECK: amp.store @w,
// CHECK: return %[[ZERO]]
func.func @train(%g: tensor<4xf32>) -> tensor<f32> {
  %w = amp.load @w : tensor<4xf32>
  %loss = amp.given_gradient %w, %g : tensor<4xf32>
  return %loss : tensor<f32>
}
