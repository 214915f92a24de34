// RUN: amp-opt %s --amp-insert-probes="dtype=f16" | FileCheck %s --check-prefix=MATRIX --implicit-check-not=amp.probe
// RUN: amp-opt %s --amp-insert-probes="every-op" | FileCheck %s --check-prefix=EVERY
// RUN: amp-opt %s --amp-insert-probes --amp-differentiate --amp-collect-probes="samples" \
// RUN:   | FileCheck %s --check-prefix=COLLECTED --implicit-check-not="amp.probe " --implicit-check-not=amp.update

// MATRIX: amp.narrow_limit = 6.552000e+04
// MATRIX: amp.tap outcome {{.*}} subject = "w"
// MATRIX: amp.probe operand {{.*}} {narrow, op = "matmul", range = array<f64: -1.{{0+}}1{{.*}}, 1.{{0+}}1{{.*}}>, subject = "#0"}
// MATRIX: amp.probe operand
// A weight's gradient is f32.
// MATRIX: amp.tap operand %{{.*}} {op = "matmul"
// MATRIX: amp.probe product {{.*}} {narrow
// MATRIX: amp.tap product {{.*}} {narrow
// MATRIX: amp.probe outcome {{.*}} {op = "loss"
// MATRIX: amp.probe outcome {{.*}} {op = "buffer", subject = "latest"}

// EVERY-NOT: amp.store
// EVERY: amp.probe given %arg0 {op = "input", {{.*}} subject = "input 0"}
// EVERY: %[[TAPPED:.*]] = amp.tap computed {{.*}} {op = "exp"}
// EVERY: %[[EXP:.*]] = math.exp %[[TAPPED]]
// EVERY: amp.probe computed %[[EXP]]

// The product follows from both operands, and the weight's gradient from the
// first of those and the product's gradient.
// COLLECTED: amp.probes = [
// COLLECTED-SAME: parents = array<i64: 0, 1>, {{[^}]*}} sample = 16
// COLLECTED-SAME: {gradient, {{[^}]*}} parents = array<i64: 0, 5>
// COLLECTED: func.func @forward
// COLLECTED: amp.reduce min
// COLLECTED: amp.reduce max
// COLLECTED: amp.load @"amp:scale"

!m = tensor<4x4xf32>
amp.optimizer @opt sgd {lr = 0.1}
amp.state parameter @w trained_by @opt : !m
amp.state buffer @latest : !m
func.func @train(%x: !m) -> tensor<f32> {
  amp.store @latest, %x : !m
  %w = amp.load @w : !m
  %0 = math.tanh %x : !m
  %1 = amp.matmul %0, %w : !m, !m -> !m
  %2 = math.exp %1 : !m
  %loss = amp.reduce sum %2 [0, 1] : !m -> tensor<f32>
  return %loss : tensor<f32>
}
