// RUN: amp-opt %s --split-input-file --verify-diagnostics

func.func @train(%x: tensor<f32>) -> tensor<f32> {
  // expected-error @below {{no function of one block is named @f}}
  %y = amp.call @f(%x) : (tensor<f32>) -> tensor<f32>
  return %x : tensor<f32>
}

// -----

// expected-note @below {{defined here}}
func.func private @f(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}
func.func @train(%x: tensor<f32>) -> tensor<f32> {
  // expected-error @below {{expected @f to have the type}}
  %y = amp.call @f(%x) backward @f : (tensor<f32>) -> tensor<f32>
  return %x : tensor<f32>
}

// -----

func.func @train(%x: tensor<f32>) -> tensor<f32> {
  // expected-error @below {{expected a gradient of each output's type}}
  %y = amp.gradient (%x) with () to (%x) : (tensor<f32>, tensor<f32>) -> tensor<f32>
  return %x : tensor<f32>
}

// -----

func.func @train(%x: tensor<f32>) -> tensor<f32> {
  // expected-error @below {{expected a result of each input's type}}
  %y = amp.gradient (%x) with (%x) to (%x) : (tensor<f32>, tensor<f32>, tensor<f32>) -> tensor<2xf32>
  return %x : tensor<f32>
}

// -----

// expected-error @below {{no function of one block and no results is named @rule}}
amp.optimizer @o custom rule @rule

// -----

amp.optimizer @o custom rule @rule
amp.state parameter @w trained_by @o : tensor<f32>
// expected-error @below {{expected amp.gradient_of to name a parameter that is trained by @o}}
func.func private @rule(%g: tensor<f32>) {
  return
}

// -----

amp.optimizer @o custom rule @rule
amp.state parameter @w trained_by @o : tensor<f32>
// expected-error @below {{expected the gradient of @w to be}}
func.func private @rule(%g: tensor<2xf32> {amp.gradient_of = @w}) {
  return
}

// -----

// expected-error @below {{a custom optimizer has no setting named "lr"}}
amp.optimizer @o custom {lr = 0.1}

// -----

// expected-error @below {{only a custom optimizer has a rule}}
amp.optimizer @o sgd rule @rule {lr = 0.1}

// -----

// expected-error @below {{expected a learning rate}}
amp.optimizer @o sgd
