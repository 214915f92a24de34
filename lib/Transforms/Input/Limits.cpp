#include "ampc/Transforms/Input/Limits.h"
#include "ampc/Transforms/Input/Lexemes.h"

using namespace mlir;

/// Keeps the brackets that are open. A `>` may also be a comparison.
static void follow(char letter, std::string &open) {
  if (StringRef("([{<").contains(letter)) {
    open += letter;
  } else if (letter == '>' && open.ends_with('<')) {
    open.pop_back();
  } else if (StringRef(")]}").contains(letter)) {
    size_t opening = open.find_last_not_of('<');
    open.resize(opening == std::string::npos ? 0 : opening);
  }
}

std::optional<size_t> ampc::findTooDeep(StringRef text) {
  std::string open;
  for (size_t at = 0; at < text.size();) {
    StringRef lexeme = firstLexeme(text.drop_front(at));
    if (lexeme.size() == 1 || startsWithFormula(lexeme))
      for (char letter : lexeme) {
        if (lexeme.size() == 1 || letter == '(' || letter == ')')
          follow(letter, open);
        if (open.size() > kDeepestNesting)
          return at;
      }
    at += lexeme.size();
  }
  return std::nullopt;
}

LogicalResult ampc::checkTextLimits(StringRef text, StringAttr file) {
  constexpr size_t kMostBytes = size_t(1) << 30;
  auto errorAt = [&](size_t offset) {
    return emitError(
        FileLineColLoc::get(file, text.take_front(offset).count('\n') + 1, 0));
  };
  if (text.size() > kMostBytes)
    return errorAt(0) << "the source has " << text.size()
                      << " bytes, and the limit is 1 GiB. Make large constants "
                         "states, and bind them";
  if (std::optional<size_t> offset = findTooDeep(text))
    return errorAt(*offset)
           << "brackets nest more than " << kDeepestNesting << " deep";
  return success();
}
