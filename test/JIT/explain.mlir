// RUN: amp-opt %s --amp-explain="dtype=f16 widen-result=#1" 2>%t | FileCheck %s --check-prefix=IR
// RUN: FileCheck %s --input-file=%t --match-full-lines
// RUN: not amp-opt %s --amp-explain="dtype=f8" 2>&1 | FileCheck %s --check-prefix=BAD

// IR-NOT: f16
// BAD: expected dtype to be one of f16, bf16, found "f8"

!m = tensor<4x4xf32>
amp.optimizer @opt sgd {lr = 0.1}
amp.state parameter @w trained_by @opt : !m
func.func @train(%x: !m) -> tensor<f32> {
  %w = amp.load @w : !m
  // CHECK: {{.*}}explain.mlir:[[@LINE+1]]:1: remark: matmul #0 takes f32 and gives f32: its result is the phase of the sin at {{.*}}:[[@LINE+2]]
  %0 = amp.matmul %x, %w : !m, !m -> !m
  %1 = math.sin %0 : !m
  // CHECK: {{.*}}explain.mlir:[[@LINE+1]]:1: remark: matmul #1 takes f16 and gives f32: repaired after its result failed in 16 bits
  %2 = amp.matmul %1, %w : !m, !m -> !m
  %loss = amp.reduce sum %2 [0, 1] : !m -> tensor<f32>
  return %loss : tensor<f32>
}
// CHECK: {{.*}}: remark: kernel elementwise_{{.*}} moves {{[0-9]+}} bytes
// CHECK: {{.*}}: remark: 16-bit weights: 32 bytes, against 0 in fp32
