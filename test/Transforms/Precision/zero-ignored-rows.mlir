// RUN: amp-opt %s --amp-zero-ignored-rows | FileCheck %s

!h = tensor<12x8xf32>
!w = tensor<8x1024xf32>
!z = tensor<12x1024xf32>
!y = tensor<12xi64>
!l = tensor<12xf32>

// The positions that a shift cuts off count as ignored too.
// CHECK-LABEL: @shifted
// CHECK-SAME: (%[[H:[a-z0-9]+]]:
// CHECK: amp.concat {{.*}} dim 1 : tensor<2x5x1xi64>, tensor<2x1x1xi64>
// CHECK: arith.cmpi eq
// CHECK: %[[KEPT:.*]] = arith.select %{{.*}}, %{{.*}}, %[[H]]
// CHECK-NEXT: amp.matmul %[[KEPT]]
func.func @shifted(%h: !h, %w: !w, %y: tensor<2x5xi64>) -> tensor<2x5xf32> {
  %z = amp.matmul %h, %w : !h, !w -> !z
  %capped = math.tanh %z : !z
  %rows = amp.reshape %capped : !z -> tensor<2x6x1024xf32>
  %cut = amp.slice %rows dim 1 from 0 : tensor<2x6x1024xf32> -> tensor<2x5x1024xf32>
  %l = amp.cross_entropy %cut, %y ignore -100 : tensor<2x5x1024xf32>, tensor<2x5xi64> -> tensor<2x5xf32>
  return %l : tensor<2x5xf32>
}

// CHECK-LABEL: @returned
// CHECK-NOT: arith.select
func.func @returned(%h: !h, %w: !w, %y: !y) -> (!l, !z) {
  %z = amp.matmul %h, %w : !h, !w -> !z
  %l = amp.cross_entropy %z, %y ignore -100 : !z, !y -> !l
  return %l, %z : !l, !z
}

// CHECK-LABEL: @divisor
// CHECK-NOT: arith.select
func.func @divisor(%h: !h, %w: !w, %y: !y, %other: !z) -> !l {
  %z = amp.matmul %h, %w : !h, !w -> !z
  %inverse = arith.divf %other, %z : !z
  %l = amp.cross_entropy %inverse, %y ignore -100 : !z, !y -> !l
  return %l : !l
}

// CHECK-LABEL: @wide
// CHECK-NOT: arith.select
func.func @wide(%h: !h, %w: !w, %y: !y) -> !l {
  %z = amp.matmul %h, %w {amp.width = "wide"} : !h, !w -> !z
  %l = amp.cross_entropy %z, %y ignore -100 : !z, !y -> !l
  return %l : !l
}
