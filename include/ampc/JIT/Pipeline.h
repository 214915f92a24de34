// --amp-pipeline: the one pipeline that the tools, the C API and Python run.

#ifndef AMPC_JIT_PIPELINE_H
#define AMPC_JIT_PIPELINE_H

#include "ampc/ABI/Program.h"
#include "ampc/ABI/Variant.h"
#include "mlir/IR/DialectRegistry.h"
#include "mlir/Pass/PassManager.h"

namespace ampc {

/// Adds every dialect that the pipeline reads or makes.
void registerDialects(mlir::DialectRegistry &registry);

/// Registers each pass, and --amp-pipeline, with MLIR's command line.
void registerPasses();

/// The JIT stops at the graph, and then lowers only the kernels that it lacks.
enum class Through { Graph, Kernels };

/// The options that outlast the pipeline, as it has read them.
struct PipelineChoices {
  Target target;
  runtime::PrecisionOptions precision;
  int64_t memoryBudget;
};

/// Fills a module pass manager from the text of --amp-pipeline's options, as
/// `variant` changes them. A bad option goes to `onError`.
mlir::FailureOr<PipelineChoices> buildPipeline(
    mlir::OpPassManager &passes, llvm::StringRef options,
    llvm::function_ref<mlir::LogicalResult(const llvm::Twine &)> onError,
    Through through = Through::Kernels, const Variant &variant = {});

} // namespace ampc

#endif // AMPC_JIT_PIPELINE_H
