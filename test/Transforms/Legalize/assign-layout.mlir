// RUN: amp-opt %s --amp-assign-layout --amp-simplify | FileCheck %s

!x = tensor<1x65x32xbf16>
!w = tensor<1x1001x32xbf16>
!y = tensor<1x65x1001xbf16>

// A layer of width 1001 and its backward products share one padded weight and
// one padded gradient. The 65 rows never lie along memory, and stay.
// CHECK-LABEL: @layer
// CHECK-SAME: (%[[X:[^:]*]]: {{[^,]*}}, %[[W:[^:]*]]: {{[^,]*}}, %[[G:[^:]*]]:
// CHECK: %[[PADDED_W:.*]] = amp.concat %[[W]], %{{.*}} dim 1 {{.*}} -> tensor<1x1008x32xbf16>
// CHECK-NEXT: %[[WT:.*]] = amp.transpose %[[PADDED_W]]
// CHECK-NEXT: %[[Y:.*]] = amp.matmul %[[X]], %[[WT]] {{.*}} -> tensor<1x65x1008xbf16>
// CHECK-NEXT: amp.slice %[[Y]] dim 2 from 0 {{.*}} -> tensor<1x65x1001xbf16>
// CHECK-NEXT: %[[PADDED_G:.*]] = amp.concat %[[G]], %{{.*}} dim 2
// CHECK-NEXT: amp.matmul %[[PADDED_G]], %[[PADDED_W]]
// CHECK-NEXT: %[[GT:.*]] = amp.transpose %[[PADDED_G]]
// CHECK-NEXT: %[[DW:.*]] = amp.matmul %[[GT]], %[[X]] {{.*}} -> tensor<1x1008x32xf32>
// CHECK-NEXT: amp.slice %[[DW]] dim 1 from 0
func.func @layer(%x: !x, %w: !w, %g: !y) -> (!y, !x, tensor<1x1001x32xf32>) {
  %wT = amp.transpose %w [0, 2, 1] : !w -> tensor<1x32x1001xbf16>
  %y = amp.matmul %x, %wT : !x, tensor<1x32x1001xbf16> -> !y
  %dx = amp.matmul %g, %w : !y, !w -> !x
  %gT = amp.transpose %g [0, 2, 1] : !y -> tensor<1x1001x65xbf16>
  %dw = amp.matmul %gT, %x : tensor<1x1001x65xbf16>, !x -> tensor<1x1001x32xf32>
  return %y, %dx, %dw : !y, !x, tensor<1x1001x32xf32>
}

// CHECK-LABEL: @left_alone
// CHECK-NOT: amp.concat
func.func @left_alone(%wide: tensor<1x99x99xf32>, %small: tensor<1x7x7xf16>) -> (tensor<1x99x99xf32>, tensor<1x7x7xf16>) {
  %0 = amp.matmul %wide, %wide : tensor<1x99x99xf32>, tensor<1x99x99xf32> -> tensor<1x99x99xf32>
  %1 = amp.matmul %small, %small : tensor<1x7x7xf16>, tensor<1x7x7xf16> -> tensor<1x7x7xf16>
  return %0, %1 : tensor<1x99x99xf32>, tensor<1x7x7xf16>
}

// CHECK-LABEL: @convolution
// CHECK: %[[Y:.*]] = amp.convolution {{.*}} : tensor<2x9x4xf16>, tensor<16x1x4xf16> -> tensor<2x9x16xf16>
// CHECK: arith.extf %[[Y]]
func.func @convolution(%x: tensor<2x9x3xf16>, %w: tensor<10x1x3xf16>) -> tensor<2x9x10xf32> {
  %0 = amp.convolution direct %x, %w strides [1] dilations [1] padding [0] [0]
      : tensor<2x9x3xf16>, tensor<10x1x3xf16> -> tensor<2x9x10xf32>
  return %0 : tensor<2x9x10xf32>
}

// An FP8 product's depth and columns become multiples of 16.
// CHECK-LABEL: @fp8
// CHECK: amp.scaled_matmul {{.*}} (tensor<5x48xf8E4M3FN>, tensor<32x48xf8E5M2>) -> tensor<5x32xbf16>
// CHECK-NEXT: amp.slice {{.*}} -> tensor<5x24xbf16>
func.func @fp8(%x: tensor<5x40xf8E4M3FN>, %w: tensor<24x40xf8E5M2>) -> tensor<5x24xbf16> {
  %y = amp.scaled_matmul %x, %w : (tensor<5x40xf8E4M3FN>, tensor<24x40xf8E5M2>) -> tensor<5x24xbf16>
  return %y : tensor<5x24xbf16>
}
