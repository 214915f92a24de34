// RUN: amp-opt %s --split-input-file --amp-lower-to-gpu | FileCheck %s

// Both the read and the write of a transpose take 16 bytes, around a tile whose
// columns are 66 elements apart.
// CHECK-LABEL: gpu.func @transpose
// CHECK-SAME: workgroup(%[[TILE:.*]] : memref<4224xbf16, 3>)
// CHECK-SAME: amp.shares = array<i64: 64, 64>
// CHECK-COUNT-2: vector.load {{.*}} {alignment = 16 : i64} : memref<?xbf16>, vector<8xbf16>
// CHECK-COUNT-2: vector.store {{.*}}, %[[TILE]]
// CHECK: gpu.barrier
// CHECK: vector.gather %[[TILE]]
// CHECK: vector.store {{.*}} {alignment = 16 : i64} : memref<?xbf16>, vector<8xbf16>
// CHECK: gpu.barrier
amp.kernel @transpose columns 1024 (%x: memref<?xbf16>, %y: memref<?xbf16>) {
  %0 = amp.get %x[col * 512 + row] : memref<?xbf16>
  amp.put %0, %y[row * 1024 + col] : memref<?xbf16>
}
func.func @main(%x: tensor<1024x512xbf16>) -> tensor<512x1024xbf16> {
  %0 = amp.launch @transpose [512, 1024] (%x) : (tensor<1024x512xbf16>) -> tensor<512x1024xbf16>
  return %0 : tensor<512x1024xbf16>
}

// -----

// The last stage has one block of rows, so it makes its blocks narrow.
// CHECK-LABEL: gpu.func @first_stage
// CHECK-SAME: known_block_size = array<i32: 32, 8, 1>
// CHECK: vector.load {{.*}} {alignment = 16 : i64} : memref<?xf32>, vector<4xf32>
// CHECK: vector.store {{.*}} : memref<1024xf32, 3>
// CHECK: gpu.barrier
// CHECK: vector.load {{.*}} : memref<1024xf32, 3>
// CHECK: gpu.barrier
// CHECK-LABEL: gpu.func @last_stage
// CHECK-SAME: known_block_size = array<i32: 8, 32, 1>
amp.kernel @first_stage columns 768 (%x: memref<?xf32>, %y: memref<?xf32>) {
  %0 = amp.get %x[row * 768 + col] : memref<?xf32>
  amp.column_sum %0, %y : memref<?xf32>
}
amp.kernel @last_stage columns 768 (%x: memref<?xf32>, %y: memref<?xf32>) {
  %0 = amp.get %x[row * 768 + col] : memref<?xf32>
  amp.column_sum %0, %y : memref<?xf32>
}
func.func @main(%x: tensor<16384x768xf32>) -> tensor<768xf32> {
  %0 = amp.launch @first_stage [16384, 768] (%x) {block_rows = 32 : i64}
      : (tensor<16384x768xf32>) -> tensor<512x768xf32>
  %1 = amp.launch @last_stage [512, 768] (%0) {block_rows = 512 : i64} : (tensor<512x768xf32>) -> tensor<768xf32>
  return %1 : tensor<768xf32>
}

// -----

// There is a block for every 256 columns and 64 rows.
// CHECK-LABEL: gpu.func @embedding
// CHECK-SAME: amp.shares = array<i64: 256, 64>
// CHECK-COUNT-5: gpu.shuffle xor
// CHECK-COUNT-3: gpu.barrier
// CHECK-NOT: atomic
amp.kernel @embedding columns 768 (%tokens: memref<?xi64>, %x: memref<?xf32>, %y: memref<?xf32>) {
  %0 = amp.get %tokens[row] : memref<?xi64>
  %1 = amp.get %x[row * 768 + col] : memref<?xf32>
  amp.add_to %1, %y[s0 * 768 + col](%0) : memref<?xf32>
}

// Where each column has its own destination, a thread walks all the rows.
// CHECK-LABEL: gpu.func @picks
// CHECK-SAME: amp.shares = array<i64: 32, 9223372036854775807>
// CHECK-NOT: gpu.barrier
amp.kernel @picks columns 768 (%picks: memref<?xi64>, %x: memref<?xf32>, %y: memref<?xf32>) {
  %0 = amp.get %picks[row * 768 + col] : memref<?xi64>
  %1 = amp.get %x[row * 768 + col] : memref<?xf32>
  amp.add_to %1, %y[s0 * 768 + col](%0) : memref<?xf32>
}
