// RUN: amp-opt %s --amp-pipeline="stop-after=amp-plan-memory" | amp-opt | FileCheck %s

// In each direction a turn has one product, and one kernel that writes straight
// to where the loop keeps its values.
// CHECK-LABEL: func.func @forward
// CHECK: amp.loop 500 carry
// CHECK-NOT: amp.launch
// CHECK: amp.matmul
// CHECK-NEXT: amp.launch {{.*}}amp.buffer_assignment = [{yield = 0
// CHECK-NEXT: amp.yield
// CHECK-LABEL: func.func @"amp:backward"
// CHECK: amp.loop 500 reverse carry
// CHECK-NOT: amp.launch
// CHECK: amp.matmul
// CHECK-NEXT: amp.launch {{.*}}amp.buffer_assignment = [{yield = 0 : i64}, {yield = 1 : i64}]
// CHECK-NEXT: amp.yield

!x = tensor<500x4x8xf32>
!w = tensor<32x8xf32>
!h = tensor<4x8xf32>
func.func @forward(%x: !x, %wi: !w, %wh: !w {amp.wants_gradient, amp.weight}, %h: !h) -> !x {
  %y:3 = amp.rnn lstm %x, %wi, %wh from (%h, %h) : (!x, !w, !w, !h, !h) -> (!x, !h, !h)
  return %y#0 : !x
}
