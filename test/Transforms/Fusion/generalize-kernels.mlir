// RUN: amp-opt %s --amp-pipeline="sizes=n=37 stop-after=amp-generalize-kernels" -o %t.37
// RUN: amp-opt %s --amp-pipeline="sizes=n=91 stop-after=amp-generalize-kernels" -o %t.91
// RUN: cat %t.37 %t.91 | FileCheck %s
// RUN: amp-opt %s --amp-pipeline="sizes=n=40 target=sm_90 stop-after=amp-generalize-kernels" | FileCheck %s --check-prefix=CUDA

// Both lengths have the same two kernels, and that over the model's width keeps it.
// CHECK: amp.kernel @[[ACROSS:rows_[0-9a-f]+]] columns 48
// CHECK: amp.get %{{.*}}[row * 48 + col]
// CHECK: amp.kernel @[[ALONG:rows_[0-9a-f]+]] ({{.*}}: i64{{.*}} most_columns = 1024
// CHECK: amp.launch @[[ALONG]] [48, 37] {{.*}} scalars = array<i64: 37,
// CHECK: amp.launch @[[ACROSS]] [37, 48]
// CHECK: amp.launch @[[ALONG]] [48, 91] {{.*}} scalars = array<i64: 91,
// CHECK: amp.launch @[[ACROSS]] [91, 48]

// CUDA: column_multiple = 8 : i64, most_columns = 64
// CUDA: amp.get %{{.*}}[{{s0 \* 8 \+ col|col \+ s0 \* 8}}]

!wide = tensor<48x$(n)xf32>
!tall = tensor<$(n)x48xf32>
func.func @forward(%x: !wide, %y: !tall) -> (!wide, !tall) {
  %along = amp.layer_norm %x eps 1.0e-5 : !wide
  %across = amp.softmax %y : !tall
  return %along, %across : !wide, !tall
}
