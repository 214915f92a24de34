// RUN: amp-opt %s --split-input-file --amp-recompute | FileCheck %s --implicit-check-not=amp.sections

// The section's inner values are made again, once, when they are first needed.
// Its result is kept, since the next section reads it.
// CHECK-LABEL: @sections
// CHECK-SAME: (%[[X:.*]]: tensor<1x64x64xf32>, %[[W:.*]]: tensor<1x64x64xf32>)
// CHECK-COUNT-2: amp.matmul
// CHECK-NEXT: %[[Y:.*]] = amp.matmul
// CHECK-NEXT: %[[Z:.*]] = amp.matmul %[[Y]], %[[W]]
// CHECK-NEXT: %[[DY:.*]] = amp.matmul %[[Z]], %[[Y]]
// CHECK-NEXT: %[[A:.*]] = amp.matmul %[[X]], %[[W]]
// CHECK-NEXT: %[[B:.*]] = amp.matmul %[[A]], %[[W]]
// CHECK-NEXT: %[[DB:.*]] = amp.matmul %[[DY]], %[[B]]
// CHECK-NEXT: amp.matmul %[[DB]], %[[A]]
// CHECK-NEXT: return
func.func @sections(%x: tensor<1x64x64xf32>, %w: tensor<1x64x64xf32>) -> tensor<1x64x64xf32> {
  %a = amp.matmul %x, %w {amp.sections = array<i64: 0>} : tensor<1x64x64xf32>, tensor<1x64x64xf32> -> tensor<1x64x64xf32>
  %b = amp.matmul %a, %w {amp.sections = array<i64: 0>} : tensor<1x64x64xf32>, tensor<1x64x64xf32> -> tensor<1x64x64xf32>
  %y = amp.matmul %b, %w {amp.sections = array<i64: 0>} : tensor<1x64x64xf32>, tensor<1x64x64xf32> -> tensor<1x64x64xf32>
  %z = amp.matmul %y, %w {amp.sections = array<i64: -1>} : tensor<1x64x64xf32>, tensor<1x64x64xf32> -> tensor<1x64x64xf32>
  %dy = amp.matmul %z, %y {amp.sections = array<i64: -2>} : tensor<1x64x64xf32>, tensor<1x64x64xf32> -> tensor<1x64x64xf32>
  %db = amp.matmul %dy, %b {amp.sections = array<i64: -2>} : tensor<1x64x64xf32>, tensor<1x64x64xf32> -> tensor<1x64x64xf32>
  %da = amp.matmul %db, %a {amp.sections = array<i64: -2>} : tensor<1x64x64xf32>, tensor<1x64x64xf32> -> tensor<1x64x64xf32>
  return %da : tensor<1x64x64xf32>
}
