// RUN: amp-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{expected buffers and then i64 scalars, found 'f32'}}
amp.kernel @k (%x: f32) {}

// -----

amp.kernel @k (%b: memref<?xf32>) {
  %v = amp.get %b[col] : memref<?xf32>
  // expected-error @below {{needs a kernel with a fixed number of columns}}
  %s = amp.row_reduce sum %v : f32
}

// -----

amp.kernel @k (%b: memref<?xf32>) {
  %v = amp.get %b[col] : memref<?xf32>
  amp.put %v, %b[col] : memref<?xf32>
  // expected-error @below {{must come before the kernel's writes}}
  %w = amp.get %b[0] : memref<?xf32>
}

// -----

amp.kernel @k (%b: memref<?xf32>) {
  // expected-error @below {{no operand is given for s0}}
  %v = amp.get %b[s0] : memref<?xf32>
}

// -----

amp.kernel @k (%b: memref<?xf32>) {
  // expected-error @below {{expected one index of the row, the column and 0 symbols}}
  %p = "amp.position"() <{index = affine_map<(d0) -> (d0)>}> : () -> i64
}

// -----

func.func @f() {
  // expected-error @below {{no amp.kernel is named @k}}
  %0 = amp.launch @k [1, 4] () : () -> tensor<4xf32>
  return
}

// -----

amp.kernel @k columns 4 (%b: memref<?xf32>) {}
func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{expected 1 inputs and results in all, found 2}}
  %0 = amp.launch @k [1, 4] (%x) : (tensor<2x3xf32>) -> tensor<4xf32>
  return
}

// -----

amp.kernel @k columns 4 (%b: memref<?xf32>) {}
func.func @f() {
  // expected-error @below {{expected the kernel's 4 columns, found 5}}
  %0 = amp.launch @k [1, 5] () : () -> tensor<5xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{expected a stride for each dimension of the result}}
  %0 = amp.strided %x offset 0 strides [1] : tensor<2x3xf32> -> tensor<2x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) -> tensor<2x3xf16> {
  // expected-error @below {{only a matmul's right operand may narrow f32}}
  %0 = amp.strided %x offset 0 strides [3, 1] : tensor<2x3xf32> -> tensor<2x3xf16>
  return %0 : tensor<2x3xf16>
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{reaches element 6 of a source of 6}}
  %0 = amp.strided %x offset 1 strides [3, 1] : tensor<2x3xf32> -> tensor<2x3xf32>
  return
}

// -----

amp.kernel @k () {
  // expected-error @below {{floordiv and mod by positive constants}}
  %p = amp.position [col ceildiv 2]
}
