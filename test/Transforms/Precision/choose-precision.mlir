// RUN: amp-opt %s --split-input-file --amp-choose-precision | FileCheck %s --check-prefixes=CHECK,BF16
// RUN: amp-opt %s --split-input-file --amp-choose-precision="dtype=f16" | FileCheck %s --check-prefixes=CHECK,F16
// RUN: amp-opt %s --split-input-file \
// RUN:   --amp-choose-precision="dtype=f16 target=sm_90 widen=a%%20b#1,absent#0 widen-result=a%%20b#0,conv#0" \
// RUN:   | FileCheck %s --check-prefix=REPAIRED

!m = tensor<4x4xf32>
!image = tensor<1x4x4xf32>
// CHECK-LABEL: @names
// CHECK: amp.op = "a%20b#0", {{.*}} amp.width = "narrow"
// CHECK: amp.op = "a%20b#1", {{.*}} amp.width = "narrow"
// CHECK: amp.op = "conv#0", {{.*}} amp.width = "narrow"
// The scale stays dynamic, however much is widened. cuDNN writes no f32 result.
// REPAIRED: amp.loss_scale
// REPAIRED: amp.op = "a%20b#0", amp.reason = "repaired {{.*}} amp.width = "wide_result"
// REPAIRED: amp.op = "a%20b#1", amp.reason = "repaired {{.*}} amp.width = "wide"
// REPAIRED: amp.op = "conv#0", amp.reason = "repaired {{.*}} amp.width = "wide"
func.func @names(%x: !m, %image: !image, %w: tensor<4x1x4xf32>) -> (!m, !image) {
  %0 = amp.matmul %x, %x : !m, !m -> !m loc("a b/3"("model.py":1:0))
  %1 = amp.matmul %0, %x : !m, !m -> !m loc("a b/9"("model.py":2:0))
  %2 = amp.convolution direct %image, %w strides [1] dilations [1] padding [0] [0]
      : !image, tensor<4x1x4xf32> -> !image loc("conv/0"("model.py":3:0))
  return %1, %2 : !m, !image
}

// -----

!m = tensor<4x4xf32>
// CHECK-LABEL: @constants
// BF16-COUNT-4: amp.width = "narrow"
// F16: about 1e+09, which is too large for f16", amp.width = "wide"
// A softmax ends the mask, and a limit is no estimate.
// F16-NEXT: amp.softmax
// F16-NEXT: amp.width = "narrow"
// F16-NEXT: arith.maximumf
// F16-NEXT: amp.width = "narrow"
// F16: about 1e-09, which is too small for f16", amp.width = "wide"
func.func @constants(%x: !m, %hidden: tensor<4x4xi1>) -> (!m, !m, !m, !m) {
  %low = arith.constant dense<-1.0e9> : !m
  %masked = arith.select %hidden, %low, %x : tensor<4x4xi1>, !m
  %0 = amp.matmul %masked, %x : !m, !m -> !m
  %weights = amp.softmax %masked : !m
  %1 = amp.matmul %weights, %x : !m, !m -> !m
  %limited = arith.maximumf %x, %low : !m
  %2 = amp.matmul %limited, %x : !m, !m -> !m
  %bounded = math.tanh %x : !m
  %tiny = arith.divf %bounded, %low : !m
  %3 = amp.matmul %tiny, %x : !m, !m -> !m
  return %0, %1, %2, %3 : !m, !m, !m, !m
}

// -----

!rows = tensor<1024x4xf32>
!integers = tensor<1024x4xi64>
// CHECK-LABEL: @positions
// BF16: positions up to 1023 steps from zero, which bf16 cannot tell apart", amp.width = "wide"
// F16: amp.width = "narrow"
// CHECK: arith.remsi
// CHECK: amp.width = "narrow"
func.func @positions(%w: tensor<4x4xf32>) -> (!rows, !rows) {
  %counted = amp.iota dim 0 : !integers
  %positions = arith.sitofp %counted : !integers to !rows
  %factor = arith.constant dense<0.001> : !rows
  %scaled = arith.mulf %positions, %factor : !rows
  %0 = amp.matmul %scaled, %w : !rows, tensor<4x4xf32> -> !rows
  %period = arith.constant dense<32> : !integers
  %wrapped = arith.remsi %counted, %period : !integers
  %few = arith.sitofp %wrapped : !integers to !rows
  %1 = amp.matmul %few, %w : !rows, tensor<4x4xf32> -> !rows
  return %0, %1 : !rows, !rows
}

// -----

!m = tensor<4x4xf32>
// Raw coordinates and large phases need their operands' digits too.
// CHECK-LABEL: @phases
// CHECK: the phase of the cos at model.py:7", amp.width = "wide"
// CHECK: the phase of the sin {{.*}} amp.width = "wide_result"
// CHECK: the phase of the sin {{.*}} amp.width = "wide"
func.func @phases(%x: !m, %w: !m {amp.weight}) -> !m {
  %0 = amp.matmul %x, %w : !m, !m -> !m
  %1 = math.cos %0 : !m loc("model.py":7:0)
  %2 = amp.matmul %1, %w : !m, !m -> !m
  %3 = math.sin %2 : !m
  %4 = amp.matmul %3, %w : !m, !m -> !m
  %thirty = arith.constant dense<30.0> : !m
  %5 = arith.mulf %4, %thirty : !m
  %6 = math.sin %5 : !m
  return %6 : !m
}

// -----

!m = tensor<4x4xf32>
// CHECK-LABEL: @near_zero
// CHECK: reaches the log {{.*}} amp.width = "wide"
// CHECK: reaches the div {{.*}} amp.width = "wide"
// A numerator, and a divisor that keeps away from zero.
// CHECK-COUNT-2: amp.width = "narrow"
// Only f16 underflows before a norm.
// BF16: amp.width = "narrow"
// F16: norm reaches the rsqrt {{.*}} amp.width = "wide_result"
// The terms of a residual stream stay narrow.
// CHECK: amp.width = "narrow"
func.func @near_zero(%x: !m, %w: !m) -> (!m, !m, !m, !m, !m) {
  %one = arith.constant dense<1.0> : !m
  %0 = amp.matmul %x, %w : !m, !m -> !m
  %rest = arith.subf %one, %0 : !m
  %log = math.log %rest : !m
  %1 = amp.matmul %x, %w : !m, !m -> !m
  %2 = amp.matmul %x, %w : !m, !m -> !m
  %ratio = arith.divf %2, %1 : !m
  %3 = amp.matmul %x, %w : !m, !m -> !m
  %size = math.absf %3 : !m
  %clear = arith.addf %size, %one : !m
  %inverse = arith.divf %one, %clear : !m
  %4 = amp.matmul %x, %w : !m, !m -> !m
  %square = arith.mulf %4, %4 : !m
  %root = math.rsqrt %square : !m
  %5 = amp.matmul %x, %w : !m, !m -> !m
  %stream = arith.addf %5, %x : !m
  %squares = arith.mulf %stream, %stream : !m
  %norm = math.rsqrt %squares : !m
  return %log, %ratio, %inverse, %root, %norm : !m, !m, !m, !m, !m
}

// -----

!s = tensor<f32>
// 2^-20 times the boost is 2^-8.
// BF16-NOT: amp.seed_boost
// F16: amp.seed_boost = 4.096000e+03
// CHECK: func.func @train
func.func @train(%x: !s) -> !s {
  %factor = arith.constant dense<9.5367431640625e-07> : !s
  %loss = arith.mulf %x, %factor : !s
  return %loss : !s
}
