// RUN: amp-opt %s --split-input-file --amp-pipeline="target=sm_90 stop-after=amp-fuse" | FileCheck %s

// The gradient joins the loss's kernel, though its rows are padded for cuBLASLt.
// CHECK: amp.kernel @rows_{{.*}} columns 10006
// CHECK: amp.put {{.*}}[row * 10008 + col] : memref<?xbf16>
// CHECK: amp.put {{.*}}[row * 10008 + 10006] : memref<?xbf16>
// CHECK: amp.put {{.*}}[row * 10008 + 10007] : memref<?xbf16>
// CHECK: amp.launch @rows_{{.*}} [64, 10006] {{.*}} -> ({{.*}}tensor<64x10008xbf16>)
// CHECK-NOT: amp.launch {{.*}} [64, 1000{{.}}]

!logits = tensor<64x10006xf32>
amp.optimizer @opt sgd {lr = 1.0e-3}
amp.state parameter @head trained_by @opt : tensor<32x10006xf32>

func.func @train(%x: tensor<64x32xf32>, %labels: tensor<64xi64>) -> tensor<f32> {
  %head = amp.load @head : tensor<32x10006xf32>
  %0 = amp.matmul %x, %head : tensor<64x32xf32>, tensor<32x10006xf32> -> !logits
  %1 = amp.cross_entropy %0, %labels : !logits, tensor<64xi64> -> tensor<64xf32>
  %loss = amp.reduce sum %1 [0] : tensor<64xf32> -> tensor<f32>
  return %loss : tensor<f32>
}

// -----

// A bias's sums do not fit a long row's kernel. Theirs writes the gradient.
// CHECK-LABEL: amp.state parameter @bias
// CHECK: amp.launch @rows_{{.*}} [64, 10006] {{.*}} -> (tensor<64xf32>, tensor<64xf32>, tensor<64xf32>)
// CHECK-NOT: amp.launch {{.*}} [64, 1000{{.}}]
// CHECK: amp.launch @columns_{{.*}} [64, 10006] {{.*}} -> (tensor<2x10006xf32>, tensor<64x10008xbf16>)
// CHECK-NOT: amp.launch {{.*}} [64, 1000{{.}}]

!logits = tensor<64x10006xf32>
amp.optimizer @opt sgd {lr = 1.0e-3}
amp.state parameter @head trained_by @opt : tensor<32x10006xf32>
amp.state parameter @bias trained_by @opt : tensor<10006xf32>

func.func @train(%x: tensor<64x32xf32>, %labels: tensor<64xi64>) -> tensor<f32> {
  %head = amp.load @head : tensor<32x10006xf32>
  %bias = amp.load @bias : tensor<10006xf32>
  %0 = amp.matmul %x, %head : tensor<64x32xf32>, tensor<32x10006xf32> -> !logits
  %1 = amp.broadcast %bias : tensor<10006xf32> -> !logits
  %2 = arith.addf %0, %1 : !logits
  %3 = amp.cross_entropy %2, %labels : !logits, tensor<64xi64> -> tensor<64xf32>
  %loss = amp.reduce sum %3 [0] : tensor<64xf32> -> tensor<f32>
  return %loss : tensor<f32>
}
