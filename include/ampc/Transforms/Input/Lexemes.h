// Cuts MLIR text, which may name symbolic sizes, where MLIR's lexer would. It
// serves the scans that must come before the parser.

#ifndef AMPC_TRANSFORMS_INPUT_LEXEMES_H
#define AMPC_TRANSFORMS_INPUT_LEXEMES_H

#include "llvm/ADT/StringExtras.h"

namespace ampc {

inline bool startsWithFormula(llvm::StringRef text) {
  return text.starts_with("$(") || text.starts_with("$require(") ||
         text.starts_with("$default(");
}

/// In the rest of a string, the offset of the line's end or of the next
/// unescaped one of `stops`.
inline size_t findInString(llvm::StringRef text, llvm::StringRef stops) {
  size_t at = 0;
  for (bool isEscaped = false; at < text.size() && text[at] != '\n'; ++at) {
    if (!isEscaped && stops.contains(text[at]))
      break;
    isEscaped = !isEscaped && text[at] == '\\';
  }
  return at;
}

/// The front of a text that is not empty: a string, a comment, a name with its
/// sigil, a formula, `->`, `<=` or one character. None goes on to another line.
inline llvm::StringRef firstLexeme(llvm::StringRef text) {
  char first = text.front();
  if (first == '"')
    return text.take_front(findInString(text.drop_front(), "\"") + 2);
  if (text.starts_with("//"))
    return text.take_until([](char c) { return c == '\n' || c == '\r'; });
  if (llvm::StringRef("%@^#!").contains(first)) {
    llvm::StringRef marks = first == '@' ? "$._" : "$._-";
    auto isInName = [&](char c) {
      return llvm::isAlnum(c) || marks.contains(c);
    };
    return text.take_front(text.drop_front().take_while(isInName).size() + 1);
  }
  if (startsWithFormula(text)) {
    size_t end = text.find('(') + 1;
    for (int64_t depth = 1; depth > 0 && end < text.size() && text[end] != '\n';
         ++end)
      depth += int(text[end] == '(') - int(text[end] == ')');
    return text.take_front(end);
  }
  bool isPair = text.starts_with("->") || text.starts_with("<=");
  return text.take_front(isPair ? 2 : 1);
}

} // namespace ampc

#endif // AMPC_TRANSFORMS_INPUT_LEXEMES_H
