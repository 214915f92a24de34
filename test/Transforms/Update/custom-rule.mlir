// RUN: amp-opt %s --amp-pipeline="keep-gradients stop-after=amp-expand-optimizer" | FileCheck %s --implicit-check-not=@heavy_step
// RUN: amp-opt %s --amp-pipeline="opt-level=O3 target=sm_90" -o %t
// RUN: amp-opt %s --amp-pipeline="expose-gradients" -o %t
// RUN: amp-opt %s --amp-pipeline="probes=every" -o %t

amp.optimizer @heavy custom rule @heavy_step
amp.state parameter @w trained_by @heavy : tensor<8x8xf32>
amp.state moment @"w:age" : tensor<i64>
amp.state moment @"w:velocity" : tensor<8x8xf32>

// CHECK: func.func @train{{.*}} {amp.name = "w:gradient"}
// The status waits for the rule's assertion, and for nothing else in the rule.
// CHECK: arith.cmpf olt, {{.*}} : tensor<f64>
// CHECK-NOT: amp.matmul
// CHECK: amp.publish {{.*}}the velocity is too old"]
// The rule's product stays f32, and each store depends on the status.
// CHECK: amp.matmul {{.*}} "an update rule runs as it is written"{{.*}} -> tensor<8x8xf32>
// CHECK: %[[VELOCITY:.*]] = arith.select
// CHECK-NEXT: amp.store @"w:velocity", %[[VELOCITY]]
// CHECK: %[[W:.*]] = arith.select
// CHECK-NEXT: amp.store @w, %[[W]]
// CHECK-NEXT: %[[COPY:.*]] = arith.truncf %[[W]]
// CHECK-NEXT: amp.store @"w:half", %[[COPY]]
func.func @train(%x: tensor<8x8xf32>) -> tensor<f32> {
  %w = amp.load @w : tensor<8x8xf32>
  %y = amp.matmul %x, %w : tensor<8x8xf32>, tensor<8x8xf32> -> tensor<8x8xf32>
  %loss = amp.reduce sum %y [0, 1] : tensor<8x8xf32> -> tensor<f32>
  return %loss : tensor<f32>
}

func.func private @heavy_step(%g: tensor<8x8xf32> {amp.gradient_of = @w}) {
  %bits = amp.load @"w:age" : tensor<i64>
  %age = arith.bitcast %bits : tensor<i64> to tensor<f64>
  %limit = arith.constant dense<1.0e100> : tensor<f64>
  %grown = math.exp %age : tensor<f64>
  %is_young = arith.cmpf olt, %grown, %limit : tensor<f64>
  amp.assert %is_young, "the velocity is too old" : tensor<i1>
  %old = amp.load @"w:velocity" : tensor<8x8xf32>
  %mixed = amp.matmul %g, %g : tensor<8x8xf32>, tensor<8x8xf32> -> tensor<8x8xf32>
  %velocity = arith.addf %old, %mixed : tensor<8x8xf32>
  amp.store @"w:velocity", %velocity : tensor<8x8xf32>
  %w = amp.load @w : tensor<8x8xf32>
  %next = arith.subf %w, %velocity : tensor<8x8xf32>
  amp.store @w, %next : tensor<8x8xf32>
  return
}
