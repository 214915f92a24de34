// RUN: amp-opt %s --amp-assign-precision --amp-probe-gradients | FileCheck %s --implicit-check-not=amp.tap
// RUN: amp-opt %s --amp-assign-precision --amp-probe-gradients --amp-differentiate --amp-collect-probes=sizes \
// RUN:   | FileCheck %s --check-prefix=SIZES --implicit-check-not=amp.load --implicit-check-not=amp.matmul

// The input has no gradient, a weight's is f32, and so are the pinned op's.
// CHECK: amp.narrow_ops = ["#0", "#1"]
// CHECK: amp.tap product {{.*}} subject = "#0"
// CHECK: amp.tap operand {{.*}} subject = "#1"
// CHECK: amp.tap product {{.*}} subject = "#1"

// The seed has the fixed scale, and no weight's gradient is computed.
// SIZES: amp.load @w
// SIZES-COUNT-2: amp.matmul
// SIZES: amp.reduce max
// SIZES: amp.matmul
// SIZES: amp.reduce max

!m = tensor<64x64xf32>
amp.optimizer @opt sgd {lr = 0.1}
amp.loss_scale {fixed = 8.0}
amp.state parameter @w trained_by @opt : !m
func.func @train(%x: !m) -> tensor<f32> {
  %w = amp.load @w : !m
  %0 = amp.matmul %x, %w : !m, !m -> !m
  %1 = math.tanh %0 : !m
  %2 = amp.matmul %1, %w : !m, !m -> !m
  %3 = amp.matmul %2, %w {pinned} : !m, !m -> !m
  %loss = amp.reduce sum %3 [0, 1] : !m -> tensor<f32>
  return %loss : tensor<f32>
}
