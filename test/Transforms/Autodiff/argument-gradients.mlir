// RUN: amp-opt %s --split-input-file --amp-pipeline="dtype=f16 stop-after=amp-insert-loss-scaling" | FileCheck %s
// RUN: amp-opt %s --split-input-file --amp-pipeline="expose-gradients=true" | FileCheck %s --check-prefix=EXPOSED
// RUN: amp-opt %s --split-input-file --amp-pipeline="probes=matrix" | FileCheck %s --check-prefix=REPLAY
// RUN: amp-opt %s --split-input-file --amp-pipeline="stop-after=amp-differentiate" | amp-opt --split-input-file
// RUN: amp-opt %s --split-input-file --amp-pipeline="target=sm_80 ranks=2 widen=none#0 widen-result=none#1"
// RUN: amp-opt %s --split-input-file --amp-explain

// The gradient is unscaled, and zero for an argument that the loss ignores.
// CHECK-LABEL: func.func @train
// CHECK-SAME: -> (tensor<f32>, tensor<4x4xf32> {amp.gradient_of = 0 : i64}, tensor<4x4xf32> {amp.gradient_of = 2 : i64})
// CHECK: %[[INVERSE:.*]] = arith.divf
// CHECK: %[[FACTOR:.*]] = amp.broadcast %[[INVERSE]]
// CHECK: %[[UNSCALED:.*]] = arith.mulf %{{.*}}, %[[FACTOR]]
// CHECK: return %{{.*}}, %[[UNSCALED]],
// EXPOSED: {amp.gradient_of = 2 : i64}, tensor<4x4xf32> {amp.name = "w:gradient"})
// REPLAY: gradient, {{[^}]*}}op = "input", {{[^}]*}}subject = "input 0"
!m = tensor<4x4xf32>
amp.optimizer @sgd sgd {lr = 0.1}
amp.state parameter @w trained_by @sgd : !m
func.func @train(%x: !m {amp.wants_gradient}, %unused: !m,
                 %idle: !m {amp.wants_gradient}) -> tensor<f32> {
  %w = amp.load @w : !m
  %0 = amp.matmul %x, %w : !m, !m -> !m
  %loss = amp.reduce sum %0 [0, 1] : !m -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// No parameter is needed, and a weight's gradient is never 16-bit.
// CHECK-LABEL: func.func @train
// CHECK: amp.matmul {{.*}} -> tensor<4x4xf16>
// CHECK: amp.matmul {{.*}} -> tensor<4x4xf32>
// CHECK: amp.update [] loss
!m = tensor<4x4xf32>
func.func @train(%x: !m, %w: !m {amp.wants_gradient, amp.weight}) -> tensor<f32> {
  %0 = amp.matmul %x, %w : !m, !m -> !m
  %loss = amp.reduce sum %0 [0, 1] : !m -> tensor<f32>
  return %loss : tensor<f32>
}
