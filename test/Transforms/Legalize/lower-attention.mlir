// RUN: amp-opt %s --amp-lower-attention | FileCheck %s --check-prefixes=CHECK,CPU
// RUN: amp-opt %s --amp-lower-attention=target=sm_80 | FileCheck %s --check-prefixes=CHECK,CUDA,SM80
// RUN: amp-opt %s --amp-lower-attention=target=sm_90 | FileCheck %s --check-prefixes=CHECK,CUDA,SM90
// RUN: amp-opt %s --amp-lower-attention=blocks | FileCheck %s --check-prefix=BLOCKS

// BLOCKS-NOT: amp.{{(flash_)?}}attention

// CPU-NOT: amp.fallbacks
// SM80: amp.fallbacks = ["cuDNN cannot run attention with heads of width 256 on sm_80.

!wide = tensor<1x4x2x8xf32>
!half = tensor<1x4x2x8xf16>

// CHECK-LABEL: @dropout
// CHECK: %[[KEY:.*]] = amp.random_key {{.*}}9
// CPU: amp.flash_attention {{.*}} random %[[KEY]] {{.*}} tensor<1x2x4x2xf32>)
// CUDA: amp.flash_attention {{.*}} random %[[KEY]] {{.*}} tensor<1x2x4x1xf32>)
func.func @dropout(%x: !half) -> !half {
  %0 = amp.attention %x, %x, %x {scale = 0.5, dropout = 0.1, stream = 9} : (!half, !half, !half) -> !half
  return %0 : !half
}

// Nothing but the operands goes from one loop to the other.
// CHECK-LABEL: @in_f32
// CPU: %[[OUT:.*]], %[[STATISTICS:.*]] = amp.flash_attention
// CPU: amp.flash_attention_grad %arg0, %arg0, %arg0, %[[OUT]], %[[STATISTICS]], %arg1
// CUDA: %{{[0-9]+}} = amp.loop 1 {{.*}} -> tensor<1x1x2x8x8xf32> {
// CUDA: %{{[0-9]+}}:3 = amp.loop 1
func.func @in_f32(%x: !wide, %g: !wide) -> (!wide, !wide) {
  %0 = amp.attention %x, %x, %x {scale = 0.5} : (!wide, !wide, !wide) -> !wide
  %1:3 = amp.attention_grad %0, %g : (!wide, !wide) -> (!wide, !wide, !wide)
  return %0, %1#0 : !wide, !wide
}

!long = tensor<1x601x2x8xf32>

// CHECK-LABEL: @aligned_blocks
// CUDA: amp.loop 3
// CUDA: amp.matmul {{.*}} -> tensor<1x2x208x608xf32>
func.func @aligned_blocks(%x: !long) -> !long {
  %0 = amp.attention %x, %x, %x {scale = 0.5} : (!long, !long, !long) -> !long
  return %0 : !long
}

!one = tensor<1x1x2x8xf16>

// CHECK-LABEL: @not_for_cudnn
// CUDA-COUNT-4: amp.loop
func.func @not_for_cudnn(%x: !half, %one: !one) -> (!wide, !half, !half, !one) {
  %0 = amp.attention %x, %x, %x {scale = 0.5} : (!half, !half, !half) -> !wide
  %1 = amp.attention %x, %x, %x {scale = -0.5} : (!half, !half, !half) -> !half
  %2 = amp.attention %x, %one, %one {scale = 0.5} : (!half, !one, !one) -> !half
  %3 = amp.attention %one, %x, %x {scale = 0.5} : (!one, !half, !half) -> !one
  return %0, %1, %2, %3 : !wide, !half, !half, !one
}

!odd = tensor<1x4x2x12xf16>
!w256 = tensor<1x4x2x256xf16>

// CHECK-LABEL: @widths
// CUDA: amp.flash_attention {{.*}} -> (tensor<1x4x2x16xf16>,
// SM80: amp.loop
// SM90: amp.flash_attention %arg1
func.func @widths(%odd: !odd, %wide: !w256) -> (!odd, !w256) {
  %0 = amp.attention %odd, %odd, %odd {scale = 0.5} : (!odd, !odd, !odd) -> !odd
  %1 = amp.attention %wide, %wide, %wide {scale = 0.5} : (!w256, !w256, !w256) -> !w256
  return %0, %1 : !odd, !w256
}

!many = tensor<1x32768x4x8xf16>
!few = tensor<1x32768x1x8xf16>
!shared = tensor<1x4x1x8xf16>

// A group whose scores exceed the workspace is taken apart.
// CHECK-LABEL: @grouped_heads
// CPU: amp.flash_attention {{.*}} : (tensor<1x4x2x8xf16>, tensor<1x4x2x8xf16>,
// CUDA: amp.flash_attention %arg0, %arg1, %arg1
// CHECK: amp.flash_attention {{.*}} : (tensor<1x32768x4x8xf16>, tensor<1x32768x4x8xf16>,
func.func @grouped_heads(%x: !half, %shared: !shared, %many: !many, %few: !few) -> (!half, !many) {
  %0 = amp.attention %x, %shared, %shared {scale = 0.5} : (!half, !shared, !shared) -> !half
  %1 = amp.attention %many, %few, %few {scale = 0.5} : (!many, !few, !few) -> !many
  return %0, %1 : !half, !many
}

!scores = tensor<1x2x4x4xf32>

// CHECK-LABEL: @learned_mask
// CPU: amp.loop
// CUDA: amp.flash_attention_grad {{.*}} {flat_rows, {{.*}} tensor<1x2x4x4xf16>)
func.func @learned_mask(%x: !half, %mask: !scores) -> !scores {
  %0 = amp.attention %x, %x, %x mask %mask {scale = 0.5} : (!half, !half, !half, !scores) -> !half
  %1:4 = amp.attention_grad %0, %x : (!half, !half) -> (!half, !half, !half, !scores)
  return %1#3 : !scores
}
