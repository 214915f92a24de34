#include "ampc/JIT/Compiler.h"
#include "Diagnostics.h"
#include "Explain/Json.h"
#include "Program/ProgramBuilder.h"
#include "ampc/Codegen/Codegen.h"
#include "ampc/JIT/Pipeline.h"
#include "ampc/Support/FatalErrors.h"
#include "ampc/Transforms/Input/Limits.h"
#include "ampc/Transforms/Input/SymbolicText.h"

#include "mlir/Bytecode/BytecodeReader.h"
#include "mlir/Parser/Parser.h"
#include "llvm/Support/SourceMgr.h"

using namespace mlir;

namespace ampc {

static OwningOpRef<ModuleOp> parse(const CompileRequest &request,
                                   MLIRContext &context) {
  StringRef text = request.source;
  text.consume_front("\xEF\xBB\xBF"); // The byte order mark of some editors.
  bool isText = !isBytecode({text, ""});
  if (isText &&
      failed(checkTextLimits(text, StringAttr::get(&context, request.name))))
    return nullptr;
  std::optional<std::string> symbolic =
      isText ? wrapSymbolicText(text) : std::nullopt;
  if (symbolic)
    text = *symbolic;
  // The lexer needs a terminator, which the host's bytes may lack.
  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(
      llvm::MemoryBuffer::getMemBufferCopy(text, request.name), SMLoc());
  return parseSourceFile<ModuleOp>(sources, ParserConfig(&context));
}

/// Each call has its own context, so threads may compile at once.
template <typename T>
static Compiled<T> inNewContext(function_ref<FailureOr<T>(MLIRContext &)> run) {
  Compiled<T> compiled;
  runIsolated([&] {
    DialectRegistry registry;
    registerDialects(registry);
    MLIRContext context(registry, MLIRContext::Threading::DISABLED);
    ErrorLog log(&context);
    FailureOr<T> result = run(context);
    if (failed(result))
      compiled.errors = log.str();
    else
      compiled.value = std::move(*result);
  });
  return compiled;
}

/// Runs the pipeline, and hands the module and its options to `finish`.
template <typename T>
static Compiled<T> runPipeline(
    const CompileRequest &request, Through through,
    function_ref<FailureOr<T>(ModuleOp, const PipelineChoices &)> finish) {
  return inNewContext<T>([&](MLIRContext &context) -> FailureOr<T> {
    auto passes = PassManager::on<ModuleOp>(&context);
    FailureOr<PipelineChoices> choices = buildPipeline(
        passes, request.options,
        [&](const Twine &message) {
          return LogicalResult(emitError(UnknownLoc::get(&context), message));
        },
        through, request.variant);
    if (failed(choices))
      return failure();
    OwningOpRef<ModuleOp> module = parse(request, context);
    if (!module || failed(passes.run(*module)))
      return failure();
    return finish(*module, *choices);
  });
}

Compiled<runtime::Program> compile(const CompileRequest &request) {
  return runPipeline<runtime::Program>(
      request, Through::Graph,
      [](ModuleOp module,
         const PipelineChoices &choices) -> FailureOr<runtime::Program> {
        runtime::Program program;
        program.target = choices.target;
        program.precision = choices.precision;
        program.memoryBudget = choices.memoryBudget;
        if (failed(buildProgram(module, program)) ||
            failed(emitKernels(module, program)))
          return failure();
        return program;
      });
}

Compiled<std::string> lower(const CompileRequest &request) {
  return runPipeline<std::string>(
      request, Through::Kernels, [](ModuleOp module, const PipelineChoices &) {
        std::string text;
        llvm::raw_string_ostream out(text);
        module.print(out, OpPrintingFlags().enableDebugInfo().assumeVerified());
        return FailureOr<std::string>(std::move(text));
      });
}

Compiled<std::string> explain(const CompileRequest &request) {
  return inNewContext<std::string>(
      [&](MLIRContext &context) -> FailureOr<std::string> {
        OwningOpRef<ModuleOp> module = parse(request, context);
        if (!module)
          return failure();
        FailureOr<Explanation> found = explainModule(*module, request.options);
        if (failed(found))
          return failure();
        return toJson(*found);
      });
}

} // namespace ampc
