// What the threads of a block do together.

#ifndef AMPC_CODEGEN_CUDA_COLLECTIVES_H
#define AMPC_CODEGEN_CUDA_COLLECTIVES_H

#include "CUDA/Layout.h"
#include "Common/Memory.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"

namespace ampc::codegen {

/// The index of a slot in an array of vectors.
Index slotIndex(Term slot, int64_t width = 1);

/// Every thread of the block must reach each of these. Their order of
/// arithmetic is fixed, and each leaves its shared memory free to be used
/// again.
class Collectives {
public:
  Collectives(mlir::gpu::GPUFuncOp function, const ThreadLayout &layout, Term x,
              Term y);

  /// Combines each thread's partial results with those of all threads that have
  /// the same y. Every one of those threads gets the totals.
  Terms reduceAlongX(llvm::ArrayRef<RowReduceOp> reductions, Terms partials);
  /// Sums `partial` over the threads that have the same x. Only the thread
  /// whose y is zero gets the sum.
  Term sumAlongY(Term partial);
  /// Returns the sum of the i32 `count` over the threads before this one, and
  /// over all threads. The block must have one thread in y.
  std::pair<Term, Term> scanAlongX(Term count);
  void barrier();

  Buffer allocateShared(mlir::Type element, int64_t count);

  /// This thread's place in its block.
  const Term x, y;

private:
  Term exchange(Term value, int64_t distance);

  CodeBuilder &builder;
  mlir::gpu::GPUFuncOp function;
  const ThreadLayout &layout;
  /// Shared memory that earlier kernels of a launch batch allocated. It can be
  /// reused, since a block runs only one of those kernels.
  llvm::SmallVector<mlir::Value> spareShared;
  Buffer columnPartials;
};

} // namespace ampc::codegen

#endif // AMPC_CODEGEN_CUDA_COLLECTIVES_H
