// RUN: amp-opt %s --amp-lower-sort --amp-simplify | FileCheck %s

// The values, their positions and the gradient's places share one call, whose rows are the columns here.
// CHECK-LABEL: func.func @train
// CHECK: amp.sort_rows %{{.*}} : tensor<4x100xi32> -> tensor<4x5xi32>
// CHECK-NOT: amp.sort
// CHECK: amp.gather %arg0
// CHECK-NOT: amp.sort
// CHECK: amp.scatter_combine min {{.*}} : tensor<400xi32>, tensor<20xi64>, tensor<20xi32>
// CHECK-NOT: amp.sort
func.func @train(%x: tensor<100x4xf32>) -> (tensor<5x4xf32>, tensor<5x4xi64>, tensor<100x4xi32>) {
  %top = amp.sort %x dim 0 {descending} : tensor<100x4xf32> -> tensor<5x4xf32>
  %order = amp.argsort %x dim 0 {descending} : tensor<100x4xf32> -> tensor<5x4xi64>
  %places = amp.sort_places %x dim 0 {descending, kept = 5} : tensor<100x4xf32> -> tensor<100x4xi32>
  return %top, %order, %places : tensor<5x4xf32>, tensor<5x4xi64>, tensor<100x4xi32>
}
