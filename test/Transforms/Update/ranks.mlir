// RUN: amp-opt %s --amp-pipeline="opt-level=O0 ranks=2 bucket-bytes=256" | FileCheck %s
// RUN: amp-opt %s --amp-pipeline="opt-level=O0 ranks=2 stop-after=amp-expand-optimizer" | FileCheck %s --check-prefix=ONE
// RUN: amp-opt %s --amp-pipeline="dtype=f16 ranks=2 stop-after=amp-insert-loss-scaling" | FileCheck %s --check-prefix=BOOST
// RUN: amp-opt %s --amp-pipeline="ranks=2 probes=matrix" | FileCheck %s --check-prefix=REPLAY
// RUN: not amp-opt %s --amp-pipeline="ranks=2 rank=2" 2>&1 | FileCheck %s --check-prefix=RANK
// RUN: echo 'func.func @forward() { return }' | not amp-opt --amp-pipeline="ranks=2" 2>&1 | FileCheck %s --check-prefix=REGION

// The last layer's gradient is computed in its bucket, which is summed while
// the first layer's is computed.
// CHECK-LABEL: func.func @train
// CHECK: amp.finish_sum
// CHECK: amp.finish_sum
// CHECK: %[[SECOND:[0-9]+]] = amp.start_sum {{.*}} {amp.buffer_assignment = [[PLACE:\[[0-9]+\]]]}
// CHECK: amp.matmul
// CHECK: amp.matmul {{.*}} {amp.buffer_assignment = [[FIRST:\[[0-9]+\]]]}
// CHECK-NEXT: amp.strided
// CHECK-NEXT: amp.start_sum {{.*}} {amp.buffer_assignment = [[FIRST]]}
// CHECK: amp.finish_sum %[[SECOND]] {amp.buffer_assignment = [[PLACE]]}
// CHECK-NOT: amp.store
// CHECK: amp.publish {{.*}}another rank's batch

// ONE: amp.start_sum {{.*}} : tensor<8x8xf32>, tensor<8x8xf32>, tensor<4xf32>

// A boost is each rank's own, so the backward sum is taken without it.
// BOOST: %[[PLAIN:.*]] = arith.divf
// BOOST-NEXT: amp.sum_ranks %[[PLAIN]]

// REPLAY-NOT: amp.start_sum
// RANK: expected rank to be from 0 to below ranks, found rank=2 ranks=2
// REGION: the option ranks needs a whole step

!t = tensor<8x8xf32>
amp.optimizer @sgd sgd {lr = 0.1}
amp.state parameter @first trained_by @sgd : !t
amp.state parameter @second trained_by @sgd : !t
func.func @train(%x: !t) -> tensor<f32> {
  %first = amp.load @first : !t
  %0 = amp.matmul %x, %first : !t, !t -> !t
  %second = amp.load @second : !t
  %1 = amp.matmul %0, %second : !t, !t -> !t
  %2 = amp.sum_ranks %1 : !t
  %3 = arith.mulf %2, %1 : !t
  %4 = amp.reduce sum %3 [0, 1] : !t -> tensor<f32>
  %tiny = arith.constant dense<1.0e-6> : tensor<f32>
  %loss = arith.mulf %4, %tiny : tensor<f32>
  return %loss : tensor<f32>
}
