// RUN: amp-opt %s --amp-choose-precision --amp-choose-fp8="size=16" --amp-assign-precision --amp-probe-fp8 \
// RUN:   | FileCheck %s --implicit-check-not=amp.update --implicit-check-not=amp.scaled_matmul

// The product and each of its gradients has two errors.
// CHECK: amp.probes = [{module = "", {{[^}]*}} subject = "#0"}, {gradient, {{[^}]*}}}, {gradient, {{[^}]*}}}]
// CHECK: func.func @forward() -> ({{(tensor<f32>, ){5}tensor<f32>}})

// Of 320 rows it takes 64, and multiplies them as they are and under each recipe.
// CHECK: amp.gather {{.*}} -> tensor<64x64xbf16>
// CHECK-COUNT-3: amp.matmul {{.*}} -> tensor<64x48xf32>
// CHECK: amp.matmul {{.*}} {amp.fp8 = "tensor"{{.*}} -> tensor<320x48xbf16>
// CHECK: arith.truncf {{.*}}xf8E5M2>

!x = tensor<320x64xf32>
!w = tensor<48x64xf32>
!y = tensor<320x48xf32>
amp.optimizer @opt sgd {lr = 0.1}
amp.state parameter @x trained_by @opt : !x
amp.state parameter @w trained_by @opt : !w
func.func @train() -> tensor<f32> {
  %x = amp.load @x : !x
  %h = math.tanh %x : !x
  %w = amp.load @w : !w
  %t = amp.transpose %w [1, 0] : !w -> tensor<64x48xf32>
  %y = amp.matmul %h, %t : !x, tensor<64x48xf32> -> !y
  %z = math.tanh %y : !y
  %loss = amp.reduce sum %z [0, 1] : !y -> tensor<f32>
  return %loss : tensor<f32>
}
