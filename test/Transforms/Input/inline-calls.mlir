// RUN: amp-opt %s --amp-inline-calls | FileCheck %s --implicit-check-not=amp.call --implicit-check-not=amp.section

// Only the backward function outlasts the pass.
// CHECK-NOT: @round
// CHECK: func.func private @pass_through
// CHECK-NOT: @block
func.func private @round(%x: tensor<f32>) -> tensor<f32> {
  %y = math.roundeven %x : tensor<f32>
  return %y : tensor<f32>
}
func.func private @pass_through(%x: tensor<f32>, %y: tensor<f32>, %dy: tensor<f32>) -> tensor<f32> {
  return %dy : tensor<f32>
}
func.func private @block(%x: tensor<f32>) -> tensor<f32> {
  %y = amp.call @round(%x) backward @pass_through recompute : (tensor<f32>) -> tensor<f32>
  %z = amp.dropout %y rate 0.5 stream 7 : tensor<f32>
  return %z : tensor<f32>
}

// Only the outermost call is a section, and each call drops other elements.
// CHECK: func.func @train(%[[X:.*]]: tensor<f32>)
// CHECK-NEXT: amp.section recomputed
// CHECK-NEXT: %[[ROUNDED:.*]] = math.roundeven %[[X]]
// CHECK-NEXT: %[[Y:.*]] = amp.custom_gradient @pass_through(%[[X]]) gives (%[[ROUNDED]])
// CHECK-NEXT: amp.dropout %[[Y]] {{.*}} stream 7 :
// CHECK-NEXT: amp.section kept
// CHECK-NEXT: amp.section recomputed
// CHECK: amp.section kept
// CHECK-NEXT: amp.dropout {{.*}} stream 17592186044423 :
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  %y = amp.call @block(%x) recompute : (tensor<f32>) -> tensor<f32>
  %z = amp.call @block(%y) : (tensor<f32>) -> tensor<f32>
  return %z : tensor<f32>
}
