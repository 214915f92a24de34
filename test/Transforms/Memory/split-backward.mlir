// RUN: amp-opt %s --amp-pipeline="opt-level=O0 stop-after=amp-split-backward" | FileCheck %s
// RUN: amp-opt %s --amp-pipeline="opt-level=O0 unused-outputs=0 stop-after=amp-split-backward" | FileCheck %s --check-prefix=PART

// The product is saved, and its tanh is made again.
// CHECK-LABEL: func.func @forward
// CHECK-SAME: -> (tensor<4x4xf32>, tensor<4x4xf32>, tensor<1x4x4xf32> {amp.saved_at = 0
// CHECK-LABEL: func.func @"amp:backward"
// CHECK-SAME: amp.gradient_of = 0{{.*}}amp.gradient_of = 1{{.*}}amp.saved_at = 0{{.*}}amp.input = 0
// CHECK-SAME: -> (tensor<4x4xf32> {amp.gradient_of = 1
// CHECK: math.tanh

// PART: amp.saved_at = 0
// PART-LABEL: func.func @"amp:backward"
// PART-NOT: amp.matmul

!t = tensor<4x4xf32>
func.func @forward(%x: !t, %w: !t {amp.wants_gradient, amp.weight}) -> (!t, !t) {
  %product = amp.matmul %x, %w : !t, !t -> !t
  %y = math.tanh %product : !t
  %twice = arith.addf %y, %y : !t
  %other = math.sin %w : !t
  return %twice, %other : !t, !t
}
