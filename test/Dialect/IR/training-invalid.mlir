// RUN: amp-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{expected an initial value of type 'tensor<2xf32>', found 'tensor<3xf32>'}}
amp.state buffer @b : tensor<2xf32> = dense<0.0> : tensor<3xf32>

// -----

// expected-error @below {{expected a dense initial value}}
amp.state buffer @b : tensor<2xf32> = sparse<[[0]], [1.0]> : tensor<2xf32>

// -----

amp.optimizer @o sgd {lr = 0.1}
// expected-error @below {{only a parameter can be trained, but this is a buffer}}
amp.state buffer @b trained_by @o : tensor<2xf32>

// -----

amp.optimizer @o sgd {lr = 0.1}
// expected-error @below {{expected a trained parameter to hold floats}}
amp.state parameter @p trained_by @o : tensor<2xi64>

// -----

// expected-error @below {{no amp.optimizer is named @o}}
amp.state parameter @p trained_by @o : tensor<2xf32>

// -----

func.func @f() {
  // expected-error @below {{no amp.state is named @w}}
  %0 = amp.load @w : tensor<2xf32>
  return
}

// -----

// expected-note @below {{the state is declared here}}
amp.state buffer @b : tensor<2xf32>
func.func @f(%x: tensor<3xf32>) {
  // expected-error @below {{expected the state's type 'tensor<2xf32>', found 'tensor<3xf32>'}}
  amp.store @b, %x : tensor<3xf32>
  return
}

// -----

// expected-error @below {{expected lr to be finite and at least 0 in f32}}
amp.optimizer @o adam {lr = 1.0e39}

// -----

// expected-error @below {{adam has no setting named "momentum"}}
amp.optimizer @o adam {lr = 0.1, momentum = 0.9}

// -----

// expected-error @below {{sgd has no setting named "beta1"}}
amp.optimizer @o sgd {lr = 0.1, beta1 = 0.8}

// -----

// expected-error @below {{nesterov and dampening need a momentum}}
amp.optimizer @o sgd {lr = 0.1, nesterov}

// -----

// expected-error @below {{expected lr to be finite and at least 0}}
amp.optimizer @o sgd {lr = -0.1}

// -----

// expected-error @below {{expected beta2 to be in [0, 1)}}
amp.optimizer @o adam {lr = 0.1, beta2 = 0.99999999}

// -----

// expected-error @below {{expected fixed to be positive and finite}}
amp.loss_scale {fixed = 0.0}

// -----

// expected-error @below {{expected growth_factor to be at least 1}}
amp.loss_scale {growth_factor = 0.5}

// -----

// expected-error @below {{expected backoff_factor to be in (0, 1]}}
amp.loss_scale {backoff_factor = 2.0}

// -----

// expected-error @below {{expected growth_interval to be at least 1, found 0}}
amp.loss_scale {growth_interval = 0}

// -----

// expected-error @below {{expected min to be at most max}}
amp.loss_scale {min = 4.0, max = 2.0}

// -----

// expected-error @below {{expected max_grad_norm to be positive}}
amp.training {max_grad_norm = 0.0}

// -----

// expected-error @below {{'accumulate' failed to satisfy constraint}}
amp.training {accumulate = 0}

// -----

func.func @f(%x: tensor<f32>) {
  // expected-error @below {{expected a gradient for each of 0 parameters, found 1}}
  %0:2 = amp.update [] with %x loss %x scale %x : tensor<f32>
  return
}

// -----

amp.state parameter @p : tensor<f32>
func.func @f(%x: tensor<f32>) {
  // expected-error @below {{no trained parameter is named @p}}
  %0:2 = amp.update [@p] with %x loss %x scale %x : tensor<f32>
  return
}

// -----

amp.optimizer @o sgd {lr = 0.1}
amp.state parameter @p trained_by @o : tensor<2xf32>
func.func @f(%x: tensor<f32>) {
  // expected-error @below {{expected a gradient of shape [2], found []}}
  %0:2 = amp.update [@p] with %x loss %x scale %x : tensor<f32>
  return
}

// -----

func.func @f(%x: tensor<2xf32>) {
  // expected-error @below {{expected a status of shape [8], found [2]}}
  amp.publish %x faults [] : tensor<2xf32>
  return
}

// -----

// expected-error @below {{rmsprop has no setting named "nesterov"}}
amp.optimizer @o rmsprop {lr = 0.1, momentum = 0.9, nesterov}

// -----

// expected-error @below {{adam has no setting named "alpha"}}
amp.optimizer @o adam {lr = 0.1, alpha = 0.9}

// -----

func.func @read_during_its_sum(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = amp.start_sum %x : tensor<4xf32>
  // expected-error @below {{expected to be the only user of all the results of one amp.start_sum}}
  %1 = amp.finish_sum %0 : tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

func.func @part_of_another_size(%x: tensor<2x4xf32>) {
  // expected-error @below {{expected each part to be a row of its whole}}
  %0 = amp.start_exchange reduce_scatter %x : (tensor<2x4xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @read_during_its_exchange(%x: tensor<4xbf16>) -> tensor<2x4xbf16> {
  %0 = amp.start_exchange all_gather %x : (tensor<4xbf16>) -> tensor<2x4xbf16>
  // expected-error @below {{expected to be the only user of all the results of one amp.start_exchange}}
  %1 = amp.finish_exchange %0 from %x : (tensor<2x4xbf16>, tensor<4xbf16>) -> tensor<2x4xbf16>
  return %0 : tensor<2x4xbf16>
}
