// RUN: amp-opt %s --amp-plan-memory | FileCheck %s

!t = tensor<16384xf32>
amp.kernel @copy (%from: memref<?xf32>, %to: memref<?xf32>) {
  %0 = amp.get %from[col] : memref<?xf32>
  amp.put %0, %to[col] : memref<?xf32>
}
amp.kernel @reverse (%from: memref<?xf32>, %to: memref<?xf32>) {
  %0 = amp.get %from[16383 - col] : memref<?xf32>
  amp.put %0, %to[col] : memref<?xf32>
}

// Only a last reader overwrites, and only if it reads where it writes.
// CHECK: amp.launch @copy {{.*}} = [0]}
// CHECK-NEXT: amp.launch @copy {{.*}} = [65536]}
// CHECK-NEXT: amp.launch @copy {{.*}} = [0]}
// CHECK-NEXT: amp.launch @reverse {{.*}} = [65536]}
func.func @train(%x: !t) -> !t {
  %a = amp.launch @copy [1, 16384] (%x) : (!t) -> !t
  %b = amp.launch @copy [1, 16384] (%a) : (!t) -> !t
  %c = amp.launch @copy [1, 16384] (%a) : (!t) -> !t
  %d = amp.launch @reverse [1, 16384] (%c) : (!t) -> !t
  return %d : !t
}
