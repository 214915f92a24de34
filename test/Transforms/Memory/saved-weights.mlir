// RUN: amp-opt %s --amp-pipeline="stop-after=amp-fuse" | FileCheck %s --check-prefix=CPU
// RUN: amp-opt %s --amp-pipeline="target=sm_90 stop-after=amp-fuse" | FileCheck %s --check-prefix=GPU

// A CPU makes no copy of the weight in either pass. A GPU saves the one it makes.
// CPU-NOT: tensor<24x16xbf16> {amp.saved_at
// CPU-NOT: amp.launch {{.*}} -> tensor<24x16xbf16>
// CPU: tensor<24x16xf32> {amp.input = 1
// CPU-NOT: amp.launch {{.*}} -> tensor<24x16xbf16>
// GPU: tensor<24x16xbf16> {amp.saved_at
func.func @forward(%x: tensor<32x24xf32> {amp.wants_gradient}, %w: tensor<24x16xf32> {amp.wants_gradient, amp.weight})
    -> tensor<32x16xf32> {
  %y = amp.matmul %x, %w : tensor<32x24xf32>, tensor<24x16xf32> -> tensor<32x16xf32>
  return %y : tensor<32x16xf32>
}
