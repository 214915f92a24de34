// RUN: amp-opt %s --amp-pipeline="target=sm_80 stop-after=amp-fuse" | FileCheck %s --check-prefix=LIBRARY
// RUN: amp-opt %s --amp-pipeline="target=sm_80 stop-after=amp-fuse opt-level=O0" | FileCheck %s --check-prefix=GENERATED
// RUN: amp-opt %s --amp-pipeline="stop-after=amp-fuse attention=generated" | FileCheck %s --check-prefix=GENERATED

// A refused program is compiled again with the option appended.
// RUN: amp-opt %s --amp-pipeline="target=sm_80 stop-after=amp-fuse attention=library attention=generated" \
// RUN:   | FileCheck %s --check-prefix=GENERATED

// cuDNN reads the three operands where the product left them, and writes 16 bits.
// LIBRARY: %[[PACKED:.*]] = amp.matmul {{.*}} -> tensor<1x8x48xbf16>
// LIBRARY-COUNT-3: amp.strided %[[PACKED]]
// LIBRARY: amp.flash_attention {{.*}} -> (tensor<1x8x2x8xbf16>, tensor<1x2x8x1xf32>)
// LIBRARY: amp.flash_attention_grad {{.*}} -> (tensor<1x8x2x8xbf16>, tensor<1x8x2x8xbf16>, tensor<1x8x2x8xbf16>)

// GENERATED: func.func @train
// GENERATED-NOT: flash_attention

!heads = tensor<1x8x2x8xf32>
!packed = tensor<1x8x6x8xf32>

amp.optimizer @opt sgd {lr = 0.1}
amp.state parameter @weight trained_by @opt : tensor<16x48xf32>

func.func @train(%x: tensor<8x16xf32>) -> tensor<f32> {
  %weight = amp.load @weight : tensor<16x48xf32>
  %product = amp.matmul %x, %weight : tensor<8x16xf32>, tensor<16x48xf32> -> tensor<8x48xf32>
  %packed = amp.reshape %product : tensor<8x48xf32> -> !packed
  %q = amp.slice %packed dim 2 from 0 : !packed -> !heads
  %k = amp.slice %packed dim 2 from 2 : !packed -> !heads
  %v = amp.slice %packed dim 2 from 4 : !packed -> !heads
  %y = amp.attention %q, %k, %v {scale = 0.5, causal} : (!heads, !heads, !heads) -> !heads
  %loss = amp.reduce sum %y [0, 1, 2, 3] : !heads -> tensor<f32>
  return %loss : tensor<f32>
}
