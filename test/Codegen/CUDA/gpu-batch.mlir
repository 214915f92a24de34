// RUN: amp-opt %s --amp-lower-to-gpu | FileCheck %s
// RUN: amp-opt %s --amp-lower-to-gpu --amp-lower-math --amp-lower-to-nvvm | amp-translate --to-ptx \
// RUN:   | FileCheck %s --check-prefix=PTX

// Only @copy is also launched alone. Both batches hold the same kernels, so they
// share a function.
// CHECK: gpu.module
// CHECK-NEXT: gpu.func @copy
// CHECK-NOT: gpu.func @sum
// CHECK: gpu.func @"amp:batch1"(%{{.*}}: memref<?xi64>, %{{.*}}: i64, %{{.*}}: i64, %{{.*}}: i64)
// CHECK-SAME: amp.member_shares = array<i64: 4096, 1, 0, 16>
// CHECK-SAME: known_block_size = array<i32: 256, 1, 1>
// CHECK-NOT: gpu.func

// Pointers from the table are known to be in global memory.
// PTX-LABEL: .entry amp1_amp_batch1
// PTX-NOT: {{(ld|st)\.(v|b)}}
// PTX: st.global.{{v4.b32|v2.b64}}
// PTX-NOT: {{(ld|st)\.(v|b)}}

!t = tensor<64xf32>
amp.kernel @copy (%x: memref<?xf32>, %y: memref<?xf32>) {
  %0 = amp.get %x[col] : memref<?xf32>
  amp.put %0, %y[col] : memref<?xf32>
}
amp.kernel @sum columns 64 (%x: memref<?xf32>, %y: memref<?xf32>) {
  %0 = amp.get %x[row * 64 + col] : memref<?xf32>
  %1 = amp.row_reduce sum %0 : f32
  amp.put %1, %y[row] : memref<?xf32>
}
func.func @main(%x: !t) -> (tensor<f32>, tensor<f32>, !t, !t) {
  %0 = amp.launch @copy [1, 64] (%x) {amp.batch = 3} : (!t) -> !t
  %1 = amp.launch @sum [1, 64] (%x) : (!t) -> tensor<f32>
  %2 = amp.launch @copy [1, 64] (%x) : (!t) -> !t
  %3 = amp.launch @sum [1, 64] (%0) {amp.batch = 2} : (!t) -> tensor<f32>
  %4 = amp.launch @copy [1, 64] (%0) : (!t) -> !t
  %5 = amp.launch @copy [1, 64] (%4) : (!t) -> !t
  return %1, %3, %2, %5 : tensor<f32>, tensor<f32>, !t, !t
}
