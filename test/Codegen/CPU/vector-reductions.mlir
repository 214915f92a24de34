// RUN: amp-opt %s --amp-lower-to-vector=register-bits=512 | FileCheck %s

// Three sweeps, of which the last reloads the exponentials.
// CHECK-LABEL: func.func @softmax
// CHECK-SAME: attributes {amp.splits_rows}
// CHECK: %[[KEPT:.*]] = memref.alloca() {{.*}} : memref<128xf32>
// CHECK: arith.constant dense<0xFF800000> : vector<64xf32>
// CHECK: arith.maximumf {{.*}} : vector<64xf32>
// CHECK-COUNT-10: vector.shuffle
// CHECK: %[[EXP:.*]] = math.exp
// CHECK: vector.store %[[EXP]], %[[KEPT]]
// CHECK-NOT: math.exp
// CHECK: %[[AGAIN:.*]] = vector.load %[[KEPT]]
// CHECK: arith.divf %[[AGAIN]]
amp.kernel @softmax columns 128 (%x: memref<?xf32>, %y: memref<?xf32>) {
  %0 = amp.get %x[row * 128 + col] : memref<?xf32>
  %1 = amp.row_reduce max %0 : f32
  %2 = arith.subf %0, %1 : f32
  %3 = math.exp %2 : f32
  %4 = amp.row_reduce sum %3 : f32
  %5 = arith.divf %3, %4 : f32
  amp.put %5, %y[row * 128 + col] : memref<?xf32>
}

// CHECK-LABEL: func.func @too_long_for_the_stack
// CHECK-NOT: memref.alloca
// CHECK-COUNT-2: math.exp
amp.kernel @too_long_for_the_stack columns 131072 (%x: memref<?xf32>, %y: memref<?xf32>) {
  %0 = amp.get %x[row * 131072 + col] : memref<?xf32>
  %1 = math.exp %0 : f32
  %2 = amp.row_reduce sum %1 : f32
  %3 = arith.divf %1, %2 : f32
  amp.put %3, %y[row * 131072 + col] : memref<?xf32>
}

// A cheap product is recomputed. It has two uses, so it is rounded for both.
// CHECK-LABEL: func.func @shared_product
// CHECK-NOT: memref.alloca
// CHECK: arith.mulf
// CHECK: arith.maximumf
// CHECK: %[[PRODUCT:.*]] = arith.mulf
// CHECK: arith.subf %[[PRODUCT]]
amp.kernel @shared_product columns 64 (%x: memref<?xf32>, %y: memref<?xf32>) {
  %scale = arith.constant 0.3 : f32
  %0 = amp.get %x[row * 64 + col] : memref<?xf32>
  %1 = arith.mulf %0, %scale : f32
  %2 = amp.row_reduce max %1 : f32
  %3 = arith.subf %1, %2 : f32
  amp.put %3, %y[row * 64 + col] : memref<?xf32>
}

// The lanes past the end of a row leave the accumulator alone.
// CHECK-LABEL: func.func @odd_minimum
// CHECK: %[[WHOLE:.*]] = scf.for {{.*}} -> (vector<32xi64>)
// CHECK: %[[TAIL:.*]] = vector.maskedload %arg0[{{.*}}], %[[MASK:[^,]*]],
// CHECK: %[[BOTH:.*]] = arith.minsi %[[WHOLE]], %[[TAIL]]
// CHECK: arith.select %[[MASK]], %[[BOTH]], %[[WHOLE]]
// CHECK: memref.store
amp.kernel @odd_minimum columns 33 (%x: memref<?xi64>, %y: memref<?xi64>) {
  %0 = amp.get %x[row * 33 + col] : memref<?xi64>
  %1 = amp.row_reduce min %0 : i64
  amp.put %1, %y[row] : memref<?xi64>
}

// The first row of a block does not read the sum.
// CHECK-LABEL: func.func @column_sum
// CHECK-SAME: attributes {amp.splits_columns, amp.splits_rows}
// CHECK: %[[PLACE:.*]] = arith.remui %{{.*}}, %arg6
// CHECK: %[[CONTINUES:.*]] = arith.cmpi ne, %[[PLACE]]
// CHECK: %[[OLD:.*]] = scf.if %[[CONTINUES]]
// CHECK-NEXT: vector.load %arg1
// CHECK: %[[SUM:.*]] = arith.addf %[[OLD]]
// CHECK: vector.store %[[SUM]], %arg1
amp.kernel @column_sum columns 64 (%x: memref<?xf32>, %sums: memref<?xf32>) {
  %0 = amp.get %x[row * 64 + col] : memref<?xf32>
  amp.column_sum %0, %sums : memref<?xf32>
}
