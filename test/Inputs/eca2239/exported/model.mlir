module attributes {amp.version = 1} {
  amp.optimizer @"param_groups[0]" adamw {lr = 0.05, weight_decay = 0.01, beta1 = 0.9, beta2 = 0.999, eps = 0.001}
  amp.training {accumulate = 2}
  amp.loss_scale {init = 64.0, growth_factor = 2.0, backoff_factor = 0.5, growth_interval = 3, min = 6.103515625e-05, max = 16777216.0}
  amp.state parameter @"up.weight" trained_by @"param_groups[0]" : tensor<6x4xf32>
  amp.state parameter @"up.bias" trained_by @"param_groups[0]" : tensor<6xf32>
  amp.state buffer @"norm.num_batches_tracked" : tensor<i64>
  amp.state buffer @"norm.running_mean" : tensor<6xf32>
  amp.state buffer @"norm.running_var" : tensor<6xf32>
  amp.state parameter @"norm.weight" trained_by @"param_groups[0]" : tensor<6xf32>
  amp.state parameter @"norm.bias" trained_by @"param_groups[0]" : tensor<6xf32>
  amp.state parameter @"heads.head%5B0].weight" trained_by @"param_groups[0]" : tensor<3x6xf32>
  amp.state parameter @"heads.head%5B0].bias" trained_by @"param_groups[0]" : tensor<3xf32>
  func.func @train(%batch0: tensor<8x4xf32>, %batch1: tensor<8xi64>, %captured0: tensor<3xf32>) -> (tensor<f32>) {
    %0 = amp.load @"up.weight" : tensor<6x4xf32> loc("up/0"("store.py":32:0))
    %1 = amp.load @"up.bias" : tensor<6xf32> loc("up/0"("store.py":32:0))
    %2 = amp.transpose %0 [1, 0] : tensor<6x4xf32> -> tensor<4x6xf32> loc("up/0"("store.py":32:0))
    %3 = amp.matmul %batch0, %2 : tensor<8x4xf32>, tensor<4x6xf32> -> tensor<8x6xf32> loc("up/0"("store.py":32:0))
    %4 = amp.broadcast %1 : tensor<6xf32> -> tensor<8x6xf32> loc("up/0"("store.py":32:0))
    %5 = arith.addf %3, %4 : tensor<8x6xf32> loc("up/0"("store.py":32:0))
    %6 = arith.constant dense<100000.0> : tensor<8x6xf32> loc("/0"("store.py":32:0))
    %7 = arith.divf %5, %6 : tensor<8x6xf32> loc("/0"("store.py":32:0))
    %8 = math.tanh %7 : tensor<8x6xf32> loc("/1"("store.py":32:0))
    %9 = amp.load @"norm.num_batches_tracked" : tensor<i64> loc("norm/0"("store.py":32:0))
    %10 = arith.constant dense<1> : tensor<i64> loc("norm/0"("store.py":32:0))
    %11 = arith.addi %9, %10 : tensor<i64> loc("norm/0"("store.py":32:0))
    %12 = amp.load @"norm.running_mean" : tensor<6xf32> loc("norm/1"("store.py":32:0))
    %13 = amp.load @"norm.running_var" : tensor<6xf32> loc("norm/1"("store.py":32:0))
    %14 = amp.load @"norm.weight" : tensor<6xf32> loc("norm/1"("store.py":32:0))
    %15 = amp.load @"norm.bias" : tensor<6xf32> loc("norm/1"("store.py":32:0))
    %16 = amp.reshape %12 : tensor<6xf32> -> tensor<1x6xf32> loc("norm/1"("store.py":32:0))
    %17 = amp.reshape %13 : tensor<6xf32> -> tensor<1x6xf32> loc("norm/1"("store.py":32:0))
    %18 = amp.mean %8 [0] : tensor<8x6xf32> -> tensor<1x6xf32> loc("norm/1"("store.py":32:0))
    %19 = amp.variance %8 [0] : tensor<8x6xf32> -> tensor<1x6xf32> loc("norm/1"("store.py":32:0))
    %20 = amp.detach %18 : tensor<1x6xf32> loc("norm/1"("store.py":32:0))
    %21 = amp.detach %19 : tensor<1x6xf32> loc("norm/1"("store.py":32:0))
    %22 = amp.reshape %14 : tensor<6xf32> -> tensor<1x6xf32> loc("norm/1"("store.py":32:0))
    %23 = amp.reshape %15 : tensor<6xf32> -> tensor<1x6xf32> loc("norm/1"("store.py":32:0))
    %24 = amp.normalize %8, %22, %23 [0] eps 1.0e-05 : tensor<8x6xf32>, tensor<1x6xf32> loc("norm/1"("store.py":32:0))
    %28 = arith.constant dense<0.9> : tensor<1x6xf32> loc("norm/1"("store.py":32:0))
    %29 = arith.mulf %16, %28 : tensor<1x6xf32> loc("norm/1"("store.py":32:0))
    %30 = arith.constant dense<0.1> : tensor<1x6xf32> loc("norm/1"("store.py":32:0))
    %31 = arith.mulf %20, %30 : tensor<1x6xf32> loc("norm/1"("store.py":32:0))
    %32 = arith.addf %29, %31 : tensor<1x6xf32> loc("norm/1"("store.py":32:0))
    %33 = arith.mulf %17, %28 : tensor<1x6xf32> loc("norm/1"("store.py":32:0))
    %34 = arith.constant dense<0.8> : tensor<1x6xf32> loc("norm/1"("store.py":32:0))
    %35 = arith.mulf %21, %34 : tensor<1x6xf32> loc("norm/1"("store.py":32:0))
    %36 = arith.constant dense<7.0> : tensor<1x6xf32> loc("norm/1"("store.py":32:0))
    %37 = arith.divf %35, %36 : tensor<1x6xf32> loc("norm/1"("store.py":32:0))
    %38 = arith.addf %33, %37 : tensor<1x6xf32> loc("norm/1"("store.py":32:0))
    %41 = amp.reshape %32 : tensor<1x6xf32> -> tensor<6xf32> loc("norm/1"("store.py":32:0))
    %42 = amp.reshape %38 : tensor<1x6xf32> -> tensor<6xf32> loc("norm/1"("store.py":32:0))
    %43 = amp.load @"heads.head%5B0].weight" : tensor<3x6xf32> loc("heads.head[0]/0"("store.py":32:0))
    %44 = amp.load @"heads.head%5B0].bias" : tensor<3xf32> loc("heads.head[0]/0"("store.py":32:0))
    %45 = amp.transpose %43 [1, 0] : tensor<3x6xf32> -> tensor<6x3xf32> loc("heads.head[0]/0"("store.py":32:0))
    %46 = amp.matmul %24, %45 : tensor<8x6xf32>, tensor<6x3xf32> -> tensor<8x3xf32> loc("heads.head[0]/0"("store.py":32:0))
    %47 = amp.broadcast %44 : tensor<3xf32> -> tensor<8x3xf32> loc("heads.head[0]/0"("store.py":32:0))
    %48 = arith.addf %46, %47 : tensor<8x3xf32> loc("heads.head[0]/0"("store.py":32:0))
    %49 = arith.constant dense<-100> : tensor<8xi64> loc("/2"("store.py":36:0))
    %50 = arith.cmpi ne, %batch1, %49 : tensor<8xi64> loc("/2"("store.py":36:0))
    %51 = amp.cross_entropy %48, %batch1 ignore -100 : tensor<8x3xf32>, tensor<8xi64> -> tensor<8xf32> loc("/2"("store.py":36:0))
    %53 = arith.constant dense<0> : tensor<8xi64> loc("/2"("store.py":36:0))
    %54 = arith.select %50, %batch1, %53 : tensor<8xi1>, tensor<8xi64> loc("/2"("store.py":36:0))
    %55 = amp.gather %captured0, %54 dim 0 : tensor<3xf32>, tensor<8xi64> -> tensor<8xf32> loc("/2"("store.py":36:0))
    %56 = arith.constant dense<0.0> : tensor<8xf32> loc("/2"("store.py":36:0))
    %57 = arith.select %50, %55, %56 : tensor<8xi1>, tensor<8xf32> loc("/2"("store.py":36:0))
    %58 = arith.mulf %51, %57 : tensor<8xf32> loc("/2"("store.py":36:0))
    %59 = amp.reduce sum %58 [0] : tensor<8xf32> -> tensor<f32> loc("/2"("store.py":36:0))
    %60 = amp.reshape %59 : tensor<f32> -> tensor<1xf32> loc("/2"("store.py":36:0))
    %61 = amp.reduce sum %57 [0] : tensor<8xf32> -> tensor<f32> loc("/2"("store.py":36:0))
    %62 = amp.reshape %61 : tensor<f32> -> tensor<1xf32> loc("/2"("store.py":36:0))
    %63 = arith.divf %60, %62 : tensor<1xf32> loc("/2"("store.py":36:0))
    %64 = amp.reshape %63 : tensor<1xf32> -> tensor<f32> loc("/2"("store.py":36:0))
    amp.store @"norm.num_batches_tracked", %11 : tensor<i64> loc("/2"("store.py":36:0))
    amp.store @"norm.running_mean", %41 : tensor<6xf32> loc("/2"("store.py":36:0))
    amp.store @"norm.running_var", %42 : tensor<6xf32> loc("/2"("store.py":36:0))
    return %64 : tensor<f32> loc("/2"("store.py":36:0))
  }
}
