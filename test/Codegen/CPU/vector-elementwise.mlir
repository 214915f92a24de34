// RUN: amp-opt %s --amp-lower-to-vector=register-bits=512 | FileCheck %s
// RUN: amp-opt %s --amp-lower-to-vector=register-bits=256 | FileCheck %s --check-prefix=AVX2

// CHECK: module attributes {amp.target = "cpu"}
// CHECK: amp.kernel @update
// CHECK: module @"amp:code"

// Invariants leave the loops, and both the loop and its tail read before they write.
// CHECK-LABEL: func.func @update
// CHECK-SAME: attributes {amp.splits_columns, amp.splits_rows}
// CHECK: math.expm1 {{.*}} : f32
// CHECK: scf.for
// CHECK: scf.for {{.*}} step %c32_i64
// CHECK-NOT: math.expm1
// CHECK-COUNT-2: vector.load {{.*}} vector<32xf32>
// CHECK: math.fma {{.*}} : vector<32xf32>
// CHECK: vector.store {{.*}} vector<32xf32>
// CHECK: vector.store {{.*}} vector<32xbf16>
// CHECK: scf.if
// CHECK-COUNT-2: vector.maskedload
// CHECK-COUNT-2: vector.maskedstore
// AVX2-LABEL: func.func @update
// AVX2: vector.load {{.*}} vector<16xf32>
amp.kernel @update (%rate: memref<?xf32>, %w: memref<?xf32>, %g: memref<?xf32>, %next: memref<?xf32>, %half: memref<?xbf16>) {
  %0 = amp.get %rate[0] : memref<?xf32>
  %1 = math.expm1 %0 : f32
  %2 = amp.get %w[col] : memref<?xf32>
  %3 = amp.get %g[col] : memref<?xf32>
  %4 = arith.mulf %1, %3 : f32
  %5 = arith.addf %2, %4 : f32
  %6 = arith.truncf %5 : f32 to bf16
  amp.put %5, %next[col] : memref<?xf32>
  amp.put %6, %half[col] : memref<?xbf16>
}

// A polynomial takes four registers at a time, and whole vectors need no tail.
// CHECK-LABEL: func.func @activation
// CHECK: math.tanh {{.*}} : vector<64xf32>
// CHECK-NOT: masked
// AVX2-LABEL: func.func @activation
// AVX2: math.tanh {{.*}} : vector<16xf32>
amp.kernel @activation columns 128 (%x: memref<?xf32>, %y: memref<?xf32>) {
  %0 = amp.get %x[row * 128 + col] : memref<?xf32>
  %1 = math.tanh %0 : f32
  amp.put %1, %y[row * 128 + col] : memref<?xf32>
}

// CHECK-LABEL: func.func @short_rows
// CHECK-NOT: vector.load
// CHECK: vector.maskedload {{.*}} into vector<4xf32>
// Masks are slow before AVX-512, so there a short tail is narrower vectors.
// AVX2-LABEL: func.func @short_rows
// AVX2-NOT: masked
// AVX2: vector.store {{.*}} vector<2xf32>
// AVX2-NOT: masked
// AVX2: memref.store
amp.kernel @short_rows columns 3 (%x: memref<?xf32>, %y: memref<?xf32>) {
  %0 = amp.get %x[row * 5 + col] : memref<?xf32>
  amp.put %0, %y[row * 3 + col] : memref<?xf32>
}

// A write for each row is not shared out by columns.
// CHECK-LABEL: func.func @scalar
// CHECK-SAME: attributes {amp.splits_rows}
// CHECK-NOT: vector
// CHECK: memref.store
amp.kernel @scalar (%x: memref<?xi64>, %y: memref<?xi64>) {
  %0 = amp.get %x[0] : memref<?xi64>
  %1 = arith.addi %0, %0 : i64
  amp.put %1, %y[0] : memref<?xi64>
}
