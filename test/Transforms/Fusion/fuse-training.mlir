// RUN: amp-opt %s --amp-pipeline="dtype=f16 stop-after=amp-plan-memory" \
// RUN:   | FileCheck %s --implicit-check-not=amp.launch --implicit-check-not=amp.matmul
// RUN: amp-opt %s --amp-pipeline="dtype=f16 fusion=false stop-after=amp-fuse" \
// RUN:   | FileCheck %s --check-prefix=UNFUSED

// UNFUSED-COUNT-100: amp.launch

// A whole step. Every launch and call is listed, so lost fusion fails the test.

// The dropout key, and then bias, activation, dropout, residual and norm.
// CHECK: amp.launch @elementwise_{{.*}} [1, 1]
// CHECK: amp.launch @rows_{{.*}} [64, 32]
// The mean of the head's weight, and its centered copy.
// CHECK: amp.launch @rows_{{.*}} [32, 32]
// CHECK: amp.launch @elementwise_{{.*}} [32, 48]
// CHECK: amp.matmul
// The cross-entropy, its gradient, and the check for an overflow of the logits.
// CHECK: amp.launch @rows_{{.*}} [64, 48] {{.*}} tensor<64x48xf16>)
// The sums of the loss and of that check.
// CHECK: amp.launch @rows_{{.*}} [1, 64]
// CHECK-COUNT-2: amp.matmul
// The rest of the backward pass stores only the bias's partial sums.
// CHECK: amp.launch @rows_{{.*}} [64, 32] {{.*}} -> tensor<2x32xf32>
// CHECK: amp.launch @columns_{{.*}} [2, 32]
// The label check.
// CHECK: amp.launch @rows_{{.*}} [1, 64]
// One read of each gradient unscales it, checks it and takes its norm.
// CHECK: amp.launch @rows_{{.*}} [1, 1536]
// CHECK: amp.launch @rows_{{.*}} [1, 32]
// CHECK: amp.launch @elementwise_{{.*}} [1, 8]
// CHECK: amp.publish
// CHECK: amp.launch @elementwise_{{.*}} [1, 1]
// One more clips, updates and writes the 16-bit copy, all in place.
// CHECK: amp.launch @elementwise_{{.*}} [1, 1536] {{.*}} = [@"head:exp_avg", @"head:exp_avg_sq", @head, @"head:half"]
// CHECK: amp.launch @elementwise_{{.*}} [1, 32] {{.*}} = [@"bias:exp_avg", @"bias:exp_avg_sq", @bias]
// CHECK: amp.launch @elementwise_{{.*}} [1, 1] {{.*}}@"amp:scale"
// CHECK: func.func @"amp:refresh"
// CHECK: amp.launch {{.*}} = [@"head:half"]

!rows = tensor<64x32xf32>

amp.optimizer @opt adam {lr = 1.0e-3}
amp.training {max_grad_norm = 1.0}
amp.state parameter @bias trained_by @opt : tensor<32xf32>
amp.state parameter @head trained_by @opt : tensor<32x48xf32>

func.func @train(%x: !rows, %residual: !rows, %labels: tensor<64xi64>) -> tensor<f32> {
  %bias = amp.load @bias : tensor<32xf32>
  %head = amp.load @head : tensor<32x48xf32>
  %0 = amp.broadcast %bias : tensor<32xf32> -> !rows
  %1 = arith.addf %x, %0 : !rows
  %2 = math.tanh %1 : !rows
  %3 = amp.dropout %2 rate 0.1 stream 0 : !rows
  %4 = arith.addf %residual, %3 : !rows
  %5 = amp.layer_norm %4 eps 1.0e-5 : !rows
  %6 = amp.matmul %5, %head : !rows, tensor<32x48xf32> -> tensor<64x48xf32>
  %7 = amp.cross_entropy %6, %labels : tensor<64x48xf32>, tensor<64xi64> -> tensor<64xf32>
  %loss = amp.reduce sum %7 [0] : tensor<64xf32> -> tensor<f32>
  return %loss : tensor<f32>
}
