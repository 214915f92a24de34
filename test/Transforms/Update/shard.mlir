// RUN: amp-opt %s --amp-pipeline="opt-level=O0 ranks=4 rank=3 shard=true unsharded=mixing stop-after=amp-expand-optimizer" | FileCheck %s
// RUN: amp-opt %s --amp-pipeline="ranks=4 shard=true unsharded=mixing bucket-bytes=64 target=sm_90" | FileCheck %s --check-prefix=PLAN
// RUN: not amp-opt %s --amp-pipeline="ranks=4 shard=true" 2>&1 | FileCheck %s --check-prefix=MIXING

// The last rank has 2 of 11 rows. Four ranks cannot each have a part of 5 rows,
// so those are cut by columns.
// CHECK: amp.shard = "rank 3 of 4"
// CHECK-DAG: amp.state moment @"first:exp_avg" : tensor<2x5xf32>
// CHECK-DAG: amp.state moment @"second:exp_avg" : tensor<5x2xf32>
// CHECK-DAG: amp.state moment @"third:velocity" : tensor<8x8xf32>
// CHECK: func.func @train
// CHECK: amp.start_exchange reduce_scatter {{.*}} -> (tensor<{{15|10}}xf32>, tensor<{{15|10}}xf32>)
// CHECK: amp.publish
// CHECK: amp.start_exchange all_gather
// CHECK: amp.finish_exchange
// CHECK-DAG: amp.store @first, {{.*}} : tensor<11x5xf32>
// CHECK-DAG: amp.store @"first:exp_avg", {{.*}} : tensor<2x5xf32>

// A bucket travels while the next gradient is computed.
// PLAN-LABEL: func.func @train
// PLAN: amp.start_exchange reduce_scatter
// PLAN: amp.matmul
// PLAN: amp.finish_exchange
// PLAN: amp.start_exchange reduce_scatter
// PLAN: amp.start_exchange all_gather

// MIXING: ranks cannot split the state of @mixing, since amp.matmul is not elementwise

amp.optimizer @adam adam {lr = 0.1}
amp.optimizer @mixing custom rule @mix
amp.state parameter @first trained_by @adam : tensor<11x5xf32>
amp.state parameter @second trained_by @adam : tensor<5x8xf32>
amp.state parameter @third trained_by @mixing : tensor<8x8xf32>
amp.state moment @"third:velocity" : tensor<8x8xf32>

func.func @train(%x: tensor<3x11xf32>) -> tensor<f32> {
  %first = amp.load @first : tensor<11x5xf32>
  %0 = amp.matmul %x, %first : tensor<3x11xf32>, tensor<11x5xf32> -> tensor<3x5xf32>
  %second = amp.load @second : tensor<5x8xf32>
  %1 = amp.matmul %0, %second : tensor<3x5xf32>, tensor<5x8xf32> -> tensor<3x8xf32>
  %third = amp.load @third : tensor<8x8xf32>
  %2 = amp.matmul %1, %third : tensor<3x8xf32>, tensor<8x8xf32> -> tensor<3x8xf32>
  %loss = amp.reduce sum %2 [0, 1] : tensor<3x8xf32> -> tensor<f32>
  return %loss : tensor<f32>
}

func.func private @mix(%g: tensor<8x8xf32> {amp.gradient_of = @third}) {
  %velocity = amp.matmul %g, %g : tensor<8x8xf32>, tensor<8x8xf32> -> tensor<8x8xf32>
  amp.store @"third:velocity", %velocity : tensor<8x8xf32>
  %w = amp.load @third : tensor<8x8xf32>
  %next = arith.subf %w, %velocity : tensor<8x8xf32>
  amp.store @third, %next : tensor<8x8xf32>
  return
}
