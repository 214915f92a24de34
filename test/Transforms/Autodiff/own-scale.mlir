// RUN: amp-opt %s --amp-assign-precision="dtype=f16" --amp-differentiate="scale=#0:4 scale=#1:10" | FileCheck %s
// RUN: amp-opt %s --amp-assign-precision --amp-differentiate="scale=#1:10" | FileCheck %s --check-prefix=BF16
// RUN: not amp-opt %s --amp-differentiate="scale=#1:500" 2>&1 | FileCheck %s --check-prefix=BAD

// CHECK: amp.seed
// CHECK: arith.constant dense<1.024000e+03>
// CHECK: %[[SCALED:.*]] = arith.mulf
// CHECK: %[[G:.*]] = arith.truncf %[[SCALED]]
// CHECK: %[[DX:.*]] = amp.matmul %[[G]], {{.*}} -> tensor<64x64xf16>
// CHECK: %[[WIDE:.*]] = arith.extf %[[DX]]
// CHECK: %[[INVERSE:.*]] = arith.constant dense<9.765625E-4>
// CHECK: %[[UNSCALED:.*]] = arith.mulf %[[WIDE]], %[[INVERSE]]

// Between the two ops the gradient stays f32, though its value is f16.
// CHECK-NOT: arith.truncf
// CHECK: amp.transpose %[[UNSCALED]] {{.*}} -> tensor<64x64xf32>
// CHECK-NOT: arith.truncf
// CHECK: arith.constant dense<1.600000e+01>
// CHECK: arith.truncf

// BF16: amp.seed
// BF16-NOT: arith.mulf

// BAD: error: expected scale=OP:EXPONENT, with an exponent from 0 to 120, found "#1:500"

!m = tensor<64x64xf32>
amp.optimizer @opt sgd {lr = 0.1}
amp.state parameter @w trained_by @opt : !m
func.func @train(%x: !m) -> tensor<f32> {
  %w = amp.load @w : !m
  %0 = amp.matmul %x, %w : !m, !m -> !m
  %1 = amp.transpose %0 [1, 0] : !m -> !m
  %2 = amp.matmul %1, %w : !m, !m -> !m
  %loss = amp.reduce sum %2 [0, 1] : !m -> tensor<f32>
  return %loss : tensor<f32>
}
