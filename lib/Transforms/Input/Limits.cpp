#include "ampc/Transforms/Input/Limits.h"
#include "ampc/Transforms/Input/Lexemes.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/JSON.h"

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

/// MLIR's parser recurses once for each operator of an affine expression. No
/// such expression holds a separator, so the count starts again at each.
std::optional<size_t> ampc::findTooLong(StringRef text) {
  size_t operators = 0;
  for (size_t at = 0; at < text.size();) {
    StringRef rest = text.drop_front(at), lexeme = firstLexeme(rest);
    if (StringRef(",:={}").contains(rest.front()))
      operators = 0;
    // The last two are in `mod`, `floordiv` and `ceildiv`.
    operators += lexeme == "-" || lexeme == "+" || lexeme == "*" ||
                 rest.starts_with("mod") || rest.starts_with("div");
    if (operators > kMostOperators)
      return at;
    at += lexeme.size();
  }
  return std::nullopt;
}

/// With `#a = [[1]]` and `#b = [#a]`, #b nests as deep as both together. A
/// definition is taken to last until the next, which can only overstate that.
std::optional<size_t> ampc::findAliasChain(StringRef text) {
  llvm::StringMap<size_t> depths;
  StringRef defined, latestAlias;
  std::string open;
  size_t depth = 0;
  for (size_t at = 0; at < text.size();) {
    StringRef lexeme = firstLexeme(text.drop_front(at));
    if (lexeme == "=" && open.empty() && !latestAlias.empty()) {
      depths[std::exchange(defined, latestAlias)] = std::exchange(depth, 0);
    } else if (lexeme.size() == 1) {
      follow(lexeme.front(), open);
      depth = std::max(depth, open.size());
    }
    if (lexeme.front() == '#' || lexeme.front() == '!') {
      latestAlias = lexeme;
      depth = std::max(depth, open.size() + depths.lookup(lexeme) + 1);
    } else if (!llvm::isSpace(lexeme.front()) && !lexeme.starts_with("//")) {
      latestAlias = "";
    }
    if (depth > kLongestAliasChain)
      return at;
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
  if (std::optional<size_t> offset = findTooLong(text))
    return errorAt(*offset)
           << "an expression has more than " << kMostOperators << " operators";
  if (std::optional<size_t> offset = findAliasChain(text))
    return errorAt(*offset)
           << "aliases nest more than " << kLongestAliasChain << " deep";
  if (size_t offset = 0; !llvm::json::isUTF8(text, &offset))
    return errorAt(offset) << "the source is not UTF-8 text";
  return success();
}
