// RUN: amp-opt %s --amp-recompute | FileCheck %s

// Three results fit at once, and the fourth would not. The kernel's is dropped,
// as it is cheaper to make again than a product. Its repeat writes only that one.
// CHECK: amp.kernel @[[PART:both_writing_0]]
// CHECK-COUNT-1: amp.put
// CHECK-NEXT: }
// CHECK-LABEL: @train
// CHECK: amp.launch @both [
// CHECK-COUNT-4: amp.matmul
// CHECK-NEXT: %[[AGAIN:.*]] = amp.launch @[[PART]] {{.*}}amp.recomputed
// CHECK-NEXT: amp.matmul %{{.*}}, %[[AGAIN]]
// CHECK-NOT: amp.recomputed
!t = tensor<1x64x64xf32>
module attributes {amp.live_limit = 49152} {
  amp.kernel @both (%from: memref<?xf32>, %first: memref<?xf32>, %second: memref<?xf32>) {
    %0 = amp.get %from[col] : memref<?xf32>
    %1 = arith.negf %0 : f32
    amp.put %0, %first[col] : memref<?xf32>
    amp.put %1, %second[col] : memref<?xf32>
  }
  func.func @train(%x: !t) -> !t {
    %a:2 = amp.launch @both [1, 4096] (%x) : (!t) -> (!t, !t)
    %b = amp.matmul %a#0, %a#1 : !t, !t -> !t
    %c = amp.matmul %b, %x : !t, !t -> !t
    %d = amp.matmul %c, %x : !t, !t -> !t
    %e = amp.matmul %d, %b : !t, !t -> !t
    %f = amp.matmul %e, %a#0 : !t, !t -> !t
    return %f : !t
  }
}
