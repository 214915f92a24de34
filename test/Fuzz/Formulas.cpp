// Reads any text as a formula of symbolic sizes, and as a comparison of two.

#include "Transforms/Input/SizeFormula.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  auto lookup = [](llvm::StringRef name) -> std::optional<int64_t> {
    if (name == "n")
      return 7;
    return name == "m" ? std::optional(INT64_MAX) : std::nullopt;
  };
  llvm::StringRef formula(data, size), comparison = formula;
  llvm::consumeError(ampc::consumeFormula(formula, lookup).takeError());
  llvm::consumeError(ampc::consumeComparison(comparison, lookup).takeError());
  return 0;
}
