// RUN: amp-opt %s --amp-lower-to-vector=register-bits=512 | FileCheck %s

// CHECK-LABEL: func.func @embedding
// CHECK: scf.for
// CHECK: memref.load {{.*}} : memref<?xi64>
// CHECK: scf.for
// CHECK: vector.load {{.*}} vector<32xf32>
amp.kernel @embedding columns 64 (%tokens: memref<?xi64>, %table: memref<?xf32>, %y: memref<?xf32>) {
  %0 = amp.get %tokens[row] : memref<?xi64>
  %1 = amp.get %table[s0 * 64 + col](%0) : memref<?xf32>
  amp.put %1, %y[row * 64 + col] : memref<?xf32>
}

// Rows that may name one element stay with one worker.
// CHECK-LABEL: func.func @embedding_gradient
// CHECK-SAME: attributes {amp.splits_columns}
// CHECK: %[[NEW:.*]] = vector.load %arg1
// CHECK: %[[OLD:.*]] = vector.load %arg2
// CHECK: %[[SUM:.*]] = arith.addf %[[OLD]], %[[NEW]]
// CHECK: vector.store %[[SUM]], %arg2
amp.kernel @embedding_gradient columns 64 (%tokens: memref<?xi64>, %g: memref<?xf32>, %table: memref<?xf32>) {
  %0 = amp.get %tokens[row] : memref<?xi64>
  %1 = amp.get %g[row * 64 + col] : memref<?xf32>
  amp.add_to %1, %table[s0 * 64 + col](%0) : memref<?xf32>
}

// CHECK-LABEL: func.func @transpose
// CHECK: %[[OFFSETS:.*]] = arith.constant dense<[0, 7, 14, {{.*}}, 105]> : vector<16xi32>
// CHECK: vector.gather %arg0[{{.*}}] [%[[OFFSETS]]]
amp.kernel @transpose columns 64 (%x: memref<?xf32>, %y: memref<?xf32>) {
  %0 = amp.get %x[col * 7 + row] : memref<?xf32>
  amp.put %0, %y[row * 64 + col] : memref<?xf32>
}

// No vector crosses from one run of 32 to the next.
// CHECK-LABEL: func.func @long_runs
// CHECK-NOT: vector.gather
// CHECK: vector.load {{.*}} vector<32xf32>
amp.kernel @long_runs columns 128 (%x: memref<?xf32>, %y: memref<?xf32>) {
  %0 = amp.get %x[row * 32 + (col floordiv 32) * 4096 + col mod 32] : memref<?xf32>
  amp.put %0, %y[row * 128 + col] : memref<?xf32>
}

// The lanes divide in 32 bits, however many columns the launch has.
// CHECK-LABEL: func.func @short_runs
// CHECK: arith.divui {{.*}} : vector<16xi32>
// CHECK: vector.gather {{.*}} vector<16xi32>
amp.kernel @short_runs (%x: memref<?xf32>, %y: memref<?xf32>) {
  %0 = amp.get %x[(col floordiv 3) * 5 + col mod 3] : memref<?xf32>
  amp.put %0, %y[col] : memref<?xf32>
}

// A guard that changes only between vectors is a branch; any other is a mask.
// CHECK-LABEL: func.func @concat
// CHECK: %[[ALL:.*]] = arith.cmpi slt, {{.*}} : i64
// CHECK: scf.if %[[ALL]]
// CHECK-NEXT: vector.load %arg0
// CHECK: %[[SOME:.*]] = arith.cmpi sge, {{.*}} : vector<32xi64>
// CHECK: vector.maskedload %arg1[{{.*}}], %[[SOME]]
amp.kernel @concat columns 128 (%a: memref<?xf32>, %b: memref<?xf32>, %y: memref<?xf32>) {
  %c64 = arith.constant 64 : i64
  %c70 = arith.constant 70 : i64
  %0 = amp.position [col]
  %1 = arith.cmpi slt, %0, %c64 : i64
  %2 = amp.get %a[row * 64 + col] if %1 : memref<?xf32>
  %3 = arith.cmpi sge, %0, %c70 : i64
  %4 = amp.get %b[row * 58 + col - 70] if %3 : memref<?xf32>
  %5 = arith.addf %2, %4 : f32
  amp.put %5, %y[row * 128 + col] : memref<?xf32>
}

// CHECK-LABEL: func.func @truncated_position
// CHECK-NOT: xi64>
// CHECK: arith.trunci {{.*}} : i64 to i32
// CHECK-NOT: xi64>
// CHECK: vector.store {{.*}} vector<32xi32>
amp.kernel @truncated_position columns 64 (%y: memref<?xi32>) {
  %0 = amp.position [row * 64 + col]
  %1 = arith.trunci %0 : i64 to i32
  amp.put %1, %y[row * 64 + col] : memref<?xi32>
}

// Each run of 67 has whole vectors and a tail, and a row stays with one worker.
// CHECK-LABEL: func.func @odd_runs
// CHECK-SAME: attributes {amp.splits_rows}
// CHECK-NOT: vector.gather
// CHECK: vector.load {{.*}} vector<32xf32>
// CHECK-NOT: vector.gather
// CHECK: vector.maskedstore
amp.kernel @odd_runs columns 804 (%x: memref<?xf32>, %y: memref<?xf32>) {
  %0 = amp.get %x[row * 268 + ((col floordiv 67) mod 4) * 67 + col mod 67] : memref<?xf32>
  %1 = amp.get %x[col mod 268] : memref<?xf32>
  %2 = arith.addf %0, %1 : f32
  amp.put %2, %y[row * 804 + col] : memref<?xf32>
}

// Eight lanes share a group's number, and so its hash.
// CHECK-LABEL: func.func @shifted_position
// CHECK-NOT: xi64>
// CHECK: %[[HASH:.*]] = arith.muli {{.*}} : vector<4xi32>
// CHECK: %[[LANES:.*]] = vector.shuffle %[[HASH]], %[[HASH]] [0, 0, 0, 0, 0, 0, 0, 0, 1,
// CHECK: vector.store %[[LANES]]
amp.kernel @shifted_position columns 64 (%y: memref<?xi32>) {
  %c3 = arith.constant 3 : i64
  %0 = amp.position [row * 64 + col]
  %1 = arith.shrui %0, %c3 : i64
  %2 = arith.trunci %1 : i64 to i32
  %3 = arith.muli %2, %2 : i32
  amp.put %3, %y[row * 64 + col] : memref<?xi32>
}
