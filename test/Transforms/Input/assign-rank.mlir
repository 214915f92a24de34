// RUN: amp-opt %s --amp-assign-rank="rank=1 alone=false" | FileCheck %s --check-prefix=SECOND
// RUN: amp-opt %s --amp-assign-rank | FileCheck %s --check-prefix=ALONE

// SECOND: amp.random stream 4294967299
// SECOND: amp.dropout {{.*}} stream 4294967300
// SECOND: amp.sum_ranks

// ALONE: amp.random stream 3 :
// ALONE: %[[OWN:.*]] = amp.dropout {{.*}} stream 4 :
// ALONE-NEXT: return %[[OWN]]
func.func @train() -> tensor<f32> {
  %u = amp.random stream 3 : tensor<f32>
  %own = amp.dropout %u rate 0.5 stream 4 : tensor<f32>
  %all = amp.sum_ranks %own : tensor<f32>
  return %all : tensor<f32>
}
