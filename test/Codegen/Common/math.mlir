// RUN: amp-opt %s --amp-lower-to-vector=register-bits=512 --amp-lower-math | FileCheck %s

// The kernels themselves stay as they are.
// CHECK: amp.kernel @functions
// CHECK: math.exp

// CHECK-LABEL: func.func @functions
// CHECK-NOT: math.{{exp|log|tanh|erf|sin|cos|rsqrt|powf}}
// CHECK: vector.store
amp.kernel @functions columns 64 (%x: memref<?xf32>, %y: memref<?xf32>) {
  %0 = amp.get %x[col] : memref<?xf32>
  %1 = math.exp %0 : f32
  %2 = math.expm1 %1 : f32
  %3 = math.log %2 : f32
  %4 = math.log1p %3 : f32
  %5 = math.tanh %4 : f32
  %6 = math.erf %5 : f32
  %7 = math.sin %6 : f32
  %8 = math.cos %7 : f32
  %9 = math.rsqrt %8 : f32
  %10 = math.powf %9, %0 : f32
  amp.put %10, %y[col] : memref<?xf32>
}

// One polynomial and one exponential, with nothing for an erf near zero.
// CHECK-LABEL: func.func @one_plus_erf
// CHECK-NOT: math.{{erf|copysign}}
// CHECK: vector.store
amp.kernel @one_plus_erf columns 64 (%x: memref<?xf32>, %y: memref<?xf32>) {
  %one = arith.constant 1.0 : f32
  %0 = amp.get %x[col] : memref<?xf32>
  %1 = math.erf %0 : f32
  %2 = arith.addf %one, %1 : f32
  amp.put %2, %y[col] : memref<?xf32>
}

// CHECK-LABEL: func.func @cube
// CHECK: %[[X:.*]] = vector.load
// CHECK: %[[SQUARE:.*]] = arith.mulf %[[X]], %[[X]]
// CHECK: %[[CUBE:.*]] = arith.mulf %[[SQUARE]], %[[X]]
// CHECK: vector.store %[[CUBE]]
amp.kernel @cube columns 64 (%x: memref<?xf32>, %y: memref<?xf32>) {
  %three = arith.constant 3.0 : f32
  %0 = amp.get %x[col] : memref<?xf32>
  %1 = math.powf %0, %three : f32
  amp.put %1, %y[col] : memref<?xf32>
}

// CHECK-LABEL: func.func @divide
// CHECK: %[[A:.*]] = memref.load
// CHECK: %[[B:.*]] = memref.load
// CHECK: %[[ZERO:.*]] = arith.cmpi eq, %[[B]], %c0_i32
// CHECK: %[[MINUS_ONE:.*]] = arith.cmpi eq, %[[B]], %c-1_i32
// CHECK: %[[TRAPS:.*]] = arith.ori %[[ZERO]], %[[MINUS_ONE]]
// CHECK: %[[SAFE:.*]] = arith.select %[[TRAPS]], %c1_i32{{.*}}, %[[B]]
// CHECK: arith.divsi %[[A]], %[[SAFE]]
// CHECK-NOT: arith.floordivsi
// CHECK: %[[COUNT:.*]] = arith.minui %[[B]], %c31_i32
// CHECK: arith.shli %{{.*}}, %[[COUNT]]
amp.kernel @divide columns 1 (%x: memref<?xi32>, %y: memref<?xi32>) {
  %0 = amp.get %x[0] : memref<?xi32>
  %1 = amp.get %x[1] : memref<?xi32>
  %2 = arith.floordivsi %0, %1 : i32
  %3 = arith.shli %2, %1 : i32
  amp.put %3, %y[0] : memref<?xi32>
}
