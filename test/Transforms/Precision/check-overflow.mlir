// RUN: amp-opt %s --split-input-file --amp-assign-precision="dtype=f16" --amp-check-overflow \
// RUN:   | FileCheck %s --implicit-check-not=amp.check
// RUN: amp-opt %s --split-input-file --amp-assign-precision --amp-check-overflow \
// RUN:   | FileCheck %s --check-prefix=BF16

// BF16-NOT: amp.check

!m = tensor<4x4xf32>
// An infinity anywhere here reaches the last product: the norm makes it a NaN,
// and the ReLU keeps that. The loss is no check.
// CHECK-LABEL: @train
// CHECK: amp.matmul
// CHECK: %[[LAST:.*]] = amp.matmul
// CHECK-NEXT: amp.check %[[LAST]]
func.func @train(%x: !m, %w: !m) -> tensor<f32> {
  %0 = amp.matmul %x, %w : !m, !m -> !m
  %1 = amp.layer_norm %0 eps 1.0e-5 : !m
  %zero = arith.constant dense<0.0> : !m
  %off = arith.cmpf ole, %1, %zero : !m
  %2 = arith.select %off, %zero, %1 : tensor<4x4xi1>, !m
  %3 = amp.matmul %2, %w : !m, !m -> !m
  %loss = amp.reduce sum %3 [0, 1] : !m -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

!m = tensor<4x4xf32>
// One check serves the product and both its operands.
// CHECK-LABEL: @train
// CHECK: %[[HIDDEN:.*]] = amp.matmul
// CHECK-NEXT: amp.check %[[HIDDEN]]
// CHECK: %[[LAST:.*]] = amp.matmul
// CHECK-NEXT: amp.check %[[LAST]]
func.func @train(%x: !m, %w: !m) -> tensor<f32> {
  %0 = amp.matmul %x, %w : !m, !m -> !m
  %1 = math.tanh %0 : !m
  %2 = amp.matmul %1, %w : !m, !m -> !m
  %loss = amp.reduce sum %2 [0, 1] : !m -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

!m = tensor<4x4xf32>
!half = tensor<4x2xf32>
// Both halves of the first product reach the last, and one of the second.
// CHECK-LABEL: @train
// CHECK: amp.matmul
// CHECK: %[[SECOND:.*]] = amp.matmul
// CHECK-NEXT: amp.check %[[SECOND]]
// CHECK: %[[LAST:.*]] = amp.matmul
// CHECK-NEXT: amp.check %[[LAST]]
func.func @train(%x: !m, %w: !m) -> tensor<f32> {
  %0 = amp.matmul %x, %w : !m, !m -> !m
  %1 = amp.matmul %w, %x : !m, !m -> !m
  %a = amp.slice %0 dim 1 from 0 : !m -> !half
  %b = amp.slice %0 dim 1 from 2 : !m -> !half
  %c = amp.slice %1 dim 1 from 0 : !m -> !half
  %ab = arith.mulf %a, %b : !half
  %abc = arith.mulf %ab, %c : !half
  %2 = amp.matmul %w, %abc : !m, !half -> !half
  %loss = amp.reduce sum %2 [0, 1] : !half -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

!m = tensor<4x4xf32>
// A product of bounded values needs no check.
// CHECK-LABEL: @forward
// CHECK: %[[OPEN:.*]] = amp.matmul
// CHECK-NEXT: amp.check %[[OPEN]]
func.func @forward(%x: !m) -> (!m, !m) {
  %0 = amp.matmul %x, %x : !m, !m -> !m
  %bounded = math.tanh %x : !m
  %1 = amp.matmul %bounded, %bounded : !m, !m -> !m
  return %0, %1 : !m, !m
}
