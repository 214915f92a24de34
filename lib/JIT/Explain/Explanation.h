// What the compiler decided for a module, and what that costs.

#ifndef AMPC_LIB_JIT_EXPLAIN_EXPLANATION_H
#define AMPC_LIB_JIT_EXPLAIN_EXPLANATION_H

#include "ampc/ABI/Program.h"
#include "mlir/IR/BuiltinOps.h"

namespace ampc {

struct Explanation {
  struct MatrixOp {
    std::string name, op, module, source, operandType, resultType, reason;
    /// Its `names::kFp8`, or empty.
    std::string fp8;
    /// Of the forward pass.
    int64_t flops = 0;
  };
  struct Bytes {
    const char *part;
    int64_t mixed, fp32;
  };
  /// A tensor in the arena.
  struct Live {
    std::string module, source;
    int64_t bytes;
    /// Whether the update reads it.
    bool isGradient;
  };

  std::string optLevel;
  std::vector<MatrixOp> matrixOps;
  /// Those of a step that updates, or of both passes of a region.
  std::vector<runtime::Note> commands;
  std::vector<Bytes> memory;
  /// Those of a step, when their bytes are most.
  std::vector<Live> peak;
};

/// Runs the pipeline with these options on copies of the module.
mlir::FailureOr<Explanation> explainModule(mlir::ModuleOp module,
                                           llvm::StringRef options);

/// Registers --amp-explain, which gives the explanation as remarks.
void registerExplainPass();

} // namespace ampc

#endif // AMPC_LIB_JIT_EXPLAIN_EXPLANATION_H
