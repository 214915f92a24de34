// RUN: amp-opt %s --amp-recompute | FileCheck %s

!x = tensor<1x8x1024xf32>
!w = tensor<1x1024x1024xf32>

amp.state buffer @w : !w
amp.kernel @copy (%from: memref<?xf32>, %to: memref<?xf32>) {
  %0 = amp.get %from[col] : memref<?xf32>
  amp.put %0, %to[col] : memref<?xf32>
}

// CHECK-LABEL: @weight_is_copied_again
// CHECK: %[[FIRST:.*]] = amp.launch
// CHECK-NEXT: amp.matmul %arg0, %[[FIRST]]
// CHECK-NEXT: amp.matmul
// CHECK-NEXT: %[[AGAIN:.*]] = amp.launch {{.*}}amp.recomputed
// CHECK-NEXT: %[[VIEW:.*]] = amp.strided %[[AGAIN]]
// CHECK-NEXT: amp.matmul %{{.*}}, %[[VIEW]]
func.func @weight_is_copied_again(%x: !x, %other: !w) -> !x {
  %w = amp.load @w : !w
  %copy = amp.launch @copy [1, 1] (%w) : (!w) -> !w
  %0 = amp.matmul %x, %copy : !x, !w -> !x
  %1 = amp.matmul %0, %other : !x, !w -> !x
  %view = amp.strided %copy offset 0 strides [0, 1, 1024] : !w -> !w
  %2 = amp.matmul %1, %view : !x, !w -> !x
  return %2 : !x
}

// CHECK-LABEL: @small_share_is_kept
// CHECK: amp.launch
// CHECK-NOT: amp.launch
// CHECK: return
!batch = tensor<1x8192x1024xf32>
func.func @small_share_is_kept(%x: !batch, %other: !w) -> !batch {
  %w = amp.load @w : !w
  %copy = amp.launch @copy [1, 1] (%w) : (!w) -> !w
  %0 = amp.matmul %x, %copy : !batch, !w -> !batch
  %1 = amp.matmul %0, %other : !batch, !w -> !batch
  %2 = amp.matmul %1, %copy : !batch, !w -> !batch
  return %2 : !batch
}
