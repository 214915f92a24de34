// RUN: amp-opt %s --amp-probe-rounding | FileCheck %s --implicit-check-not=amp.store
// RUN: amp-opt %s --amp-probe-rounding="dtype=f16" | FileCheck %s --check-prefix=F16
// RUN: amp-opt %s --amp-probe-rounding="inherits" | FileCheck %s --check-prefix=TOTAL

// The pinned op hands on the errors of the second, which reach the loss through it.
// CHECK: amp.probes = [
// CHECK-SAME: narrow, op = "matmul", parents = array<i64>, {{[^}]*}} subject = "#0"
// CHECK-SAME: op = "matmul", parents = array<i64: 0>, {{[^}]*}} subject = "#1"
// CHECK-SAME: narrow, op = "matmul", parents = array<i64>, {{[^}]*}} subject = "#1"
// CHECK-SAME: parents = array<i64: 2>, {{[^}]*}} subject = "#2"
// CHECK-SAME: parents = array<i64: 2>, {{[^}]*}} subject = "#2"
// CHECK-SAME: op = "loss", parents = array<i64: 4>
// CHECK-SAME: op = "slope", parents = array<i64: 4>
// CHECK: func.func @forward(%[[X:[^:]*]]: tensor<64x64xf32>
// CHECK-COUNT-3: amp.name = "switch"

// A transpose stays a view of the scaled weight.
// CHECK: %[[W:.*]] = amp.load @w
// CHECK: %[[XC:.*]] = arith.mulf %[[X]],
// CHECK: %[[WC:.*]] = arith.mulf %[[W]],
// CHECK: %[[WCT:.*]] = amp.transpose %[[WC]]
// CHECK: amp.matmul %[[XC]], %[[WCT]]
// CHECK: %[[Y:.*]] = amp.matmul %[[X]],

// The twin makes the original's choices, and the next twin reads the original.
// CHECK: %[[ABOVE:.*]] = arith.cmpf ogt, %[[Y]]
// CHECK: arith.select %[[ABOVE]]
// CHECK: %[[RELU:.*]] = arith.select %[[ABOVE]], %[[Y]]
// CHECK: arith.mulf %[[RELU]],
// CHECK-NOT: math.exp

// F16-COUNT-4: arith.truncf {{.*}} to tensor<64x64xf16>
// F16-NOT: arith.truncf

// With `inherits`, the second twin reads the first, and no operand is compared.
// TOTAL: amp.probes = [
// TOTAL-SAME: narrow, op = "matmul", parents = array<i64>, {{[^}]*}} subject = "#0"
// TOTAL-SAME: narrow, op = "matmul", parents = array<i64: 0>, {{[^}]*}} subject = "#1"
// TOTAL-SAME: op = "loss", parents = array<i64: 2>
// TOTAL: %[[ABOVE:.*]] = arith.cmpf ogt
// TOTAL: %[[TWIN:.*]] = arith.select %[[ABOVE]]
// TOTAL: %[[SCALED:.*]] = arith.mulf %[[TWIN]],
// TOTAL: amp.matmul %[[SCALED]],

!m = tensor<64x64xf32>
amp.optimizer @opt sgd {lr = 0.1}
amp.state parameter @w trained_by @opt : !m
amp.state buffer @latest : !m
func.func @train(%x: !m) -> (tensor<f32>, !m) {
  amp.store @latest, %x : !m
  %zero = arith.constant dense<0.0> : !m
  %w = amp.load @w : !m
  %wt = amp.transpose %w [1, 0] : !m -> !m
  %0 = amp.matmul %x, %wt : !m, !m -> !m
  %above = arith.cmpf ogt, %0, %zero : !m
  %1 = arith.select %above, %0, %zero : tensor<64x64xi1>, !m
  %2 = amp.matmul %1, %w : !m, !m -> !m
  %3 = amp.matmul %2, %w {pinned} : !m, !m -> !m
  %loss = amp.reduce sum %3 [0, 1] : !m -> tensor<f32>
  %logged = math.exp %3 : !m
  return %loss, %logged : tensor<f32>, !m
}
