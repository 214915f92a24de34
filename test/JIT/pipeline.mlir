// The IR prints and parses again after every pass, to the same end.
// RUN: amp-opt %inputs/linear.mlir --amp-pipeline="stop-after=amp-plan-memory" -o %t.whole
// RUN: amp-opt %inputs/linear.mlir --amp-verify-input --amp-simplify --mlir-print-debuginfo \
// RUN:   | amp-opt --amp-check-indices --mlir-print-debuginfo \
// RUN:   | amp-opt --amp-assign-precision --mlir-print-debuginfo \
// RUN:   | amp-opt --amp-differentiate --mlir-print-debuginfo \
// RUN:   | amp-opt --amp-insert-loss-scaling --mlir-print-debuginfo \
// RUN:   | amp-opt --amp-expand-optimizer | amp-opt --amp-lower-attention --amp-decompose | amp-opt --amp-simplify \
// RUN:   | amp-opt --amp-fuse | amp-opt --amp-plan-memory -o %t.piecewise
// RUN: diff %t.whole %t.piecewise

// RUN: amp-opt %inputs/linear.mlir --amp-pipeline="stop-after=amp-fuse" --mlir-print-debuginfo \
// RUN:   --mlir-print-local-scope | FileCheck %s --check-prefix=LOCATION
// LOCATION: amp.launch @rows_{{.*}} [16, 8] {{.*}}"model.py":7:0

// RUN: not amp-opt %s --amp-pipeline="target=sm_50" 2>&1 | FileCheck %s --check-prefix=TARGET
// TARGET: expected target to be one of cpu, sm_80, sm_89, sm_90, found "sm_50"

// RUN: not amp-opt %s --amp-pipeline="opt-level=02" 2>&1 | FileCheck %s --check-prefix=LEVEL
// LEVEL: expected opt-level to be one of O0, O1, O2, O3, found "02"

// RUN: not amp-opt %s --amp-pipeline="level=O2" 2>&1 | FileCheck %s --check-prefix=NAME
// NAME: cannot read the options "level=O2": expected NAME=VALUE

// RUN: not amp-opt %s --amp-pipeline="stop-after=fuse" 2>&1 | FileCheck %s --check-prefix=STOP
// STOP: no pass is named "fuse"; expected one of amp-specialize, {{.*}} amp-fuse

// RUN: not amp-opt %s --amp-pipeline="attention=flash" 2>&1 | FileCheck %s --check-prefix=ATTENTION
// ATTENTION: expected attention to be one of library, generated, found "flash"
