// RUN: amp-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<8x8xf32>) {
  // expected-error @below {{expected amp.width to be narrow, wide_result or wide}}
  %y = amp.matmul %x, %x {amp.width = "wied"} : tensor<8x8xf32>, tensor<8x8xf32> -> tensor<8x8xf32>
  return
}

// -----

func.func @f(%x: tensor<8x8xf32>) {
  // expected-error @below {{expected amp.op to be a string}}
  %y = amp.matmul %x, %x {amp.op = 1} : tensor<8x8xf32>, tensor<8x8xf32> -> tensor<8x8xf32>
  return
}

// -----

func.func @f(%x: tensor<8x8xf32>) {
  // expected-error @below {{expected amp.batch to be a number of launches}}
  %y = amp.matmul %x, %x {amp.batch = 0} : tensor<8x8xf32>, tensor<8x8xf32> -> tensor<8x8xf32>
  return
}

// -----

func.func @f(%x: tensor<8x8xf32>) {
  // expected-error @below {{a number for each result}}
  %y = amp.matmul %x, %x {amp.sections = array<i64>} : tensor<8x8xf32>, tensor<8x8xf32> -> tensor<8x8xf32>
  return
}

// -----

func.func @f(%x: tensor<8x8xf32>) {
  // expected-error @below {{a buffer for each result}}
  %y = amp.matmul %x, %x {amp.buffer_assignment = []} : tensor<8x8xf32>, tensor<8x8xf32> -> tensor<8x8xf32>
  return
}

// -----

// expected-error @below {{expected amp.arena_bytes to be a module's count of bytes}}
module attributes {amp.arena_bytes = -1} {}

// -----

module attributes {amp.arena_bytes = 256} {
  func.func @f(%x: tensor<8x8xf32>) {
    // expected-error @below {{expected a buffer to be an offset, a state or a result}}
    %y = amp.matmul %x, %x {amp.buffer_assignment = ["nowhere"]} : tensor<8x8xf32>, tensor<8x8xf32> -> tensor<8x8xf32>
    return
  }
}

// -----

module attributes {amp.arena_bytes = 256} {
  func.func @f(%x: tensor<8x8xf32>) {
    // expected-error @below {{expected a buffer to be an offset, a state or a result}}
    %y = amp.matmul %x, %x {amp.buffer_assignment = [{result = 0}]} : tensor<8x8xf32>, tensor<8x8xf32> -> tensor<8x8xf32>
    return
  }
}

// -----

module attributes {amp.arena_bytes = 256} {
  func.func @f(%x: tensor<8x8xf32>) {
    // expected-error @below {{has 256 bytes at offset 256, beyond the arena's 256}}
    %y = amp.matmul %x, %x {amp.buffer_assignment = [256]} : tensor<8x8xf32>, tensor<8x8xf32> -> tensor<8x8xf32>
    return
  }
}

// -----

module attributes {amp.arena_bytes = 256} {
  func.func @f(%x: tensor<8x8xf32>) {
    // expected-error @below {{overwrites @w, which is no state}}
    %y = amp.matmul %x, %x {amp.buffer_assignment = [@w]} : tensor<8x8xf32>, tensor<8x8xf32> -> tensor<8x8xf32>
    return
  }
}

// -----

// expected-error @below {{region with 1 blocks}}
"builtin.module"() ({}) {amp.arena_bytes = 0} : () -> ()
