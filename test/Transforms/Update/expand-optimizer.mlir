// RUN: amp-opt %s --amp-expand-optimizer --amp-simplify | FileCheck %s
// RUN: amp-opt %inputs/linear.mlir --amp-pipeline="stop-after=amp-expand-optimizer" | FileCheck %s --check-prefix=O2 --implicit-check-not=unused:
// RUN: amp-opt %inputs/linear.mlir --amp-pipeline="opt-level=O1 stop-after=amp-expand-optimizer" | FileCheck %s --check-prefix=O1 --implicit-check-not=:half
// RUN: amp-opt %inputs/linear.mlir --amp-pipeline="opt-level=O3 stop-after=amp-expand-optimizer" | FileCheck %s --check-prefix=O3
// RUN: amp-opt %s --amp-expand-optimizer="stage-buffers=false" | FileCheck %s --check-prefix=UNSTAGED --implicit-check-not=:staged

// UNSTAGED: %[[KEPT:.*]] = arith.select %{{.*}}, %arg0,
// UNSTAGED-NEXT: amp.store @last, %[[KEPT]]
// UNSTAGED-LABEL: func.func @"amp:accumulate"
// UNSTAGED: amp.publish
// UNSTAGED: %[[HEALTHY:.*]] = arith.select %{{.*}}, %arg0,
// UNSTAGED-NEXT: amp.store @last, %[[HEALTHY]]

// O2: amp.state hyperparameter @"opt:lr" : tensor<f32> = dense<1.000000e-03>
// O2: amp.state cache @"w:half" : tensor<4x8xbf16>
// O2: amp.state moment @"w:exp_avg" : tensor<4x8xf32>
// O2: func.func @train
// O2: amp.publish %{{.*}} faults ["model.py:7: a class label is outside [0, 8)"]
// O2: %[[SEEN:.*]] = arith.select %[[APPLIED:[0-9]+]],
// O2-NEXT: amp.store @seen, %[[SEEN]]
// O2: amp.store @w, %[[KEPT:[0-9]+]]
// O2-NEXT: %[[NARROW:.*]] = arith.truncf %[[KEPT]]
// O2-NEXT: amp.store @"w:half", %[[NARROW]]
// O2-NOT: amp.store @"frozen:half"
// O2: func.func @"amp:refresh"()
// O2: amp.store @"w:half"
// O2: amp.store @"frozen:half"

// O1: %[[W:.*]] = amp.load @w
// O1-NEXT: arith.truncf %[[W]]

// O3: amp.random stream -
// O3: %[[KEPT:.*]] = arith.select {{.*}} tensor<4x8xbf16>
// O3-NEXT: amp.store @"w:half", %[[KEPT]]

amp.optimizer @opt sgd {lr = 0.1}
amp.state parameter @w trained_by @opt : tensor<4xf32>
amp.state buffer @last : tensor<4xf32>
amp.training {accumulate = 4, max_grad_norm = 2.0}

// CHECK-LABEL: func.func @train
// CHECK-DAG: %[[QUARTER:.*]] = arith.constant dense<2.500000e-01>
// CHECK-DAG: %[[W:.*]] = amp.load @w
// CHECK-DAG: %[[EARLIER:.*]] = amp.load @"w:accumulated"
// CHECK-DAG: %[[SUM:.*]] = arith.addf %[[EARLIER]], %arg0
// CHECK-DAG: %[[MEAN:.*]] = arith.mulf %[[SUM]], %[[QUARTER]]
// CHECK-DAG: arith.mulf %[[MEAN]], %[[MEAN]]
// CHECK-DAG: %[[CLIP:.*]] = arith.minimumf
// CHECK-DAG: amp.store @last,
// CHECK-DAG: %[[KEPT:.*]] = arith.select %{{.*}}, %{{.*}}, %[[W]]
// CHECK-DAG: amp.store @w, %[[KEPT]]

// A micro-batch stages its buffer, and writes no weight.
// CHECK-LABEL: func.func @"amp:accumulate"
// CHECK-NOT: amp.store @{{w|last}},
// CHECK: amp.store @"last:staged", %arg0
// CHECK: amp.store @"w:accumulated"
// CHECK: amp.store @"amp:window"
// CHECK: amp.store @"amp:spoiled"
// CHECK-NOT: amp.store @{{w|last}},
func.func @train(%g: tensor<4xf32>, %loss: tensor<f32>) -> tensor<f32> {
  amp.store @last, %g : tensor<4xf32>
  %seed = amp.seed
  %applied, %overflowed = amp.update [@w] with %g loss %loss scale %seed : tensor<4xf32>
  return %loss : tensor<f32>
}
