// RUN: amp-opt %s --amp-lower-to-gpu | FileCheck %s
// RUN: amp-opt %s --amp-lower-to-gpu --amp-lower-math --amp-lower-to-nvvm | amp-translate --to-ptx \
// RUN:   | FileCheck %s --check-prefix=PTX

// CHECK-LABEL: gpu.func @stream
// CHECK-SAME: known_block_size = array<i32: 256, 1, 1>
// CHECK: vector.load {{.*}} {alignment = 16 : i64} : memref<?xf32>, vector<4xf32>
// CHECK: vector.store {{.*}} {alignment = 16 : i64} : memref<?xf32>, vector<4xf32>
// CHECK: memref.load
// CHECK: memref.store
// PTX-LABEL: .entry amp0_stream
// PTX: ld.global.{{v4.b32|v2.b64}}
// PTX: st.global.{{v4.b32|v2.b64}}
amp.kernel @stream (%x: memref<?xf32>, %y: memref<?xf32>) {
  %0 = amp.get %x[col] : memref<?xf32>
  %1 = arith.negf %0 : f32
  amp.put %1, %y[col] : memref<?xf32>
}

// Eight threads take a row, which needs three shuffles and no shared memory.
// CHECK-LABEL: gpu.func @short_rows
// CHECK-SAME: known_block_size = array<i32: 8, 32, 1>
// CHECK: vector.load {{.*}} {alignment = 16 : i64} : memref<?xbf16>, vector<8xbf16>
// CHECK-COUNT-3: gpu.shuffle xor
// CHECK-NOT: {{gpu.shuffle|gpu.barrier}}
// PTX-LABEL: .entry amp1_short_rows
// PTX: ld.global.v4.b32
// PTX-COUNT-3: shfl.sync.bfly.b32
amp.kernel @short_rows columns 64 (%x: memref<?xbf16>, %y: memref<?xf32>) {
  %0 = amp.get %x[row * 64 + col] : memref<?xbf16>
  %1 = arith.extf %0 : bf16 to f32
  %2 = amp.row_reduce sum %1 : f32
  amp.put %2, %y[row] : memref<?xf32>
}

// A warp reads its row once and holds it, with the tail, for both phases.
// CHECK-LABEL: gpu.func @held_row
// CHECK-SAME: known_block_size = array<i32: 32, 8, 1>
// CHECK-COUNT-2: vector.load {{.*}} vector<4xf32>
// CHECK-NOT: vector.load
// CHECK: memref.load
// CHECK-COUNT-5: gpu.shuffle xor
// CHECK-NOT: {{\.load|gpu.shuffle|gpu.barrier}}
amp.kernel @held_row columns 255 (%x: memref<?xf32>, %y: memref<?xf32>) {
  %0 = amp.get %x[row * 256 + col] : memref<?xf32>
  %1 = amp.row_reduce max %0 : f32
  %2 = arith.subf %0, %1 : f32
  amp.put %2, %y[row * 256 + col] : memref<?xf32>
}

// One sweep gives the maximum and the sum: four vectors at a time, and then what is left with the tail.
// CHECK-LABEL: gpu.func @long_row
// CHECK-SAME: known_block_size = array<i32: 384, 1, 1>
// CHECK-COUNT-4: vector.load {{.*}} {alignment = 16 : i64} : memref<?xbf16>, vector<8xbf16>
// CHECK: math.exp
// CHECK: scf.yield
// CHECK: vector.load {{.*}} : memref<?xbf16>, vector<8xbf16>
// CHECK: memref.load {{.*}} : memref<?xbf16>
// CHECK-COUNT-5: gpu.shuffle xor
// CHECK: memref.store {{.*}} : memref<12xf32, 3>
// CHECK: gpu.barrier
// CHECK: vector.load {{.*}} : memref<12xf32, 3>
// CHECK: gpu.barrier
// CHECK-NOT: memref<?xbf16>
// CHECK: gpu.return
// PTX-LABEL: .entry amp3_long_row
// PTX-COUNT-4: ld.global.v4.b32
// PTX: ex2.approx.ftz.f32
amp.kernel @long_row columns 50257 (%x: memref<?xbf16>, %y: memref<?xf32>) {
  %0 = amp.get %x[row * 50264 + col] : memref<?xbf16>
  %1 = arith.extf %0 : bf16 to f32
  %2 = amp.row_reduce max %1 : f32
  %3 = arith.subf %1, %2 : f32
  %4 = math.exp %3 fastmath<afn> : f32
  %5 = amp.row_reduce sum %4 : f32
  amp.put %5, %y[row] : memref<?xf32>
}

// Rows that start anywhere are read an element to a thread, which coalesces.
// CHECK-LABEL: gpu.func @unaligned
// CHECK-NOT: vector.load
amp.kernel @unaligned columns 97 (%x: memref<?xf32>, %y: memref<?xf32>) {
  %0 = amp.get %x[row * 97 + col] : memref<?xf32>
  %1 = amp.row_reduce sum %0 : f32
  amp.put %1, %y[row] : memref<?xf32>
}

// A guard that all lanes share is a branch around a whole vector.
// CHECK-LABEL: gpu.func @guarded
// CHECK: scf.if {{.*}} -> (vector<8xbf16>)
// CHECK-NOT: vector.maskedload
// CHECK: vector.load {{.*}} {alignment = 16 : i64}
amp.kernel @guarded columns 2304 (%x: memref<?xbf16>, %y: memref<?xbf16>) {
  %start = arith.constant 1536 : i64
  %0 = amp.position [col]
  %1 = arith.cmpi sge, %0, %start : i64
  %2 = amp.get %x[row * 768 + col - 1536] if %1 : memref<?xbf16>
  amp.put %2, %y[row * 2304 + col] : memref<?xbf16>
}

// A norm's row of 768 takes two warps, so that three blocks fit in the registers.
// CHECK-LABEL: gpu.func @norm
// CHECK-SAME: amp.resident_blocks = 3
// CHECK-SAME: known_block_size = array<i32: 64, 4, 1>
amp.kernel @norm columns 768 (%x: memref<?xbf16>, %y: memref<?xf32>) {
  %0 = amp.get %x[row * 768 + col] : memref<?xbf16>
  %1 = arith.extf %0 : bf16 to f32
  %2 = amp.row_reduce sum %1 : f32
  %3 = arith.subf %1, %2 : f32
  %4 = amp.row_reduce sum %3 : f32
  amp.put %4, %y[row] : memref<?xf32>
}

// Padding does not keep a row with one block.
// CHECK-LABEL: gpu.func @padded
// CHECK-SAME: amp.shares = array<i64: 128,
amp.kernel @padded columns 1023 (%x: memref<?xf32>, %y: memref<?xf32>) {
  %zero = arith.constant 0.0 : f32
  %0 = amp.get %x[row * 1024 + col] : memref<?xf32>
  amp.put %0, %y[row * 1024 + col] : memref<?xf32>
  amp.put %zero, %y[row * 1024 + 1023] : memref<?xf32>
}
