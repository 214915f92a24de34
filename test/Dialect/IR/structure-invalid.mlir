// RUN: amp-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{expected a result of 6 elements, found 5}}
  %0 = amp.reshape %x : tensor<2x3xf32> -> tensor<5xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{expected a permutation of 2 dimensions, found [1, 1]}}
  %0 = amp.transpose %x [1, 1] : tensor<2x3xf32> -> tensor<3x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{expected a result of shape [3, 2], found [2, 3]}}
  %0 = amp.transpose %x [1, 0] : tensor<2x3xf32> -> tensor<2x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{cannot broadcast [2, 3] to [4, 3]}}
  %0 = amp.broadcast %x : tensor<2x3xf32> -> tensor<4x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{cannot broadcast [2, 3] to [3]}}
  %0 = amp.broadcast %x : tensor<2x3xf32> -> tensor<3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{dimension 2 is out of range}}
  %0 = amp.slice %x dim 2 from 0 : tensor<2x3xf32> -> tensor<2x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{expected a result of shape [2, 2], found [1, 2]}}
  %0 = amp.slice %x dim 1 from 0 : tensor<2x3xf32> -> tensor<1x2xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{2 positions from 2 do not fit in 3}}
  %0 = amp.slice %x dim 1 from 2 : tensor<2x3xf32> -> tensor<2x2xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{expected a piece of shape [2, 4], found [2, 3]}}
  %0 = amp.concat %x dim 0 : tensor<2x3xf32> -> tensor<2x4xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{expected a result of shape [2, 3], found [4, 3]}}
  %0 = amp.concat %x dim 0 : tensor<2x3xf32> -> tensor<4x3xf32>
  return
}

// -----

func.func @f() {
  // expected-error @below {{dimension -1 is out of range}}
  %0 = amp.iota dim -1 : tensor<4xi64>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>, %i: tensor<5x2xi64>) {
  // expected-error @below {{expected indices of shape [5, 3], found [5, 2]}}
  %0 = amp.gather %x, %i dim 0 : tensor<2x3xf32>, tensor<5x2xi64> -> tensor<5x2xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>, %i: tensor<5xi64>, %u: tensor<5xf32>) {
  // expected-error @below {{expected indices of shape [5, 3], found [5]}}
  %0 = amp.scatter_add %x, %i, %u dim 0 : tensor<2x3xf32>, tensor<5xi64>, tensor<5xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{expected ascending dimensions, found [1, 0]}}
  %0 = amp.reduce sum %x [1, 0] : tensor<2x3xf32> -> tensor<f32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{dimension 2 is out of range}}
  %0 = amp.reduce sum %x [2] : tensor<2x3xf32> -> tensor<2xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{expected a result of shape [2], found [3]}}
  %0 = amp.reduce sum %x [1] : tensor<2x3xf32> -> tensor<3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{expected a result of shape [1, 3], found [2, 3]}}
  %0 = amp.block_sum %x rows 2 : tensor<2x3xf32> -> tensor<2x3xf32>
  return
}

// -----

func.func @f(%x: tensor<3xf32>) {
  // expected-error @below {{expected a matrix}}
  %0 = amp.block_sum %x rows 2 : tensor<3xf32> -> tensor<2xf32>
  return
}

// -----

func.func @f(%x: tensor<2x8xf32>, %i: tensor<3x5xi64>, %u: tensor<3x5xf32>) {
  // expected-error @below {{expected indices of shape [3, 8], found [3, 5]}}
  %y = amp.scatter_reduce max %x, %i, %u dim 0 : tensor<2x8xf32>, tensor<3x5xi64>, tensor<3x5xf32>
  return
}
