// RUN: amp-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<1x8x4xf32>, %w: tensor<6x4xf32>) {
  // expected-error @below {{expected three tensors of one rank}}
  %y = amp.convolution direct %x, %w strides [1] dilations [1] padding [0] [0] : tensor<1x8x4xf32>, tensor<6x4xf32> -> tensor<1x6x6xf32>
  return
}

// -----

func.func @f(%x: tensor<1x8x4xf32>, %w: tensor<6x3x4xf32>) {
  // expected-error @below {{expected 1 strides from 1}}
  %y = amp.convolution direct %x, %w strides [0] dilations [1] padding [0] [0] : tensor<1x8x4xf32>, tensor<6x3x4xf32> -> tensor<1x6x6xf32>
  return
}

// -----

func.func @f(%x: tensor<1x8x4xf32>, %w: tensor<6x3x4xf32>) {
  // expected-error @below {{4 groups do not divide 4 channels and 6 filters}}
  %y = amp.convolution direct %x, %w strides [1] dilations [1] padding [0] [0] {groups = 4} : tensor<1x8x4xf32>, tensor<6x3x4xf32> -> tensor<1x6x6xf32>
  return
}

// -----

func.func @f(%x: tensor<1x8x4xf32>, %w: tensor<6x3x2xf32>) {
  // expected-error @below {{expected a weight}}
  %y = amp.convolution direct %x, %w strides [1] dilations [1] padding [0] [0] : tensor<1x8x4xf32>, tensor<6x3x2xf32> -> tensor<1x6x6xf32>
  return
}

// -----

func.func @f(%x: tensor<1x8x4xf32>, %w: tensor<6x9x4xf32>) {
  // expected-error @below {{does not fit in 8 padded positions}}
  %y = amp.convolution direct %x, %w strides [1] dilations [1] padding [0] [0] : tensor<1x8x4xf32>, tensor<6x9x4xf32> -> tensor<1x6x6xf32>
  return
}

// -----

func.func @f(%x: tensor<1x8x4xf32>, %w: tensor<6x3x4xf32>) {
  // expected-error @below {{expected an output}}
  %y = amp.convolution direct %x, %w strides [1] dilations [1] padding [0] [0] : tensor<1x8x4xf32>, tensor<6x3x4xf32> -> tensor<1x8x6xf32>
  return
}

// -----

func.func @f(%x: tensor<1x8x4xf32>, %w: tensor<6x3x4xf32>) {
  // expected-error @below {{expected a result of f32 or}}
  %y = amp.convolution direct %x, %w strides [1] dilations [1] padding [0] [0] : tensor<1x8x4xf32>, tensor<6x3x4xf32> -> tensor<1x6x6xf16>
  return
}

// -----

func.func @f(%x: tensor<8xf32>) {
  // expected-error @below {{expected distinct dimensions below 1}}
  %y = amp.mean %x [0, 0] : tensor<8xf32> -> tensor<1xf32>
  return
}

// -----

func.func @f(%x: tensor<2x8xf32>, %s: tensor<8xf32>) {
  // expected-error @below {{expected a scale that has the rank}}
  %y = amp.normalize %x, %s, %s [0] eps 1.0e-5 : tensor<2x8xf32>, tensor<8xf32>
  return
}
