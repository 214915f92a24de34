// RUN: amp-opt %inputs/linear.mlir --amp-differentiate --amp-insert-loss-scaling --amp-expose-gradients \
// RUN:   | FileCheck %s --implicit-check-not=amp.store --implicit-check-not=amp.update

// CHECK: func.func @train
// CHECK-SAME: -> (tensor<f32>, tensor<4x8xf32> {amp.name = "w:gradient"}, tensor<i64> {amp.name = "seen:next"})
// CHECK: amp.publish
