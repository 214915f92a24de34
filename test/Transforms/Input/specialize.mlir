// RUN: amp-opt %s --amp-specialize=sizes=n=9,b=4 | FileCheck %s
// RUN: not amp-opt %s --amp-specialize=sizes=n=9 2>&1 | FileCheck %s --check-prefix=MISSING
// RUN: not amp-opt %s --amp-specialize=sizes=n=1,b=4 2>&1 | FileCheck %s --check-prefix=UNMET
// RUN: not amp-opt %s --amp-specialize=sizes=n=9,b=4,m=2 2>&1 | FileCheck %s --check-prefix=UNKNOWN
// RUN: not amp-opt %s --amp-specialize=sizes=n=9,b=x 2>&1 | FileCheck %s --check-prefix=NUMBER

// UNKNOWN: the module has no size named "m". It has: b, n
// NUMBER: expected each of the sizes to be NAME=N, with N above zero, found "b=x"

// CHECK: amp.fixed_sizes = array<i64: 3, 5, 15>
// UNMET: specialize.mlir:[[@LINE+1]]:1: error: the sizes do not meet {{.*}}n >= 2
$require(n >= 2)

// CHECK: func.func @f(%{{.*}}<4x9x3x5xf32>,
// MISSING: specialize.mlir:[[@LINE+1]]:{{.*}} the size "b" has no value
func.func @f(%x: tensor<$(b)x$(n)x3x5xf32>, %ok: tensor<i1>) -> (tensor<$(b)x$((n + 1) // 2)x3x5xf32>, tensor<f32>) {
  // CHECK: amp.slice %{{.*}} dim 1 from 4 {{.*}}<4x5x3x5xf32>
  %y = amp.slice %x dim 1 from $(n // 2) : tensor<$(b)x$(n)x3x5xf32> -> tensor<$(b)x$((n + 1) // 2)x3x5xf32>
  // CHECK: dense<2.500000e-01>
  %share = arith.constant dense<$(1 / b)> : tensor<f32>
  // Only a string that starts with a dollar sign has formulas.
  // CHECK: "as $(n) is"
  amp.assert %ok, "as $(n) is" : tensor<i1>
  // CHECK: "below 9"
  amp.assert %ok, $"below $(n)" : tensor<i1>
  return %y, %share : tensor<$(b)x$((n + 1) // 2)x3x5xf32>, tensor<f32>
}
