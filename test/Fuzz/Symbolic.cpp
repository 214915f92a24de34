// Gives sizes to any text, and checks that the parser would get the same lines,
// nested no deeper than is allowed.

#include "ampc/Transforms/Input/Limits.h"
#include "ampc/Transforms/Input/SymbolicText.h"

static void check(bool holds) {
  if (!holds)
    std::abort();
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  llvm::StringRef source(data, size);
  bool isSymbolic = ampc::wrapSymbolicText(source).has_value();
  for (llvm::StringRef sizes : std::array<llvm::StringRef, 4>{
           "", "n=7", "n=7,m=9223372036854775807", source.take_back(16)}) {
    int problems = 0;
    std::optional<ampc::SpecializedText> result = ampc::specializeText(
        source, sizes, [&](std::optional<size_t> at, const llvm::Twine &text) {
          check(at < size && !text.str().empty());
          ++problems;
        });
    check(problems == (result ? 0 : 1));
    if (!result)
      continue;
    llvm::StringRef text = result->text;
    check(isSymbolic == (text != source));
    check(text.count('\n') == source.count('\n'));
    check(!ampc::findTooDeep(text) || ampc::findTooDeep(source));
  }
  return 0;
}
