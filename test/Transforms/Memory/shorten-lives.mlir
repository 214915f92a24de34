// RUN: amp-opt %s --amp-shorten-lives | FileCheck %s

!x = tensor<1x8x1024xf32>
!xt = tensor<1x1024x8xf32>
!w = tensor<1x1024x1024xf32>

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
