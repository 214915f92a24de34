// RUN: amp-opt %s --amp-choose-precision --amp-choose-fp8 | FileCheck %s
// RUN: amp-opt %s --amp-choose-precision="widen-result=large#1" --amp-choose-fp8="no-fp8=large#0,asked#0" \
// RUN:   | FileCheck %s --check-prefix=REPAIRED
// RUN: amp-opt %s --amp-choose-precision --amp-choose-fp8="size=64 row-scales=small#0 target=sm_89" \
// RUN:   | FileCheck %s --check-prefix=SMALL
// RUN: amp-opt %s --amp-choose-precision --amp-choose-fp8="target=sm_80" \
// RUN:   | FileCheck %s --check-prefix=OLD --implicit-check-not=amp.fp8

// CHECK: amp.fp8_ops = ["large#0", "large#1", "asked#0"]
// REPAIRED: amp.fp8_ops = ["large#0", "asked#0"]
// REPAIRED: amp.fp8 = "off", amp.op = "large#0"
// REPAIRED: amp.fp8 = "rows", amp.op = "asked#0"
// SMALL: amp.fp8 = "rows", amp.op = "small#0"
// OLD: amp.fallbacks = ["FP8 needs sm_89 or later, {{.*}} the target is sm_80

!m = tensor<1024x1024xf32>
!s = tensor<64x64xf32>
!b = tensor<2x1024x1024xf32>
func.func @forward(%x: !m, %tall: tensor<8192x1024xf32>, %thin: tensor<1024x512xf32>, %s: !s, %b: !b)
    -> (!m, tensor<8192x512xf32>, !s, !s, !m, !m, !b) {
  %0 = amp.matmul %x, %x : !m, !m -> !m loc("large/0"("model.py":1:0))
  // The mean of these sizes is 983.
  %1 = amp.matmul %tall, %thin : tensor<8192x1024xf32>, tensor<1024x512xf32> -> tensor<8192x512xf32>
      loc("thin/0"("model.py":2:0))
  %2 = amp.matmul %0, %x : !m, !m -> !m loc("large/0"("model.py":3:0))
  %3 = amp.matmul %s, %s : !s, !s -> !s loc("small/0"("model.py":4:0))
  %4 = amp.matmul %s, %3 {amp.use_fp8 = true} : !s, !s -> !s loc("asked/0"("model.py":5:0))
  %5 = amp.matmul %x, %2 {amp.use_fp8 = false} : !m, !m -> !m loc("refused/0"("model.py":6:0))
  %6 = amp.matmul %x, %x {pinned} : !m, !m -> !m loc("pinned/0"("model.py":7:0))
  %7 = amp.matmul %b, %b : !b, !b -> !b loc("batched/0"("model.py":8:0))
  return %2, %1, %3, %4, %5, %6, %7 : !m, tensor<8192x512xf32>, !s, !s, !m, !m, !b
}
