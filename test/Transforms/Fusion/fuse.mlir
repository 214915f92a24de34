// RUN: amp-opt %s --split-input-file --verify-diagnostics --amp-fuse | FileCheck %s

// CHECK: amp.kernel @[[KERNEL:elementwise_[0-9a-f]+]] columns 8
// CHECK-NEXT: amp.get %{{.*}}[row * 8 + col] : memref<?xbf16>
// CHECK-NEXT: arith.extf
// CHECK-NEXT: amp.get %{{.*}}[col] : memref<?xf32>
// CHECK-NEXT: arith.addf
// CHECK-NEXT: math.tanh
// CHECK-NEXT: amp.put %{{.*}}[row * 8 + col]
// CHECK-LABEL: @bias_activation
// CHECK-NEXT: amp.launch @[[KERNEL]] [6, 8]
// CHECK-NEXT: return
func.func @bias_activation(%x: tensor<2x3x8xbf16>, %bias: tensor<8xf32>) -> tensor<2x3x8xf32> {
  %0 = arith.extf %x : tensor<2x3x8xbf16> to tensor<2x3x8xf32>
  %1 = amp.broadcast %bias : tensor<8xf32> -> tensor<2x3x8xf32>
  %2 = arith.addf %0, %1 : tensor<2x3x8xf32>
  %3 = math.tanh %2 : tensor<2x3x8xf32>
  return %3 : tensor<2x3x8xf32>
}

// -----

// One flat kernel serves both lengths.
// CHECK: amp.kernel @[[KERNEL:elementwise_[0-9a-f]+]] (
// CHECK-NOT: amp.kernel
// CHECK: amp.launch @[[KERNEL]] [1, 6]
// CHECK: amp.launch @[[KERNEL]] [1, 1001]
func.func @lengths(%x: tensor<2x3xf32>, %y: tensor<1001xf32>) -> (tensor<2x3xf32>, tensor<1001xf32>) {
  %0 = math.exp %x : tensor<2x3xf32>
  %1 = math.exp %y : tensor<1001xf32>
  return %0, %1 : tensor<2x3xf32>, tensor<1001xf32>
}

// -----

// A library reads a transposed slice where it lies.
// CHECK-LABEL: @views_are_free
// CHECK-NEXT: %[[VIEW:.*]] = amp.strided %arg0 offset 4 strides [0, 1, 12] : tensor<1x6x12xf32> -> tensor<1x4x6xf32>
// CHECK-NEXT: amp.matmul %[[VIEW]], %arg0
// CHECK-NEXT: return
func.func @views_are_free(%x: tensor<1x6x12xf32>) -> tensor<1x4x12xf32> {
  %0 = amp.slice %x dim 2 from 4 : tensor<1x6x12xf32> -> tensor<1x6x4xf32>
  %1 = amp.transpose %0 [0, 2, 1] : tensor<1x6x4xf32> -> tensor<1x4x6xf32>
  %2 = amp.matmul %1, %x : tensor<1x4x6xf32>, tensor<1x6x12xf32> -> tensor<1x4x12xf32>
  return %2 : tensor<1x4x12xf32>
}

// -----

// A row's sum is not at hand in another row, so this takes two kernels.
// CHECK-LABEL: @sum_read_across_rows
// CHECK-NEXT: amp.launch @rows_
// CHECK-NEXT: amp.launch @elementwise_
func.func @sum_read_across_rows(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %0 = amp.reduce sum %x [1] : tensor<4x4xf32> -> tensor<4xf32>
  %1 = amp.broadcast %0 : tensor<4xf32> -> tensor<4x4xf32>
  %2 = arith.divf %x, %1 : tensor<4x4xf32>
  return %2 : tensor<4x4xf32>
}

// -----

// Indices are clamped, each piece of a concatenation is guarded, and a boolean
// is stored as a byte.
// CHECK: amp.state constant @"amp:constant0"
// CHECK: amp.kernel
// CHECK: amp.get %{{.*}}[col] if %{{.*}} : memref<?xi64>
// CHECK: arith.maxsi
// CHECK: %[[INDEX:.*]] = arith.minsi
// CHECK: amp.get %{{.*}}[s0](%[[INDEX]]) : memref<?xi8>
// CHECK: amp.get %{{.*}}[col - 3] if %{{.*}} : memref<?xi8>
func.func @guards(%x: tensor<5xi1>) -> tensor<8xi1> {
  %picks = arith.constant dense<[4, 0, 2]> : tensor<3xi64>
  %0 = amp.gather %x, %picks dim 0 : tensor<5xi1>, tensor<3xi64> -> tensor<3xi1>
  %1 = amp.concat %0, %x dim 0 : tensor<3xi1>, tensor<5xi1> -> tensor<8xi1>
  return %1 : tensor<8xi1>
}

// -----

// CHECK: amp.add_to %{{.*}}, %{{.*}}[col + s0 * 8](
// CHECK: amp.launch @scatter_{{.*}} [5, 8] (%arg1, %arg2) onto %arg0
func.func @scatter(%base: tensor<9x8xf32>, %i: tensor<5x8xi64>, %u: tensor<5x8xf32>) -> tensor<9x8xf32> {
  %0 = amp.scatter_add %base, %i, %u dim 0 : tensor<9x8xf32>, tensor<5x8xi64>, tensor<5x8xf32>
  return %0 : tensor<9x8xf32>
}

