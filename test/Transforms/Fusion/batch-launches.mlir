// RUN: amp-opt %s --amp-batch-launches | FileCheck %s
// RUN: amp-opt %s --amp-batch-launches --amp-batch-launches | FileCheck %s
// RUN: amp-opt %s --amp-batch-launches --amp-plan-memory | FileCheck %s --check-prefix=PLAN

!t = tensor<64xf32>
!m = tensor<1x8x8xf32>
!big = tensor<2048x2048xf32>

amp.state buffer @b : !t
amp.kernel @copy (%from: memref<?xf32>, %to: memref<?xf32>) {
  %0 = amp.get %from[col] : memref<?xf32>
  amp.put %0, %to[col] : memref<?xf32>
}
amp.kernel @transpose columns 2048 (%from: memref<?xf32>, %to: memref<?xf32>) {
  %0 = amp.get %from[col * 2048 + row] : memref<?xf32>
  amp.put %0, %to[row * 2048 + col] : memref<?xf32>
}

// Launches are told apart by their number of columns. No result takes the place
// of what its batch reads.
// CHECK-LABEL: @chains
// CHECK-NEXT: [1, 1] {{.*}} {amp.batch = 2 : i64}
// CHECK-NEXT: [1, 3]
// CHECK-NEXT: [1, 2] {{.*}} {amp.batch = 2 : i64}
// CHECK-NEXT: [1, 4]
// PLAN-LABEL: @chains
// PLAN-NEXT: amp.buffer_assignment = [0]
// PLAN-NEXT: amp.buffer_assignment = [256]
// PLAN-NEXT: amp.buffer_assignment = [512]
// PLAN-NEXT: amp.buffer_assignment = [768]
func.func @chains(%x: !t) -> (!t, !t) {
  %0 = amp.launch @copy [1, 1] (%x) : (!t) -> !t
  %1 = amp.launch @copy [1, 2] (%0) : (!t) -> !t
  %2 = amp.launch @copy [1, 3] (%x) : (!t) -> !t
  %3 = amp.launch @copy [1, 4] (%2) : (!t) -> !t
  return %1, %3 : !t, !t
}

// CHECK-LABEL: @calls_divide_runs
// CHECK-NEXT: [1, 1] {{.*}} {amp.batch = 2 : i64}
// CHECK-NEXT: [1, 2]
// CHECK-NEXT: amp.strided
// CHECK-NEXT: amp.matmul
// CHECK-NOT: amp.batch
// CHECK: return
func.func @calls_divide_runs(%x: !t) -> (!t, !m, !t) {
  %0 = amp.launch @copy [1, 1] (%x) : (!t) -> !t
  %view = amp.strided %0 offset 0 strides [64, 8, 1] : !t -> !m
  %1 = amp.launch @copy [1, 2] (%x) : (!t) -> !t
  %2 = amp.matmul %view, %view : !m, !m -> !m
  %3 = amp.launch @copy [1, 3] (%x) : (!t) -> !t
  return %1, %2, %3 : !t, !m, !t
}

// A state's next value waits for the reader of the old one, and stays in place.
// CHECK-LABEL: @update_follows_readers
// CHECK: [1, 1] {{.*}} {amp.batch = 2 : i64}
// CHECK-NEXT: [1, 3]
// CHECK-NEXT: [1, 2] (%{{.*}}) :
// PLAN-LABEL: @update_follows_readers
// PLAN: [1, 2] {{.*}} {amp.buffer_assignment = [@b]}
func.func @update_follows_readers(%x: !t) -> (!t, !t) {
  %old = amp.load @b : !t
  %0 = amp.launch @copy [1, 1] (%old) : (!t) -> !t
  %new = amp.launch @copy [1, 2] (%x) : (!t) -> !t
  %1 = amp.launch @copy [1, 3] (%x) : (!t) -> !t
  amp.store @b, %new : !t
  return %0, %1 : !t, !t
}

// A reader in the same batch keeps it out of the state.
// PLAN-LABEL: @read_meanwhile
// PLAN: {amp.batch = 2 : i64, amp.buffer_assignment = [0]}
func.func @read_meanwhile(%x: !t) -> !t {
  %old = amp.load @b : !t
  %new = amp.launch @copy [1, 1] (%x) : (!t) -> !t
  %0 = amp.launch @copy [1, 2] (%old) : (!t) -> !t
  amp.store @b, %new : !t
  return %0 : !t
}

// CHECK-LABEL: @stay_alone
// CHECK-NOT: amp.batch
// CHECK: return
func.func @stay_alone(%x: !t, %base: !t, %y: !big) -> (!t, !t, !big) {
  %0 = amp.launch @copy [1, 64] (%x) : (!t) -> !t
  %1 = amp.launch @copy [1, 64] (%x) onto %base : (!t, !t) -> !t
  %2 = amp.launch @transpose [2048, 2048] (%y) : (!big) -> !big
  return %0, %1, %2 : !t, !t, !big
}
