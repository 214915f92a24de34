// RUN: amp-opt %s --amp-fuse | FileCheck %s --implicit-check-not="amp.section "

// A kernel says where each of its results comes from.
// CHECK-LABEL: @sections
// CHECK: amp.matmul {{.*}}amp.sections = array<i64: 0>
// CHECK: amp.launch {{.*}}amp.sections = array<i64: -1>
// CHECK: amp.matmul {{.*}}amp.sections = array<i64: 1>
// CHECK: amp.matmul {{.*}}amp.sections = array<i64: -2>
func.func @sections(%x: tensor<1x64x64xf32>) -> tensor<1x64x64xf32> {
  amp.section recomputed
  %a = amp.matmul %x, %x : tensor<1x64x64xf32>, tensor<1x64x64xf32> -> tensor<1x64x64xf32>
  amp.section kept
  %b = math.tanh %a : tensor<1x64x64xf32>
  amp.section recomputed
  %c = amp.matmul %b, %x : tensor<1x64x64xf32>, tensor<1x64x64xf32> -> tensor<1x64x64xf32>
  amp.section backward
  %d = amp.matmul %c, %a : tensor<1x64x64xf32>, tensor<1x64x64xf32> -> tensor<1x64x64xf32>
  return %d : tensor<1x64x64xf32>
}
