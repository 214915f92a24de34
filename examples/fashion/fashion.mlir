// A classifier of 28 x 28 images, with one hidden layer.

!images = tensor<100x784xf32>
!hidden = tensor<100x256xf32>
!logits = tensor<100x10xf32>

module attributes {amp.version = 1} {
  amp.optimizer @adam adamw {lr = 2.0e-3, weight_decay = 1.0e-2}
  amp.state parameter @w1 trained_by @adam : tensor<784x256xf32>
  amp.state parameter @b1 trained_by @adam : tensor<256xf32>
  amp.state parameter @w2 trained_by @adam : tensor<256x10xf32>

  func.func @train(%images: !images {amp.name = "images"},
                   %labels: tensor<100xi64> {amp.name = "labels"})
      -> (tensor<f32>, !logits) {
    %w1 = amp.load @w1 : tensor<784x256xf32>
    %b1 = amp.load @b1 : tensor<256xf32>
    %product = amp.matmul %images, %w1 : !images, tensor<784x256xf32> -> !hidden
    %bias = amp.broadcast %b1 : tensor<256xf32> -> !hidden
    %sum = arith.addf %product, %bias : !hidden
    %zero = arith.constant dense<0.0> : !hidden
    %hidden = arith.maximumf %sum, %zero : !hidden

    %w2 = amp.load @w2 : tensor<256x10xf32>
    %logits = amp.matmul %hidden, %w2 : !hidden, tensor<256x10xf32> -> !logits
    %losses = amp.cross_entropy %logits, %labels : !logits, tensor<100xi64> -> tensor<100xf32>
    %total = amp.reduce sum %losses [0] : tensor<100xf32> -> tensor<f32>
    %count = arith.constant dense<100.0> : tensor<f32>
    %loss = arith.divf %total, %count : tensor<f32>
    return %loss, %logits : tensor<f32>, !logits
  }
}
