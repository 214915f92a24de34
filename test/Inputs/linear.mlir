// One linear layer with a frozen and an unused parameter, and a step counter.
amp.optimizer @opt adamw {lr = 1.0e-3, weight_decay = 0.1}
amp.state parameter @w trained_by @opt : tensor<4x8xf32>
amp.state parameter @unused trained_by @opt : tensor<8xf32>
amp.state parameter @frozen : tensor<8x8xf32>
amp.state buffer @seen : tensor<i64>

func.func @train(%x: tensor<16x4xf32>, %labels: tensor<16xi64>) -> tensor<f32> {
  %w = amp.load @w : tensor<4x8xf32>
  %frozen = amp.load @frozen : tensor<8x8xf32>
  %hidden = amp.matmul %x, %w : tensor<16x4xf32>, tensor<4x8xf32> -> tensor<16x8xf32>
  %logits = amp.matmul %hidden, %frozen : tensor<16x8xf32>, tensor<8x8xf32> -> tensor<16x8xf32>
  %losses = amp.cross_entropy %logits, %labels : tensor<16x8xf32>, tensor<16xi64> -> tensor<16xf32> loc("model.py":7:0)
  %loss = amp.reduce sum %losses [0] : tensor<16xf32> -> tensor<f32>

  %seen = amp.load @seen : tensor<i64>
  %one = arith.constant dense<1> : tensor<i64>
  %next = arith.addi %seen, %one : tensor<i64>
  amp.store @seen, %next : tensor<i64>
  return %loss : tensor<f32>
}
