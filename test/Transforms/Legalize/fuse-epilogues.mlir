// RUN: amp-opt %s --amp-fuse-epilogues | FileCheck %s

!narrow = tensor<1x8x8xbf16>
!wide = tensor<1x8x8xf32>

// CHECK-LABEL: @bias
// CHECK-NEXT: %[[BIAS:.*]] = arith.truncf %arg1
// CHECK-NEXT: %[[OUT:.*]] = amp.linear %arg0, %arg0 bias %[[BIAS]]
// CHECK-NEXT: return %[[OUT]]
func.func @bias(%x: !narrow, %bias: tensor<8xf32>) -> !narrow {
  %product = amp.matmul %x, %x : !narrow, !narrow -> !narrow
  %wide = arith.extf %product : !narrow to !wide
  %rows = amp.broadcast %bias : tensor<8xf32> -> !wide
  %sum = arith.addf %wide, %rows : !wide
  %out = arith.truncf %sum : !wide to !narrow
  return %out : !narrow
}

// Whatever else needs the sum, as the backward pass does, reads the library's copy.
// CHECK-LABEL: @gelu
// CHECK: %[[OUT:.*]], %[[BEFORE:.*]] = amp.linear
// CHECK-NEXT: %[[SUM:.*]] = arith.extf %[[BEFORE]]
// CHECK-NEXT: return %[[OUT]], %[[SUM]]
func.func @gelu(%x: !narrow, %bias: tensor<8xf32>) -> (!narrow, !wide) {
  %product = amp.matmul %x, %x : !narrow, !narrow -> !narrow
  %wide = arith.extf %product : !narrow to !wide
  %rows = amp.broadcast %bias : tensor<8xf32> -> !wide
  %sum = arith.addf %wide, %rows : !wide
  %slope = arith.constant dense<0.7978845608> : !wide
  %cubic = arith.constant dense<0.044715> : !wide
  %one = arith.constant dense<1.0> : !wide
  %two = arith.constant dense<2.0> : !wide
  %0 = arith.mulf %sum, %sum : !wide
  %1 = arith.mulf %0, %cubic : !wide
  %2 = arith.addf %one, %1 : !wide
  %3 = arith.mulf %sum, %slope : !wide
  %4 = arith.mulf %3, %2 : !wide
  %5 = math.tanh %4 : !wide
  %6 = arith.mulf %5, %sum : !wide
  %7 = arith.addf %6, %sum : !wide
  %8 = arith.divf %7, %two : !wide
  %out = arith.truncf %8 : !wide to !narrow
  return %out, %sum : !narrow, !wide
}

// CHECK-LABEL: @another_function
// CHECK-NOT: amp.linear
func.func @another_function(%x: !narrow, %bias: tensor<8xf32>) -> (!narrow, !wide) {
  %product = amp.matmul %x, %x : !narrow, !narrow -> !narrow
  %wide = arith.extf %product : !narrow to !wide
  %rows = amp.broadcast %bias : tensor<8xf32> -> !wide
  %sum = arith.addf %wide, %rows : !wide
  %slope = arith.constant dense<0.7978845608> : !wide
  %cubic = arith.constant dense<0.045> : !wide
  %one = arith.constant dense<1.0> : !wide
  %two = arith.constant dense<2.0> : !wide
  %0 = arith.mulf %sum, %sum : !wide
  %1 = arith.mulf %0, %cubic : !wide
  %2 = arith.addf %one, %1 : !wide
  %3 = arith.mulf %sum, %slope : !wide
  %4 = arith.mulf %3, %2 : !wide
  %5 = math.tanh %4 : !wide
  %6 = arith.mulf %5, %sum : !wide
  %7 = arith.addf %6, %sum : !wide
  %8 = arith.divf %7, %two : !wide
  %out = arith.truncf %8 : !wide to !narrow
  return %out, %sum : !narrow, !wide
}

// A sum that stays f32 is a kernel's work anyway.
// CHECK-LABEL: @wide_sum
// CHECK-NOT: amp.linear
func.func @wide_sum(%x: !narrow, %bias: tensor<8xf32>) -> !wide {
  %product = amp.matmul %x, %x : !narrow, !narrow -> !narrow
  %wide = arith.extf %product : !narrow to !wide
  %rows = amp.broadcast %bias : tensor<8xf32> -> !wide
  %sum = arith.addf %wide, %rows : !wide
  return %sum : !wide
}
