// RUN: amp-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<8xf32>) {
  // expected-error @below {{is named twice}}
  %y = amp.reverse %x [0, 0] : tensor<8xf32>
  return
}

// -----

func.func @f(%x: tensor<8xf32>) {
  // expected-error @below {{expected at least one dimension}}
  %y = amp.max_pool %x [] : tensor<8xf32> -> tensor<8xf32>
  return
}

// -----

func.func @f(%x: tensor<8xf32>) {
  // expected-error @below {{expected 1 numbers in}}
  %y = amp.max_pool %x [0] window [2, 2] : tensor<8xf32> -> tensor<7xf32>
  return
}

// -----

func.func @f(%x: tensor<8xf32>) {
  // expected-error @below {{but no window}}
  %y = amp.max_pool %x [0] strides [2] : tensor<8xf32> -> tensor<4xf32>
  return
}

// -----

func.func @f(%x: tensor<8xf32>) {
  // expected-error @below {{windows along dimension 0}}
  %y = amp.max_pool %x [0] window [2] : tensor<8xf32> -> tensor<5xf32>
  return
}

// -----

func.func @f(%x: tensor<8xf32>) {
  // expected-error @below {{holds nothing but padding}}
  %y = amp.max_pool %x [0] window [2] padding [2] : tensor<8xf32> -> tensor<11xf32>
  return
}

// -----

func.func @f(%x: tensor<8xf32>) {
  // expected-error @below {{expected a divisor other than zero}}
  %y = amp.avg_pool %x [0] window [2] {divisor = 0} : tensor<8xf32> -> tensor<7xf32>
  return
}

// -----

func.func @f(%x: tensor<8xf32>) {
  // expected-error @below {{expected a window}}
  %y = amp.unfold %x [0] : tensor<8xf32> -> tensor<8xf32>
  return
}

// -----

func.func @f(%x: tensor<8xf32>) {
  // expected-error @below {{expected whole windows of 3}}
  %y = amp.unfold %x [0] window [3] : tensor<8xf32> -> tensor<17xf32>
  return
}

// -----

func.func @f(%x: tensor<8xf32>) {
  // expected-error @below {{only linear and cubic sampling}}
  %y = amp.resize nearest %x [0] {align_corners} : tensor<8xf32> -> tensor<16xf32>
  return
}

// -----

func.func @f(%x: tensor<8xf32>) {
  // expected-error @below {{does not make}}
  %y = amp.resize linear %x [0] scales [3.0] : tensor<8xf32> -> tensor<16xf32>
  return
}

// -----

func.func @f(%x: tensor<8xf32>) {
  // expected-error @below {{expected less padding than the 8 positions}}
  %y = amp.reflect_pad %x [0] before [8] : tensor<8xf32> -> tensor<16xf32>
  return
}

// -----

func.func @f(%x: tensor<8xf32>) {
  // expected-error @below {{cannot keep 9 of 8 elements}}
  %y = amp.sort %x dim 0 : tensor<8xf32> -> tensor<9xf32>
  return
}

// -----

func.func @f(%x: tensor<8xi64>) {
  // expected-error @below {{expected f32 for logsumexp}}
  %y = amp.scan logsumexp %x dim 0 : tensor<8xi64>
  return
}

// -----

func.func @f(%x: tensor<8xf32>) {
  // expected-error @below {{cannot keep 0 of 8 elements}}
  %y = amp.sort_places %x dim 0 {kept = 0} : tensor<8xf32> -> tensor<8xi32>
  return
}

// -----

func.func @f(%x: tensor<8xi32>) {
  // expected-error @below {{expected a matrix}}
  %y = amp.sort_rows %x : tensor<8xi32> -> tensor<8xi32>
  return
}

// -----

func.func @f(%bounds: tensor<2x8xf32>, %x: tensor<3x5xf32>) {
  // expected-error @below {{expected values of shape [2, 5], found [3, 5]}}
  %y = amp.search_sorted %bounds, %x : tensor<2x8xf32>, tensor<3x5xf32> -> tensor<3x5xi64>
  return
}
