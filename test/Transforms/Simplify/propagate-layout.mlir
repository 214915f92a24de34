// RUN: amp-opt %s --amp-propagate-layout | FileCheck %s

!first = tensor<2x8x6x6xf32>
!last = tensor<2x6x6x8xf32>
!w = tensor<8x1x1x8xf32>

// CHECK-LABEL: @between
// CHECK: %[[CONV:.*]] = amp.convolution
// CHECK-NEXT: %[[TANH:.*]] = math.tanh %[[CONV]] : tensor<2x6x6x8xf32>
// CHECK-NEXT: %[[POOL:.*]] = amp.max_pool %[[TANH]] [1, 2]
// CHECK-NEXT: amp.convolution direct %[[POOL]]
func.func @between(%x: !last, %w: !w) -> !last {
  %0 = amp.convolution direct %x, %w strides [1, 1] dilations [1, 1] padding [0, 0] [0, 0] : !last, !w -> !last
  %1 = amp.transpose %0 [0, 3, 1, 2] : !last -> !first
  %2 = math.tanh %1 : !first
  %3 = amp.max_pool %2 [2, 3] window [3, 3] padding [1, 1] : !first -> !first
  %4 = amp.transpose %3 [0, 2, 3, 1] : !first -> !last
  %5 = amp.convolution direct %4, %w strides [1, 1] dilations [1, 1] padding [0, 0] [0, 0] : !last, !w -> !last
  return %5 : !last
}

// A reshape that mixes the channels with positions needs the model's order.
// CHECK-LABEL: @flattened
// CHECK: %[[FIRST:.*]] = amp.transpose %{{.*}} [0, 3, 1, 2]
// CHECK-NEXT: amp.reshape %[[FIRST]]
func.func @flattened(%x: !last, %w: !w) -> tensor<2x288xf32> {
  %0 = amp.convolution direct %x, %w strides [1, 1] dilations [1, 1] padding [0, 0] [0, 0] : !last, !w -> !last
  %1 = amp.transpose %0 [0, 3, 1, 2] : !last -> !first
  %2 = amp.reshape %1 : !first -> tensor<2x288xf32>
  return %2 : tensor<2x288xf32>
}
