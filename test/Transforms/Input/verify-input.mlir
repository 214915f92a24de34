// RUN: amp-opt %s --split-input-file --verify-diagnostics --amp-verify-input

// A valid step passes.
module attributes {amp.version = 1} {
  func.func @train(%x: tensor<f32>) -> tensor<f32> {
    return %x : tensor<f32>
  }
}

// -----

// expected-error @below {{reads input format versions up to 2, but the module has version 3}}
module attributes {amp.version = 3} {}

// -----

// expected-error @below {{expected a function @train with one block}}
module {}

// -----

// expected-error @below {{expected the first result of @train to be the loss}}
func.func @train(%x: tensor<2xf32>) -> tensor<2xf32> {
  return %x : tensor<2xf32>
}

// -----

// expected-error @below {{expected @helper to have one block}}
func.func private @helper()
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

amp.training {accumulate = 2}
// expected-error @below {{expected at most one amp.training}}
amp.training {accumulate = 3}
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

// expected-error @below {{a moment or a hyperparameter, found a cache}}
amp.state cache @m : tensor<f32>
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

amp.state parameter @w : tensor<f32>
// expected-error @below {{the name "w:half" is reserved}}
amp.state buffer @"w:half" : tensor<f32>
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

// expected-error @below {{the name "amp:seed" is reserved}}
amp.state buffer @"amp:seed" : tensor<f32>
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

// expected-error @below {{expected a tensor of static shape, found 'tensor<?xf32>'}}
func.func @train(%x: tensor<f32>, %y: tensor<?xf32>) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

// expected-error @below {{expected elements of f32, f16, bf16, i64, i32 or i1, found 'f64'}}
func.func @train(%x: tensor<f32>, %y: tensor<2xf64>) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

// expected-error @below {{expected from 1 to 2^48 elements}}
func.func @train(%x: tensor<f32>, %y: tensor<0x3xf32>) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

func.func @train(%x: tensor<f32>) -> tensor<f32> {
  // expected-error @below {{math.atan is not an op of the input format}}
  %0 = math.atan %x : tensor<f32>
  return %x : tensor<f32>
}

// -----

func.func @train(%x: tensor<f32>) -> tensor<f32> {
  // expected-error @below {{amp.seed is not an op of the input format}}
  %0 = amp.seed
  return %x : tensor<f32>
}

// -----

func.func @train(%x: tensor<f32>) -> tensor<f32> {
  // expected-error @below {{expected a dense constant}}
  %0 = arith.constant sparse<[[0]], [1.0]> : tensor<2xf32>
  return %x : tensor<f32>
}

// -----

func.func @train(%x: tensor<f32>, %h: tensor<f16>) -> tensor<f32> {
  // expected-error @below {{arith.addf works on 16 bits, but arithmetic is f32}}
  %0 = arith.addf %h, %h : tensor<f16>
  return %x : tensor<f32>
}

// -----

amp.state parameter @w : tensor<f32>
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  // expected-error @below {{only a buffer can be stored, but @w is a parameter}}
  amp.store @w, %x : tensor<f32>
  return %x : tensor<f32>
}

// -----

amp.state buffer @b : tensor<f32>
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  amp.store @b, %x : tensor<f32>
  // expected-error @below {{@b is stored twice}}
  amp.store @b, %x : tensor<f32>
  return %x : tensor<f32>
}

// -----

// expected-error @below {{amp.optimizer has no setting named "weight_decai"; it has}}
amp.optimizer @o adam {lr = 0.1, weight_decai = 0.1}

// -----

// expected-error @below {{has no setting named "amp.verison"}}
module attributes {amp.verison = 2} {}

// -----

func.func @train(%x: tensor<2x2xf32>) {
  // expected-error @below {{amp.softmax has no setting named "dim"}}
  %0 = amp.softmax %x {dim = 0, other_tool.note = "kept"} : tensor<2x2xf32>
  return
}

// -----

// expected-error @below {{expected only state and functions beside @forward, found amp.optimizer}}
amp.optimizer @sgd sgd {lr = 0.1}
func.func @forward() { return }

// -----

// expected-error @below {{expected a range to be array<f64: low, high, typical, positions>}}
func.func @forward(%x: tensor<f32> {amp.range = array<f64: 2.0, 1.0, 1.0, 0.0>}) { return }

// -----

// expected-error @below {{an argument has no setting named "amp.want_gradient"}}
func.func @forward(%x: tensor<f32> {amp.want_gradient}) { return }

// -----

// expected-error @below {{only a float has a gradient}}
func.func @forward(%x: tensor<i64> {amp.wants_gradient}) { return }

// -----

// expected-error @below {{only a float has a gradient, found 'tensor<i64>'}}
func.func @train(%n: tensor<i64> {amp.wants_gradient}, %x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

// expected-error @below {{a result has no setting named "amp.gradient_of"}}
func.func @train(%x: tensor<f32>) -> (tensor<f32> {amp.gradient_of = 0}) {
  return %x : tensor<f32>
}
