// RUN: amp-opt %s --amp-simplify | FileCheck %s

!flat = tensor<12x1024xf32>
!logits = tensor<2x6x1024xf32>
!kept = tensor<2x5x1024xf32>

// CHECK-LABEL: @shifted
// CHECK: amp.slice {{.*}} -> tensor<2x5x8xf32>
// CHECK: amp.matmul {{.*}} -> tensor<10x1024xf32>
// CHECK: arith.addf {{.*}} : tensor<2x5x1024xf32>
// CHECK-NOT: amp.slice
func.func @shifted(%h: tensor<12x8xf32>, %w: tensor<8x1024xf32>, %b: tensor<1024xf32>) -> !kept {
  %z = amp.matmul %h, %w : tensor<12x8xf32>, tensor<8x1024xf32> -> !flat
  %bias = amp.broadcast %b : tensor<1024xf32> -> !flat
  %sum = arith.addf %z, %bias : !flat
  %logits = amp.reshape %sum : !flat -> !logits
  %kept = amp.slice %logits dim 1 from 0 : !logits -> !kept
  return %kept : !kept
}

// CHECK-LABEL: @also_read_whole
// CHECK: amp.matmul {{.*}} -> tensor<12x1024xf32>
// CHECK-NOT: amp.matmul
func.func @also_read_whole(%h: tensor<12x8xf32>, %w: tensor<8x1024xf32>) -> (!kept, !flat) {
  %z = amp.matmul %h, %w : tensor<12x8xf32>, tensor<8x1024xf32> -> !flat
  %logits = amp.reshape %z : !flat -> !logits
  %kept = amp.slice %logits dim 1 from 0 : !logits -> !kept
  return %kept, %z : !kept, !flat
}

// CHECK-LABEL: @two_products
// CHECK: amp.matmul {{.*}} -> tensor<10x16xf32>
// CHECK: amp.matmul {{.*}} -> tensor<10x1024xf32>
func.func @two_products(%h: tensor<12x8xf32>, %v: tensor<8x16xf32>, %w: tensor<16x1024xf32>) -> !kept {
  %y = amp.matmul %h, %v : tensor<12x8xf32>, tensor<8x16xf32> -> tensor<12x16xf32>
  %z = amp.matmul %y, %w : tensor<12x16xf32>, tensor<16x1024xf32> -> !flat
  %logits = amp.reshape %z : !flat -> !logits
  %kept = amp.slice %logits dim 1 from 0 : !logits -> !kept
  return %kept : !kept
}
