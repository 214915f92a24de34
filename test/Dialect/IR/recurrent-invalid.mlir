// RUN: amp-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<5x3xf32>, %wi: tensor<12x3xf32>, %wh: tensor<12x4xf32>, %h: tensor<2x4xf32>) {
  // expected-error @below {{expected an input of [time, batch, feature]}}
  %y:2 = amp.rnn gru %x, %wi, %wh from (%h) : (tensor<5x3xf32>, tensor<12x3xf32>, tensor<12x4xf32>, tensor<2x4xf32>) -> (tensor<5x2x4xf32>, tensor<2x4xf32>)
  return
}

// -----

func.func @f(%x: tensor<5x2x3xf32>, %wi: tensor<12x3xf32>, %wh: tensor<12x4xf32>, %h: tensor<2x4xf32>) {
  // expected-error @below {{expected 2 initial states, found 1}}
  %y:2 = amp.rnn lstm %x, %wi, %wh from (%h) : (tensor<5x2x3xf32>, tensor<12x3xf32>, tensor<12x4xf32>, tensor<2x4xf32>) -> (tensor<5x2x4xf32>, tensor<2x4xf32>)
  return
}

// -----

func.func @f(%x: tensor<5x2x3xf32>, %wi: tensor<12x3xf32>, %wh: tensor<12x4xf32>, %h: tensor<2x4xf32>) {
  // expected-error @below {{expected a final state like each initial one}}
  %y:2 = amp.rnn gru %x, %wi, %wh from (%h) : (tensor<5x2x3xf32>, tensor<12x3xf32>, tensor<12x4xf32>, tensor<2x4xf32>) -> (tensor<5x2x4xf32>, tensor<2x5xf32>)
  return
}

// -----

func.func @f(%x: tensor<5x2x3xf32>, %wi: tensor<12x3xf32>, %wh: tensor<12x4xf32>, %h: tensor<4xf32>) {
  // expected-error @below {{expected states of [batch, feature]}}
  %y:2 = amp.rnn gru %x, %wi, %wh from (%h) : (tensor<5x2x3xf32>, tensor<12x3xf32>, tensor<12x4xf32>, tensor<4xf32>) -> (tensor<5x2x4xf32>, tensor<4xf32>)
  return
}

// -----

func.func @f(%x: tensor<5x2x3xf32>, %wi: tensor<16x3xf32>, %wh: tensor<12x4xf32>, %h: tensor<2x4xf32>) {
  // expected-error @below {{expected an input weight}}
  %y:2 = amp.rnn gru %x, %wi, %wh from (%h) : (tensor<5x2x3xf32>, tensor<16x3xf32>, tensor<12x4xf32>, tensor<2x4xf32>) -> (tensor<5x2x4xf32>, tensor<2x4xf32>)
  return
}

// -----

func.func @f(%x: tensor<5x2x3xf32>, %wi: tensor<12x3xf32>, %wh: tensor<12x4xf32>, %h: tensor<2x4xf32>) {
  // expected-error @below {{expected an output of f32 or}}
  %y:2 = amp.rnn gru %x, %wi, %wh from (%h) : (tensor<5x2x3xf32>, tensor<12x3xf32>, tensor<12x4xf32>, tensor<2x4xf32>) -> (tensor<5x2x4xf16>, tensor<2x4xf32>)
  return
}

// -----

func.func @f(%x: tensor<6x4xf32>) {
  // expected-error @below {{expected a sequence of}}
  %y = amp.loop 5 carry () over (%x) with () : (tensor<6x4xf32>) -> tensor<5x4xf32> {
  ^bb0(%p: tensor<4xf32>):
    amp.yield %p : tensor<4xf32>
  }
  return
}

// -----

func.func @f(%x: tensor<5x3xf32>) {
  // expected-error @below {{expected positions of a multiple of 16 bytes, found 12}}
  %y = amp.loop 5 carry () over (%x) with () : (tensor<5x3xf32>) -> tensor<5x3xf32> {
  ^bb0(%p: tensor<3xf32>):
    amp.yield %p : tensor<3xf32>
  }
  return
}

// -----

func.func @f(%x: tensor<5x4xf32>) {
  // expected-error @below {{expected a result of}}
  %y = amp.loop 5 carry () over (%x) with () : (tensor<5x4xf32>) -> tensor<6x4xf32> {
  ^bb0(%p: tensor<4xf32>):
    amp.yield %p : tensor<4xf32>
  }
  return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @below {{expected matrices to join}}
  %y = amp.join %x : tensor<4xf32> -> tensor<4xf32>
  return
}
