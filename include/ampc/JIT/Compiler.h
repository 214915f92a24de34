// From MLIR text to a runnable program. This header needs no LLVM.

#ifndef AMPC_JIT_COMPILER_H
#define AMPC_JIT_COMPILER_H

#include "ampc/Runtime/Diagnosis.h"

#include <string_view>

namespace ampc {

struct CompileRequest {
  std::string_view source;
  /// The file name that errors show.
  std::string_view name;
  /// The options of --amp-pipeline.
  std::string_view options;
  Variant variant{};
};

/// A value, or else the diagnostics that say why there is none.
template <typename T>
struct Compiled {
  std::optional<T> value;
  std::string errors;
};

Compiled<runtime::Program> compile(const CompileRequest &request);

/// Runs the pipeline, and prints the module with its source locations.
Compiled<std::string> lower(const CompileRequest &request);

/// The JSON of `ampc_explain`, and that of `ampc_trainer_measure`.
Compiled<std::string> explain(const CompileRequest &request);
std::string toJson(const runtime::Readings &readings);

} // namespace ampc

#endif // AMPC_JIT_COMPILER_H
