// RUN: amp-opt %s --amp-lower-attention=target=sm_90 | FileCheck %s --check-prefixes=CHECK,CUDA
// RUN: amp-opt %s --amp-lower-attention | FileCheck %s --check-prefixes=CHECK,CPU

!heads = tensor<2x12x3x8xbf16>
!scores = tensor<2x3x12x12xf32>
!places = tensor<2x3x12x12xi64>
!flags = tensor<2x3x12x12xi1>

// The rest of the mask is one row for each sequence, padded to 16 bytes.
// CHECK-LABEL: @causal_and_padding
// CPU: amp.flash_attention {{.*}} mask {{.*}} {causal,
// CUDA: amp.flash_attention {{.*}} lengths {{.*}} {causal, {{.*}} tensor<2x1x1x16xbf16>, tensor<2x2xi32>)
func.func @causal_and_padding(%x: !heads, %real: tensor<2x1x1x12xi1>) -> !heads {
  %query = amp.iota dim 2 : !places
  %key = amp.iota dim 3 : !places
  %past = arith.cmpi sle, %key, %query : !places
  %each = amp.broadcast %real : tensor<2x1x1x12xi1> -> !flags
  %seen = arith.andi %past, %each : !flags
  %zero = arith.constant dense<0.0> : !scores
  %hidden = arith.constant dense<0xFF800000> : !scores
  %mask = arith.select %seen, %zero, %hidden : !flags, !scores
  %0 = amp.attention %x, %x, %x mask %mask {scale = 0.5} : (!heads, !heads, !heads, !scores) -> !heads
  return %0 : !heads
}

// A prefix that every query sees is no band.
// CHECK-LABEL: @causal_or_prefix
// CHECK: amp.flash_attention {{.*}} mask %{{[0-9]+( lengths %[0-9]+)?}} {scale
func.func @causal_or_prefix(%x: !heads, %prefix: tensor<2x1x1x12xi1>) -> !heads {
  %query = amp.iota dim 2 : !places
  %key = amp.iota dim 3 : !places
  %past = arith.cmpi sle, %key, %query : !places
  %each = amp.broadcast %prefix : tensor<2x1x1x12xi1> -> !flags
  %seen = arith.ori %past, %each : !flags
  %zero = arith.constant dense<0.0> : !scores
  %hidden = arith.constant dense<0xFF800000> : !scores
  %mask = arith.select %seen, %zero, %hidden : !flags, !scores
  %0 = amp.attention %x, %x, %x mask %mask {scale = 0.5} : (!heads, !heads, !heads, !scores) -> !heads
  return %0 : !heads
}

// A finite fill hides, since each row has a score that is not filled.
// CHECK-LABEL: @window
// CPU: amp.flash_attention {{.*}} mask %{{[0-9]+}} {scale
// CUDA: amp.flash_attention %arg0, %arg0, %arg0 {lookahead = 4 : i64, lookback = 4 : i64,
func.func @window(%x: !heads) -> !heads {
  %query = amp.iota dim 2 : !places
  %key = amp.iota dim 3 : !places
  %ahead = arith.subi %key, %query : !places
  %distance = math.absi %ahead : !places
  %five = arith.constant dense<5> : !places
  %far = arith.cmpi sge, %distance, %five : !places
  %ones = arith.uitofp %far : !flags to !scores
  %fill = arith.constant dense<-1.0e9> : !scores
  %mask = arith.mulf %ones, %fill : !scores
  %0 = amp.attention %x, %x, %x mask %mask {scale = 0.5} : (!heads, !heads, !heads, !scores) -> !heads
  return %0 : !heads
}

// The first row is all fill, and so weighs every key.
// CHECK-LABEL: @fill_on_the_diagonal
// CPU: amp.flash_attention {{.*}} mask %{{[0-9]+}} {scale
// CUDA: amp.flash_attention {{.*}} mask %{{[0-9]+}} {flat_rows, scale
func.func @fill_on_the_diagonal(%x: !heads) -> !heads {
  %query = amp.iota dim 2 : !places
  %key = amp.iota dim 3 : !places
  %past = arith.cmpi slt, %key, %query : !places
  %zero = arith.constant dense<0.0> : !scores
  %fill = arith.constant dense<-1.0e9> : !scores
  %mask = arith.select %past, %zero, %fill : !flags, !scores
  %0 = amp.attention %x, %x, %x mask %mask {scale = 0.5} : (!heads, !heads, !heads, !scores) -> !heads
  return %0 : !heads
}

!short = tensor<1x3x1x8xbf16>

// CHECK-LABEL: @table
// CHECK: amp.flash_attention %arg0, %arg0, %arg0 {causal, scale
func.func @table(%x: !short) -> !short {
  %mask = arith.constant dense<[[[[0.0, 0xFF800000, 0xFF800000], [0.0, 0.0, 0xFF800000], [0.0, 0.0, 0.0]]]]>
      : tensor<1x1x3x3xf32>
  %0 = amp.attention %x, %x, %x mask %mask {scale = 0.5} : (!short, !short, !short, tensor<1x1x3x3xf32>) -> !short
  return %0 : !short
}
