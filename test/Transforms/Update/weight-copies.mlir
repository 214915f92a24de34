// RUN: amp-opt %s --amp-pipeline="weight-copies=false stop-after=amp-expand-optimizer" \
// RUN:   | FileCheck %s --check-prefix=O2 --implicit-check-not=:half --implicit-check-not=amp:refresh
// RUN: amp-opt %s --amp-pipeline="weight-copies=false opt-level=O3 stop-after=amp-expand-optimizer" \
// RUN:   | FileCheck %s --check-prefix=O3 --implicit-check-not=:half --implicit-check-not=amp:refresh
// RUN: amp-opt %s --amp-pipeline="weight-copies=false target=sm_80 stop-after=amp-plan-memory" \
// RUN:   | FileCheck %s --check-prefix=CUDA
// RUN: amp-opt %s --amp-pipeline="weight-copies=false stop-after=amp-plan-memory" \
// RUN:   | FileCheck %s --check-prefix=CPU --implicit-check-not="-> tensor<1024x1024xbf16>"

// The three products that read a weight narrow it themselves.
// CPU-COUNT-3: amp.strided {{.*}} : tensor<1024x1024xf32> -> tensor<1x1024x1024xbf16>

// O2: %[[W:.*]] = amp.load @first
// O2-NEXT: arith.truncf %[[W]]

// The step reads the rounded weight, and a skip keeps the f32 bits.
// O3: %[[BIAS:.*]] = amp.load @bias
// O3-NEXT: %[[ROUNDED:.*]] = arith.truncf %[[BIAS]]
// O3-NEXT: arith.extf %[[ROUNDED]]
// O3: amp.publish
// O3: amp.load @bias
// O3: amp.random stream -
// O3: %[[OLD:.*]] = amp.load @bias
// O3: %[[KEPT:.*]] = arith.select %{{.*}}, %{{.*}}, %[[OLD]]
// O3-NEXT: amp.store @bias, %[[KEPT]]

// One batch narrows both weights, and neither is narrowed again.
// CUDA-LABEL: func.func @train
// CUDA: amp.launch {{.*}}amp.batch = {{.*}} -> tensor<1024x1024xbf16>
// CUDA-NEXT: amp.launch {{.*}}) {amp.buffer_assignment = {{.*}} -> tensor<1024x1024xbf16>
// CUDA: amp.matmul
// CUDA-NOT: : (tensor<1024x1024xf32>) -> tensor<1024x1024xbf16>

!w = tensor<1024x1024xf32>
!x = tensor<2x1024xf32>
amp.optimizer @sgd sgd {lr = 0.1}
amp.state parameter @first trained_by @sgd : !w
amp.state parameter @second trained_by @sgd : !w
amp.state parameter @bias trained_by @sgd : !x
func.func @train(%x: !x) -> tensor<f32> {
  %first = amp.load @first : !w
  %0 = amp.matmul %x, %first : !x, !w -> !x
  %second = amp.load @second : !w
  %1 = amp.matmul %0, %second : !x, !w -> !x
  %bias = amp.load @bias : !x
  %2 = arith.addf %1, %bias : !x
  %loss = amp.reduce sum %2 [0, 1] : !x -> tensor<f32>
  return %loss : tensor<f32>
}
