// RUN: amp-opt %s --amp-shorten-lives | FileCheck %s

!x = tensor<1x8x1024xf32>
!xt = tensor<1x1024x8xf32>
!w = tensor<1x1024x1024xf32>

amp.state buffer @w : !w
amp.kernel @copy (%from: memref<?xf32>, %to: memref<?xf32>) {
  %0 = amp.get %from[col] : memref<?xf32>
  amp.put %0, %to[col] : memref<?xf32>
}

// Launches are told apart by their number of columns. The large product waits,
// but stays out of the run of launches that reads it.
// CHECK-LABEL: @large_result_waits
// CHECK: amp.matmul {{.*}} -> tensor<1x8x1024xf32>
// CHECK-NEXT: amp.matmul {{.*}} -> tensor<1x1024x1024xf32>
// CHECK-NEXT: [1, 2]
// CHECK-NEXT: [1, 3]
func.func @large_result_waits(%x: !x, %w: !w) -> (!x, !x) {
  %g = amp.launch @copy [1, 1] (%x) : (!x) -> !x
  %gt = amp.strided %g offset 0 strides [0, 1, 1024] : !x -> !xt
  %dw = amp.matmul %gt, %x : !xt, !x -> !w
  %dx = amp.matmul %g, %w : !x, !w -> !x
  %0 = amp.launch @copy [1, 2] (%dx) : (!x) -> !x
  %1 = amp.launch @copy [1, 3] (%dw) : (!w) -> !x
  return %0, %1 : !x, !x
}

// CHECK-LABEL: @large_operand_is_not_kept
// CHECK-NEXT: [1, 1]
// CHECK-NEXT: amp.matmul {{.*}} -> tensor<1x1024x1024xf32>
// CHECK-NEXT: amp.matmul {{.*}} -> tensor<1x8x1024xf32>
func.func @large_operand_is_not_kept(%x: !x, %w: !w) -> (!x, !x) {
  %g = amp.launch @copy [1, 1] (%w) : (!w) -> !w
  %dw = amp.matmul %g, %w : !w, !w -> !w
  %dx = amp.matmul %x, %w : !x, !w -> !x
  %0 = amp.launch @copy [1, 2] (%dw) : (!w) -> !x
  return %dx, %0 : !x, !x
}

// CHECK-LABEL: @view_follows
// CHECK-NEXT: amp.matmul
// CHECK-NEXT: [1, 1]
// CHECK-NEXT: amp.strided
// CHECK-NEXT: amp.matmul
func.func @view_follows(%x: !x, %w: !w) -> !x {
  %0 = amp.launch @copy [1, 1] (%x) : (!x) -> !w
  %1 = amp.strided %0 offset 0 strides [0, 1, 1024] : !w -> !w
  %2 = amp.matmul %x, %w : !x, !w -> !x
  %3 = amp.matmul %2, %1 : !x, !w -> !x
  return %3 : !x
}

// CHECK-LABEL: @weight_is_copied_again
// CHECK: %[[FIRST:.*]] = amp.launch
// CHECK-NEXT: amp.matmul %arg0, %[[FIRST]]
// CHECK-NEXT: amp.matmul
// CHECK-NEXT: %[[AGAIN:.*]] = amp.launch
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
