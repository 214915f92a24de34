// RUN: amp-opt %s --split-input-file --verify-diagnostics --amp-plan-memory | FileCheck %s

!t = tensor<100xf32>

amp.kernel @copy (%from: memref<?xf32>, %to: memref<?xf32>) {
  %0 = amp.get %from[col] : memref<?xf32>
  amp.put %0, %to[col] : memref<?xf32>
}

// The third tensor takes the first one's place. A view keeps its source alive.
// CHECK: module attributes {amp.arena_bytes = 1536 : i64}
// CHECK: amp.buffer_assignment = [0]
// CHECK: amp.buffer_assignment = [512]
// CHECK: amp.buffer_assignment = [0]
// CHECK: amp.buffer_assignment = [1024]
func.func @reuse(%x: !t) -> (!t, tensor<10xf32>) {
  %0 = amp.launch @copy [1, 100] (%x) : (!t) -> !t
  %1 = amp.launch @copy [1, 100] (%0) : (!t) -> !t
  %view = amp.strided %1 offset 5 strides [1] : !t -> tensor<10xf32>
  %2 = amp.launch @copy [1, 100] (%1) : (!t) -> !t
  %3 = amp.launch @copy [1, 100] (%2) : (!t) -> !t
  return %3, %view : !t, tensor<10xf32>
}

// -----

!t = tensor<100xf32>

amp.state buffer @b : !t
amp.kernel @copy (%from: memref<?xf32>, %to: memref<?xf32>) {
  %0 = amp.get %from[col] : memref<?xf32>
  amp.put %0, %to[col] : memref<?xf32>
}
amp.kernel @reverse (%from: memref<?xf32>, %to: memref<?xf32>) {
  %0 = amp.get %from[99 - col] : memref<?xf32>
  amp.put %0, %to[col] : memref<?xf32>
}

// CHECK-LABEL: @in_place
// CHECK: amp.buffer_assignment = [@b]
func.func @in_place() {
  %old = amp.load @b : !t
  %new = amp.launch @copy [1, 100] (%old) : (!t) -> !t
  amp.store @b, %new : !t
  return
}

// CHECK-LABEL: @read_elsewhere
// CHECK: amp.buffer_assignment = [0]
func.func @read_elsewhere() {
  %old = amp.load @b : !t
  %new = amp.launch @reverse [1, 100] (%old) : (!t) -> !t
  amp.store @b, %new : !t
  return
}

// CHECK-LABEL: @read_later
// CHECK: amp.buffer_assignment = [0]
// CHECK: amp.buffer_assignment = [512]
func.func @read_later(%x: !t) -> !t {
  %old = amp.load @b : !t
  %new = amp.launch @copy [1, 100] (%x) : (!t) -> !t
  %late = amp.launch @copy [1, 100] (%old) : (!t) -> !t
  amp.store @b, %new : !t
  return %late : !t
}

// CHECK-LABEL: @base_is_taken_over
// CHECK: amp.buffer_assignment = [0]
// CHECK: amp.buffer_assignment = [0]
func.func @base_is_taken_over(%x: !t) -> !t {
  %0 = amp.launch @copy [1, 100] (%x) : (!t) -> !t
  %1 = amp.launch @copy [1, 100] (%x) onto %0 : (!t, !t) -> !t
  return %1 : !t
}

// -----

func.func @not_fused(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{math.exp is not fused}}
  %0 = math.exp %x : tensor<4xf32>
  return %0 : tensor<4xf32>
}
