// RUN: amp-opt %s --split-input-file --verify-diagnostics --amp-verify-input

// expected-error @below {{expected any function beside @train to be private, found @f}}
func.func @f(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

func.func private @f(%x: tensor<f32>) -> tensor<f32> {
  // expected-error @below {{@f calls itself}}
  %y = amp.call @f(%x) : (tensor<f32>) -> tensor<f32>
  return %x : tensor<f32>
}
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  %y = amp.call @f(%x) : (tensor<f32>) -> tensor<f32>
  return %x : tensor<f32>
}

// -----

func.func @train(%x: tensor<f32>) -> tensor<f32> {
  // expected-error @below {{expected a private function, found @train}}
  %y = amp.call @train(%x) : (tensor<f32>) -> tensor<f32>
  return %x : tensor<f32>
}

// -----

func.func private @f(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}
func.func @forward(%x: tensor<f32>) -> tensor<f32> {
  // expected-error @below {{recompute needs a whole step}}
  %y = amp.call @f(%x) recompute : (tensor<f32>) -> tensor<f32>
  return %x : tensor<f32>
}

// -----

amp.state buffer @b : tensor<f32>
func.func private @f(%x: tensor<f32>) -> tensor<f32> {
  // expected-error @below {{@b is stored twice}}
  amp.store @b, %x : tensor<f32>
  return %x : tensor<f32>
}
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  %y = amp.call @f(%x) : (tensor<f32>) -> tensor<f32>
  %z = amp.call @f(%x) : (tensor<f32>) -> tensor<f32>
  return %x : tensor<f32>
}

// -----

amp.state buffer @b : tensor<f32>
func.func private @f(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}
func.func private @g(%x: tensor<f32>, %y: tensor<f32>, %dy: tensor<f32>) -> tensor<f32> {
  // expected-error @below {{a backward function cannot store}}
  amp.store @b, %dy : tensor<f32>
  return %dy : tensor<f32>
}
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  %y = amp.call @f(%x) backward @g : (tensor<f32>) -> tensor<f32>
  return %x : tensor<f32>
}

// -----

func.func private @f(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}
func.func private @g(%x: tensor<f32>, %y: tensor<f32>, %dy: tensor<f32>) -> tensor<f32> {
  %true = arith.constant dense<true> : tensor<i1>
  // expected-error @below {{a backward function cannot assert}}
  amp.assert %true, "never" : tensor<i1>
  return %dy : tensor<f32>
}
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  %y = amp.call @f(%x) backward @g : (tensor<f32>) -> tensor<f32>
  return %x : tensor<f32>
}

// -----

amp.optimizer @o custom rule @rule
amp.state parameter @w trained_by @o : tensor<f32>
func.func private @rule(%g: tensor<f32> {amp.gradient_of = @w}) {
  %scalar = arith.constant dense<1.0> : tensor<f64>
  // expected-error @below {{expected elements of f32, f16, bf16, i64, i32 or i1, found 'f64'}}
  %pair = arith.constant dense<1.0> : tensor<2xf64>
  return
}
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

amp.optimizer @o custom rule @rule
amp.state parameter @w trained_by @o : tensor<f32>
amp.state buffer @b : tensor<f32>
func.func private @rule(%g: tensor<f32> {amp.gradient_of = @w}) {
  // expected-error @below {{an update rule stores only moments and its optimizer's parameters}}
  amp.store @b, %g : tensor<f32>
  return
}
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

amp.optimizer @o custom rule @rule
amp.state parameter @w trained_by @o : tensor<f32>
// expected-error @below {{the name "w:half" is reserved}}
amp.state moment @"w:half" : tensor<f32>
func.func private @rule(%g: tensor<f32> {amp.gradient_of = @w}) {
  return
}
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

amp.optimizer @o sgd {lr = 0.1}
// expected-error @below {{the name "o:lr" is reserved}}
amp.state hyperparameter @"o:lr" : tensor<f32>
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

// expected-error @below {{a custom optimizer needs a rule}}
amp.optimizer @o custom
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}
