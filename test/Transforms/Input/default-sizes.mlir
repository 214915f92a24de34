// RUN: amp-opt %s --amp-specialize | FileCheck %s -DN=3
// RUN: amp-opt %s --amp-specialize=sizes=n=5 | FileCheck %s -DN=5

// With no pass, amp-opt verifies the text at its default sizes, and keeps it symbolic.
// RUN: amp-opt %s --emit-bytecode | amp-opt --amp-specialize=sizes=n=7 | FileCheck %s -DN=7
// RUN: sed 's/^  return %%x/  return %%y/' %s | not amp-opt 2>&1 | FileCheck %s --check-prefix=INVALID
// INVALID: use of undeclared SSA value name

// RUN: not amp-opt %s --amp-simplify 2>&1 | FileCheck %s --check-prefix=UNSEEN
// UNSEEN: its first pass must be --amp-specialize

// RUN: sed 's/n = 3/n = 0/' %s | not amp-opt 2>&1 | FileCheck %s --check-prefix=ZERO
// ZERO: expected $default(NAME = N), with N above zero
$default(n = 3)

// CHECK: func.func @f(%{{.*}}: tensor<[[N]]xf32>)
func.func @f(%x: tensor<$(n)xf32>) -> tensor<$(n)xf32> {
  return %x : tensor<$(n)xf32>
}
