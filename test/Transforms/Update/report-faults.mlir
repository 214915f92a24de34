// RUN: amp-opt %s --amp-report-faults | FileCheck %s

amp.state buffer @latest : tensor<4xf32>

// CHECK-NOT: amp.assert
// CHECK: amp.publish {{.*}}no good
// CHECK: %[[NEW:.*]] = math.exp
// CHECK: %[[KEPT:.*]] = arith.select %{{.*}}, %[[NEW]],
// CHECK: amp.store @latest, %[[KEPT]]
func.func @forward(%x: tensor<4xf32>, %ok: tensor<4xi1>) -> tensor<4xf32> {
  %y = math.exp %x : tensor<4xf32>
  amp.store @latest, %y : tensor<4xf32>
  amp.assert %ok, "no good" : tensor<4xi1>
  return %y : tensor<4xf32>
}