// -----

func.func @not_decomposed(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{amp.softmax is not legalized}}
  %0 = amp.softmax %x : tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

// Within a piece, indices are simplified for just its columns. Here that keeps
// the read contiguous, and in range with no guard.
// CHECK: amp.kernel @{{.*}} columns 16
// CHECK: amp.get %{{.*}}[row * 16 + col] : memref<?xf32>
// CHECK: amp.get %{{.*}}[row] : memref<?xf32>
func.func @padded(%x: tensor<4x16xf32>, %y: tensor<4x1xf32>) -> tensor<4x16xf32> {
  %zeros = arith.constant dense<0.0> : tensor<4x3xf32>
  %0 = amp.slice %x dim 1 from 0 : tensor<4x16xf32> -> tensor<4x13xf32>
  %1 = amp.broadcast %y : tensor<4x1xf32> -> tensor<4x13xf32>
  %2 = arith.subf %0, %1 : tensor<4x13xf32>
  %3 = amp.concat %2, %zeros dim 1 : tensor<4x13xf32>, tensor<4x3xf32> -> tensor<4x16xf32>
  return %3 : tensor<4x16xf32>
}

// -----

// Each shuffle doubles the index expression, so a long chain is cut.
// CHECK-LABEL: @shuffles
// CHECK-COUNT-2: amp.launch
// CHECK-NEXT: return
func.func @shuffles(%x: tensor<4x3xf32>) -> tensor<4x3xf32> {
  %r0 = amp.reshape %x : tensor<4x3xf32> -> tensor<3x4xf32>
  %t0 = amp.transpose %r0 [1, 0] : tensor<3x4xf32> -> tensor<4x3xf32>
  %r1 = amp.reshape %t0 : tensor<4x3xf32> -> tensor<3x4xf32>
  %t1 = amp.transpose %r1 [1, 0] : tensor<3x4xf32> -> tensor<4x3xf32>
  %r2 = amp.reshape %t1 : tensor<4x3xf32> -> tensor<3x4xf32>
  %t2 = amp.transpose %r2 [1, 0] : tensor<3x4xf32> -> tensor<4x3xf32>
  %r3 = amp.reshape %t2 : tensor<4x3xf32> -> tensor<3x4xf32>
  %t3 = amp.transpose %r3 [1, 0] : tensor<3x4xf32> -> tensor<4x3xf32>
  %r4 = amp.reshape %t3 : tensor<4x3xf32> -> tensor<3x4xf32>
  %t4 = amp.transpose %r4 [1, 0] : tensor<3x4xf32> -> tensor<4x3xf32>
  %r5 = amp.reshape %t4 : tensor<4x3xf32> -> tensor<3x4xf32>
  %t5 = amp.transpose %r5 [1, 0] : tensor<3x4xf32> -> tensor<4x3xf32>
  %r6 = amp.reshape %t5 : tensor<4x3xf32> -> tensor<3x4xf32>
  %t6 = amp.transpose %r6 [1, 0] : tensor<3x4xf32> -> tensor<4x3xf32>
  return %t6 : tensor<4x3xf32>
}

// -----

// The mask outlives a call, and its source need not.
// CHECK-LABEL: @mask_replaces_source
// CHECK-NEXT: %[[FORWARD:.*]]:2 = amp.launch {{.*}} -> (tensor<1x8x8xi1>, tensor<1x8x8xf32>)
// CHECK-NEXT: %[[PRODUCT:.*]] = amp.matmul
// CHECK-NEXT: amp.launch {{.*}} (%[[FORWARD]]#0, %[[PRODUCT]])
!t = tensor<1x8x8xf32>
func.func @mask_replaces_source(%x: !t) -> !t {
  %zero = arith.constant dense<0.0> : !t
  %mask = arith.cmpf ole, %x, %zero : !t
  %y = arith.select %mask, %zero, %x : tensor<1x8x8xi1>, !t
  %g = amp.matmul %y, %y : !t, !t -> !t
  %dx = arith.select %mask, %zero, %g : tensor<1x8x8xi1>, !t
  return %dx : !t
}

// -----

// CHECK-LABEL: @source_is_needed_anyway
// CHECK-NOT: xi1>
// CHECK: return
!t = tensor<1x8x8xf32>
func.func @source_is_needed_anyway(%x: !t, %bias: tensor<8xf32>) -> !t {
  %zero = arith.constant dense<0.0> : !t
  %shift = amp.broadcast %bias : tensor<8xf32> -> !t
  %sum = arith.addf %x, %shift : !t
  %mask = arith.cmpf ole, %sum, %zero : !t
  %y = arith.select %mask, %zero, %sum : tensor<1x8x8xi1>, !t
  %g = amp.matmul %y, %y : !t, !t -> !t
  %dx = arith.select %mask, %zero, %g : tensor<1x8x8xi1>, !t
  %product = arith.mulf %dx, %x : !t
  return %product : !t
}
