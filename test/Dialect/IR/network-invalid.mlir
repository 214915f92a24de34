// RUN: amp-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<3xf32>) {
  // expected-error @below {{expected operands of at least two dimensions}}
  %0 = amp.matmul %x, %x : tensor<3xf32>, tensor<3xf32> -> tensor<f32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{expected a right operand of shape [3, 3], found [2, 3]}}
  %0 = amp.matmul %x, %x : tensor<2x3xf32>, tensor<2x3xf32> -> tensor<2x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x2xf32>) {
  // expected-error @below {{expected a result of shape [2, 2], found [2, 3]}}
  %0 = amp.matmul %x, %x : tensor<2x2xf32>, tensor<2x2xf32> -> tensor<2x3xf32>
  return
}

// -----

func.func @f(%x: tensor<2x2xf16>) {
  // expected-error @below {{expected a result of f32 or 'f16', found 'bf16'}}
  %0 = amp.matmul %x, %x : tensor<2x2xf16>, tensor<2x2xf16> -> tensor<2x2xbf16>
  return
}

// -----

!h = tensor<1x4x2x8xf32>
func.func @f(%h: !h, %x: tensor<4xf32>) {
  // expected-error @below {{expected [batch, position, head, feature] operands}}
  %0 = amp.attention %x, %h, %h {scale = 1.0} : (tensor<4xf32>, !h, !h) -> !h
  return
}

// -----

!h = tensor<1x4x2x8xf32>
func.func @f(%h: !h, %x: tensor<1x4x2x7xf32>) {
  // expected-error @below {{expected a key of shape [1, 4, 2, 8], found [1, 4, 2, 7]}}
  %0 = amp.attention %h, %x, %h {scale = 1.0} : (!h, tensor<1x4x2x7xf32>, !h) -> !h
  return
}

// -----

!h = tensor<1x4x2x8xf32>
func.func @f(%h: !h, %x: tensor<1x4x3x8xf32>) {
  // expected-error @below {{expected the value's heads to divide the query's 2, found 3}}
  %0 = amp.attention %h, %x, %x {scale = 1.0} : (!h, tensor<1x4x3x8xf32>, tensor<1x4x3x8xf32>) -> !h
  return
}

// -----

!h = tensor<1x4x2x8xf32>
func.func @f(%h: !h) {
  // expected-error @below {{expected a positive soft cap, found -1}}
  %0 = amp.attention %h, %h, %h {scale = 1.0, soft_cap = -1.0} : (!h, !h, !h) -> !h
  return
}

// -----

!h = tensor<1x4x2x8xf32>
func.func @f(%h: !h) {
  // expected-error @below {{expected the result of an amp.attention}}
  %0:3 = amp.attention_grad %h, %h : (!h, !h) -> (!h, !h, !h)
  return
}

// -----

!h = tensor<1x4x2x8xf32>
func.func @f(%h: !h, %n: tensor<1xi32>) {
  // expected-error @below {{expected lengths of shape [2, 1], found [1]}}
  %0:2 = amp.flash_attention %h, %h, %h lengths %n {scale = 1.0} : (!h, !h, !h, tensor<1xi32>) -> (!h, tensor<1x2x4x1xf32>)
  return
}

// -----

!h = tensor<1x4x2x8xf32>
func.func @f(%h: !h, %x: tensor<2x4x2x8xf32>) {
  // expected-error @below {{expected a value of shape [1, 4, 2, 8], found [2, 4, 2, 8]}}
  %0 = amp.attention %h, %h, %x {scale = 1.0} : (!h, !h, tensor<2x4x2x8xf32>) -> !h
  return
}

// -----

!h = tensor<1x4x2x8xf32>
func.func @f(%h: !h) {
  // expected-error @below {{expected a result of shape [1, 4, 2, 8], found [4]}}
  %0 = amp.attention %h, %h, %h {scale = 1.0} : (!h, !h, !h) -> tensor<4xf32>
  return
}

// -----

!h = tensor<1x4x2x8xf32>
func.func @f(%h: !h) {
  // expected-error @below {{expected a mask of shape [1, 2, 4, 4], found [1, 4, 2, 8]}}
  %0 = amp.attention %h, %h, %h mask %h {scale = 1.0} : (!h, !h, !h, !h) -> !h
  return
}

// -----

