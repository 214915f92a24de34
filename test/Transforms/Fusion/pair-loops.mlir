// RUN: amp-opt %s --amp-pair-loops | FileCheck %s
// RUN: amp-opt %s --amp-pair-loops --amp-plan-memory | FileCheck %s --check-prefix=PLAN

!t = tensor<64xf32>
!s = tensor<5x64xf32>

amp.kernel @copy (%from: memref<?xf32>, %to: memref<?xf32>) {
  %0 = amp.get %from[col] : memref<?xf32>
  amp.put %0, %to[col] : memref<?xf32>
}

// CHECK-LABEL: @directions
// CHECK-NEXT: amp.launch @copy [1, 319]
// CHECK-NEXT: amp.loop 5 carry {{.*}} {amp.batch = 2 : i64}
// CHECK: amp.yield
// CHECK-NEXT: }
// CHECK-NEXT: amp.loop 5 reverse
// CHECK: amp.yield
// CHECK-NEXT: }
// CHECK-NEXT: amp.launch @copy [1, 320]
// The loops share no memory, not even that within their iterations.
// PLAN-LABEL: @directions
// PLAN-NEXT: amp.buffer_assignment = [0]
// PLAN-NEXT: amp.buffer_assignment = [1280]
// PLAN: amp.buffer_assignment = [3840]
// PLAN: amp.buffer_assignment = [2560]
// PLAN: amp.buffer_assignment = [4096]
func.func @directions(%x: !s) -> (!s, !s) {
  %a = amp.loop 5 carry () over (%x) with () : (!s) -> !s {
  ^bb0(%row: !t):
    %0 = amp.launch @copy [1, 64] (%row) : (!t) -> !t
    %1 = amp.launch @copy [1, 64] (%0) : (!t) -> !t
    amp.yield %1 : !t
  }
  %b = amp.launch @copy [1, 320] (%a) : (!s) -> !s
  %y = amp.launch @copy [1, 319] (%x) : (!s) -> !s
  %c = amp.loop 5 reverse carry () over (%y) with () : (!s) -> !s {
  ^bb0(%row: !t):
    %0 = amp.launch @copy [1, 64] (%row) : (!t) -> !t
    %1 = amp.launch @copy [1, 64] (%0) : (!t) -> !t
    amp.yield %1 : !t
  }
  return %b, %c : !s, !s
}

// CHECK-LABEL: @dependent
// CHECK-NOT: amp.batch
func.func @dependent(%x: !s) -> !s {
  %a = amp.loop 5 carry () over (%x) with () : (!s) -> !s {
  ^bb0(%row: !t):
    %0 = amp.launch @copy [1, 64] (%row) : (!t) -> !t
    %1 = amp.launch @copy [1, 64] (%0) : (!t) -> !t
    amp.yield %1 : !t
  }
  %b = amp.launch @copy [1, 320] (%a) : (!s) -> !s
  %c = amp.loop 5 reverse carry () over (%b) with () : (!s) -> !s {
  ^bb0(%row: !t):
    %0 = amp.launch @copy [1, 64] (%row) : (!t) -> !t
    %1 = amp.launch @copy [1, 64] (%0) : (!t) -> !t
    amp.yield %1 : !t
  }
  return %c : !s
}

// CHECK-LABEL: @one_direction
// CHECK-NOT: amp.batch
func.func @one_direction(%x: !s) -> (!s, !s) {
  %a = amp.loop 5 carry () over (%x) with () : (!s) -> !s {
  ^bb0(%row: !t):
    %0 = amp.launch @copy [1, 64] (%row) : (!t) -> !t
    %1 = amp.launch @copy [1, 64] (%0) : (!t) -> !t
    amp.yield %1 : !t
  }
  %b = amp.loop 5 carry () over (%x) with () : (!s) -> !s {
  ^bb0(%row: !t):
    %0 = amp.launch @copy [1, 64] (%row) : (!t) -> !t
    %1 = amp.launch @copy [1, 64] (%0) : (!t) -> !t
    amp.yield %1 : !t
  }
  return %a, %b : !s, !s
}
