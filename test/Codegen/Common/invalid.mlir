// RUN: not amp-opt %s --amp-lower-to-vector=register-bits=100 2>&1 | FileCheck %s --check-prefix=BITS
// BITS: expected register-bits of 128, 256 or 512, but found 100

// RUN: not amp-opt %s --amp-lower-to-llvm 2>&1 | FileCheck %s --check-prefix=ORDER
// ORDER: expected kernels lowered by --amp-lower-to-vector

// RUN: amp-opt %s --amp-lower-to-vector --amp-lower-math --verify-diagnostics
amp.kernel @arc columns 1 (%x: memref<?xf32>, %y: memref<?xf32>) {
  %0 = amp.get %x[0] : memref<?xf32>
  // expected-error @below {{'math.atan' op is not supported in a kernel}}
  %1 = math.atan %0 : f32
  amp.put %1, %y[0] : memref<?xf32>
}
