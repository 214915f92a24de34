// RUN: amp-opt %s --amp-emulate-fp8 | FileCheck %s --implicit-check-not=amp.scaled_matmul

!x = tensor<8x32xf8E5M2>
!w = tensor<16x32xf8E4M3FN>
// The conversion lies beneath the transpose, and the scale follows the sums.
// CHECK-LABEL: @scaled
// CHECK: %[[X:.*]] = arith.truncf {{.*}} to tensor<8x32xbf16>
// CHECK: arith.truncf {{.*}} to tensor<32x16xbf16>
// CHECK: %[[SUMS:.*]] = amp.matmul %[[X]], {{.*}} -> tensor<8x16xf32>
// CHECK: %[[Y:.*]] = arith.mulf %[[SUMS]]
// CHECK: return %[[Y]]
func.func @scaled(%x: !x, %stored: tensor<32x16xf8E4M3FN>, %scale: tensor<f32>) -> tensor<8x16xf32> {
  %w = amp.transpose %stored [1, 0] : tensor<32x16xf8E4M3FN> -> !w
  %y = amp.scaled_matmul %x, %w times %scale : (!x, !w, tensor<f32>) -> tensor<8x16xf32>
  return %y : tensor<8x16xf32>
}
