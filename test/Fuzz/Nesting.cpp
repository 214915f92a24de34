// Scans any text for deep nesting and long expressions, and checks that it can
// hide neither on the next line.

#include "ampc/Transforms/Input/Limits.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  llvm::StringRef text(data, size);
  std::optional<size_t> first = ampc::findTooDeep(text);
  std::optional<size_t> second = ampc::findTooDeep(
      text.str() + '\n' + std::string(ampc::kDeepestNesting + 1, '['));
  if (first ? *first >= size || second != first : second <= size)
    std::abort();
  std::optional<size_t> chain = ampc::findAliasChain(text);
  if (!ampc::findTooLong(text.str() + '\n' +
                         std::string(ampc::kMostOperators + 1, '-')) ||
      (chain && *chain >= size))
    std::abort();
  return 0;
}
