// RUN: amp-opt %s --split-input-file --amp-choose-precision | FileCheck %s --check-prefix=CHOSEN
// RUN: amp-opt %s --split-input-file --amp-assign-precision --amp-differentiate --amp-center-logits \
// RUN:   | FileCheck %s --check-prefixes=CHECK,CPU
// RUN: amp-opt %s --split-input-file --amp-assign-precision --amp-differentiate --amp-center-logits="target=sm_90" \
// RUN:   | FileCheck %s --check-prefixes=CHECK,GPU

!h = tensor<40x8xf32>
!w = tensor<8x64xf32>
!z = tensor<40x64xf32>
// Only a softmax reads these logits, so no offset is added back.
// CHOSEN: amp.logits = "relative", {{.*}} centered over the classes", amp.width = "narrow"
// CHECK-LABEL: func.func @forward
// CHECK-SAME: %[[W:[a-z0-9]+]]: tensor<8x64xf32>
// CPU: %[[BACKWARD:.*]] = arith.truncf %[[W]]
// CHECK: %[[CENTERED:.*]] = arith.subf %[[W]],
// CPU: %[[NARROW:.*]] = arith.truncf %[[CENTERED]]
// GPU: %[[BACKWARD:.*]] = arith.truncf %[[CENTERED]]
// CPU: %[[Z:.*]] = amp.matmul %{{.*}}, %[[NARROW]]
// GPU: %[[Z:.*]] = amp.matmul %{{.*}}, %[[BACKWARD]]
// CHECK-NEXT: %[[WIDE:.*]] = arith.extf %[[Z]]
// CHECK-NEXT: amp.log_softmax %[[WIDE]]
// CHECK: amp.transpose %[[BACKWARD]]
func.func @forward(%h: !h {amp.wants_gradient}, %w: !w {amp.weight}) -> !z {
  %z = amp.matmul %h, %w : !h, !w -> !z
  %y = amp.log_softmax %z : !z
  return %y : !z
}

// -----

!h = tensor<40x8xf32>
!w = tensor<8x64xf32>
!z = tensor<40x64xf32>
// These leave for a loss outside, with their offset.
// CHOSEN: amp.logits = "absolute"
// CHECK-LABEL: func.func @forward
// CHECK: %[[OFFSETS:.*]] = amp.reduce sum %{{.*}} [1] : tensor<40x8xf32>
// CHECK: %[[Z:.*]] = amp.matmul
// CHECK-NEXT: %[[WIDE:.*]] = arith.extf %[[Z]]
// CHECK: %[[LOGITS:.*]] = arith.addf %[[WIDE]],
// CHECK: return %[[LOGITS]]
func.func @forward(%h: !h {amp.wants_gradient}, %w: !w {amp.weight}) -> !z {
  %z = amp.matmul %h, %w : !h, !w -> !z
  return %z : !z
}

// -----

!h = tensor<40x16xf32>
!z = tensor<40x48xf32>
!token = tensor<1x16xf32>
// Neither a hidden layer nor a product of activations gives logits. A step of
// decoding has too few rows to pay for a pass over the weight.
// CHOSEN-NOT: amp.logits
// CHOSEN: a few rows of logits{{.*}} amp.width = "wide_result"
// CHECK-LABEL: func.func @forward
// CHECK-NOT: arith.subf
func.func @forward(%h: !h, %w: tensor<16x48xf32> {amp.weight}, %keys: tensor<16x48xf32>, %token: !token,
    %words: tensor<16x64xf32> {amp.weight}) -> (!z, !z, tensor<1x64xf32>) {
  %hidden = amp.matmul %h, %w : !h, tensor<16x48xf32> -> !z
  %scores = amp.matmul %h, %keys : !h, tensor<16x48xf32> -> !z
  %weights = amp.softmax %scores : !z
  %next = amp.matmul %token, %words : !token, tensor<16x64xf32> -> tensor<1x64xf32>
  return %hidden, %weights, %next : !z, !z, tensor<1x64xf32>
}
