// A written module with a symbolic size: the mean square of a linear layer.
module attributes {amp.version = 1} {
  $require(batch >= 2)
  amp.optimizer @sgd sgd {lr = 1.0e-4, momentum = 0.5}
  amp.loss_scale {init = 4.0}
  amp.state parameter @w trained_by @sgd : tensor<4x2xf32>
  func.func @train(%x: tensor<$(batch)x4xf32>) -> tensor<f32> {
    %w = amp.load @w : tensor<4x2xf32>
    %y = amp.matmul %x, %w : tensor<$(batch)x4xf32>, tensor<4x2xf32> -> tensor<$(batch)x2xf32>
    %squares = arith.mulf %y, %y : tensor<$(batch)x2xf32>
    %total = amp.reduce sum %squares [0, 1] : tensor<$(batch)x2xf32> -> tensor<f32>
    %count = arith.constant dense<$(float(batch))> : tensor<f32>
    %loss = arith.divf %total, %count : tensor<f32>
    return %loss : tensor<f32>
  }
}