!h = tensor<1x4x2x8xf32>
func.func @f(%h: !h) {
  // expected-error @below {{dropout needs a random key}}
  %0:2 = amp.flash_attention %h, %h, %h {scale = 1.0, dropout = 0.5} : (!h, !h, !h) -> (!h, tensor<1x2x4x2xf32>)
  return
}

// -----

!h = tensor<1x4x2x8xf32>
func.func @f(%h: !h) {
  // expected-error @below {{expected statistics of shape [1, 2, 4, 2]}}
  %0:2 = amp.flash_attention %h, %h, %h {scale = 1.0} : (!h, !h, !h) -> (!h, !h)
  return
}

// -----

!h = tensor<1x4x2x8xf32>
func.func @f(%h: !h, %s: tensor<1x2x4x2xf32>) {
  // expected-error @below {{expected a gradient of shape [1, 4, 2, 8], found [4]}}
  %0:3 = amp.flash_attention_grad %h, %h, %h, %h, %s, %h {scale = 1.0} : (!h, !h, !h, !h, tensor<1x2x4x2xf32>, !h) -> (!h, !h, tensor<4xf32>)
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{expected a dropout rate in [0, 1]}}
  %0 = amp.dropout %x rate 1.5 stream 0 : tensor<2x3xf32>
  return
}

// -----

func.func @f(%x: tensor<f32>) {
  // expected-error @below {{the source has at least one dimension}}
  %0 = amp.softmax %x : tensor<f32>
  return
}

// -----

func.func @f(%x: tensor<f32>, %t: tensor<i64>) {
  // expected-error @below {{expected logits whose last dimension is the classes}}
  %0 = amp.cross_entropy %x, %t : tensor<f32>, tensor<i64> -> tensor<f32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>, %t: tensor<3xi64>) {
  // expected-error @below {{expected targets of shape [2], found [3]}}
  %0 = amp.cross_entropy %x, %t : tensor<2x3xf32>, tensor<3xi64> -> tensor<2xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3xf32>, %t: tensor<2xi64>) {
  // expected-error @below {{expected a result of shape [2], found []}}
  %0 = amp.cross_entropy %x, %t : tensor<2x3xf32>, tensor<2xi64> -> tensor<f32>
  return
}

// -----

func.func @f(%x: tensor<2x2xf16>) {
  // expected-error @below {{expected operands that are a batch of one matrix}}
  %0 = amp.linear %x, %x bias %x : (tensor<2x2xf16>, tensor<2x2xf16>, tensor<2x2xf16>) -> tensor<2x2xf16>
  return
}

// -----

!m = tensor<1x2x2xf16>
func.func @f(%x: !m) {
  // expected-error @below {{expected a bias of shape [2], found [1, 2, 2]}}
  %0 = amp.linear %x, %x bias %x : (!m, !m, !m) -> !m
  return
}

// -----

!m = tensor<1x2x2xf16>
func.func @f(%x: !m, %b: tensor<2xf16>) {
  // expected-error @below {{expected both results to have one type}}
  %0:2 = amp.linear %x, %x bias %b : (!m, !m, tensor<2xf16>) -> (!m, tensor<2xf16>)
  return
}

// -----

func.func @classes(%x: tensor<2147483648xf32>, %y: tensor<i64>) {
  // expected-error @below {{expected fewer than 2^31 classes, found 2147483648}}
  %0 = amp.cross_entropy %x, %y : tensor<2147483648xf32>, tensor<i64> -> tensor<f32>
  return
}

// -----

func.func @two_gradients(%x: tensor<4x16xf8E5M2>) {
  // expected-error @+1 {{expected at most one operand of E5M2}}
  %0 = amp.scaled_matmul %x, %x : (tensor<4x16xf8E5M2>, tensor<4x16xf8E5M2>) -> tensor<4x4xf32>
  return
}

// -----

func.func @summed_dimension_first(%x: tensor<4x16xf8E4M3FN>, %w: tensor<16x4xf8E4M3FN>) {
  // expected-error @+1 {{a right operand}}
  %0 = amp.scaled_matmul %x, %w : (tensor<4x16xf8E4M3FN>, tensor<16x4xf8E4M3FN>) -> tensor<4x4xf32>
  return
}

// -----

func.func @fp8_as_a_number(%x: tensor<4x4xf32>) {
  // expected-error @+1 {{true or false, on an amp.matmul}}
  %0 = amp.matmul %x, %x {amp.use_fp8 = 8} : tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x4xf32>
  return
}
