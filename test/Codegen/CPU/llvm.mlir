// RUN: amp-opt %s --amp-lower-to-vector=register-bits=256 --amp-lower-math --amp-lower-to-llvm=native-bf16=false \
// RUN:   | FileCheck %s

// CHECK-LABEL: llvm.func @narrow(%arg0: !llvm.ptr, %arg1: !llvm.ptr)
// CHECK-SAME: amp.splits_columns, amp.splits_rows
// CHECK-SAME: "probe-stack"
// CHECK-NOT: bf16
// CHECK: llvm.load {{.*}} -> vector<16xi16>
// CHECK: llvm.shl
// CHECK: llvm.intr.fmuladd
// CHECK: llvm.mlir.constant(dense<32767>
// CHECK: llvm.fcmp "une"
// CHECK: llvm.trunc {{.*}} to vector<16xi16>
// CHECK-NOT: bf16
// CHECK: llvm.intr.masked.store
amp.kernel @narrow (%x: memref<?xbf16>, %y: memref<?xbf16>) {
  %0 = amp.get %x[col] : memref<?xbf16>
  %1 = arith.extf %0 : bf16 to f32
  %2 = arith.mulf %1, %1 : f32
  %3 = arith.addf %2, %1 : f32
  %4 = arith.truncf %3 : f32 to bf16
  amp.put %4, %y[col] : memref<?xbf16>
}

// CHECK-LABEL: llvm.func @round_trip
// CHECK: llvm.intr.masked.gather
// CHECK: llvm.fptrunc {{.*}} to vector<8xf16>
// CHECK: llvm.fpext {{.*}} to vector<8xf32>
// CHECK: %[[INTEGER:.*]] = llvm.fptosi
// CHECK: llvm.freeze %[[INTEGER]]
// CHECK: llvm.intr.masked.scatter
amp.kernel @round_trip columns 16 (%x: memref<?xf32>, %y: memref<?xi32>) {
  %0 = amp.get %x[col * 2] : memref<?xf32>
  %1 = arith.truncf %0 : f32 to f16
  %2 = arith.extf %1 : f16 to f32
  %3 = arith.fptosi %2 : f32 to i32
  amp.put %3, %y[col * 3] : memref<?xi32>
}

// CHECK-LABEL: llvm.func @fill
// CHECK: llvm.mlir.constant(16256 : i16) : i16
amp.kernel @fill columns 16 (%y: memref<?xbf16>) {
  %one = arith.constant 1.0 : bf16
  amp.put %one, %y[col] : memref<?xbf16>
}
