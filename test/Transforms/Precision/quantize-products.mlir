// DEFINE: %{before} = amp-opt %s --amp-choose-precision
// DEFINE: %{after} = --amp-assign-precision --amp-differentiate --amp-quantize-products
// RUN: %{before} --amp-choose-fp8="size=16" %{after} | FileCheck %s --implicit-check-not=amp.matmul
// RUN: %{before} --amp-choose-fp8="size=16 row-scales=#0" %{after} \
// RUN:   | FileCheck %s --check-prefix=ROWS --implicit-check-not=times
// RUN: %{before} --amp-choose-fp8="size=16 no-fp8=#0" %{after} \
// RUN:   | FileCheck %s --check-prefix=OFF --implicit-check-not=xf8E
// RUN: amp-opt %s --amp-pipeline="target=sm_89 fp8=true fp8-size=16 stop-after=amp-fuse" \
// RUN:   | FileCheck %s --check-prefix=FUSED
// RUN: amp-opt %s --amp-pipeline="target=sm_89 fp8=true fp8-size=16" | amp-translate --to-ptx \
// RUN:   | FileCheck %s --check-prefix=PTX

// Each operand is rounded once, by rows. The result's reader applies their scales.
// CHECK: amp.reduce max {{.*}} -> tensor<32xf32>
// CHECK: %[[X_SCALES:.*]] = arith.select {{.*}} {amp.stored}
// CHECK: %[[X:.*]] = arith.truncf {{.*}} to tensor<32x64xf8E4M3FN>
// CHECK: %[[W:.*]] = arith.truncf {{.*}} to tensor<48x64xf8E4M3FN>
// CHECK: amp.scaled_matmul %[[X]], %[[W]] : {{.*}} -> tensor<32x48xbf16>
// CHECK: amp.broadcast %[[X_SCALES]]

// The backward pass reads only those 8 bits, and the weight's gradient is f32 and lies as the weight does.
// CHECK: amp.seed
// CHECK: %[[X_SCALE:.*]] = amp.reduce max %[[X_SCALES]] [0, 1]
// CHECK: arith.extf %[[X]]
// CHECK: %[[XT:.*]] = amp.transpose {{.*}} -> tensor<64x32xf8E4M3FN>
// CHECK: %[[G:.*]] = arith.truncf {{.*}} to tensor<32x48xf8E5M2>
// CHECK: %[[GT:.*]] = amp.transpose {{.*}} -> tensor<48x32xf8E5M2>
// CHECK: %[[DW:.*]] = amp.scaled_matmul %[[GT]] times %{{.*}}, %[[XT]] times %[[X_SCALE]] {{.*}} -> tensor<48x64xf32>
// CHECK: arith.extf %[[W]]
// CHECK: amp.scaled_matmul %[[G]], %{{.*}} times
// CHECK: amp.update [@w, @x] with %[[DW]],

// The activation's transposed copy is made in the forward pass.
// ROWS: arith.truncf {{.*}} to tensor<64x32xf8E4M3FN>
// ROWS: amp.seed
// ROWS-COUNT-2: amp.scaled_matmul

// OFF-COUNT-3: amp.matmul

// One kernel makes the activation, finds its rows' maxima and writes its 8 bits.
// FUSED: math.tanh
// FUSED-NOT: amp.kernel
// FUSED: arith.truncf {{.*}} to f8E4M3FN

// PTX: .target sm_89
// PTX-DAG: cvt.rn.satfinite.e4m3x2.f32
// PTX-DAG: cvt.rn.satfinite.e5m2x2.f32
// PTX-DAG: cvt.rn.f16x2.e4m3x2

!x = tensor<32x64xf32>
!w = tensor<48x64xf32>
!y = tensor<32x48xf32>
amp.optimizer @opt sgd {lr = 0.1}
amp.state parameter @x trained_by @opt : !x
amp.state parameter @w trained_by @opt : !w
func.func @train(%input: !x) -> tensor<f32> {
  %x = amp.load @x : !x
  %sum = arith.addf %x, %input : !x
  %h = math.tanh %sum : !x
  %w = amp.load @w : !w
  %t = amp.transpose %w [1, 0] : !w -> tensor<64x48xf32>
  %y = amp.matmul %h, %t : !x, tensor<64x48xf32> -> !y
  %z = math.tanh %y : !y
  %loss = amp.reduce sum %z [0, 1] : !y -> tensor<f32>
  return %loss : tensor<f32>
}
