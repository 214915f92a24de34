#include "ampc/JIT/Limits.h"

using namespace mlir;

LogicalResult ampc::checkTextLimits(StringRef text, StringAttr file) {
  constexpr size_t kMostBytes = size_t(1) << 30;
  constexpr int kDeepest = 128;
  auto errorAt = [&](size_t offset) {
    return emitError(
        FileLineColLoc::get(file, text.take_front(offset).count('\n') + 1, 0));
  };
  if (text.size() > kMostBytes)
    return errorAt(0) << "the source has " << text.size()
                      << " bytes, and the limit is 1 GiB. Make large constants "
                         "states, and bind them";
  // An arrow closes nothing, and neither does the comparison of a `$require`
  // open anything.
  int brackets = 0, angles = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    char letter = text[at];
    if (letter == '"') {
      for (++at; at < text.size() && text[at] != '"' && text[at] != '\n'; ++at)
        at += text[at] == '\\';
    } else if (text.substr(at).starts_with("//")) {
      at = std::min(text.find('\n', at), text.size());
    } else if (StringRef("([{").contains(letter)) {
      ++brackets;
    } else if (StringRef(")]}").contains(letter)) {
      brackets = std::max(brackets - 1, 0);
    } else if (text.substr(at).starts_with("$require(")) {
      at = std::min(text.find_first_of("<>\n", at), text.size());
    } else if (letter == '<') {
      ++angles;
    } else if (letter == '>' && at > 0 && text[at - 1] != '-') {
      angles = std::max(angles - 1, 0);
    }
    if (brackets + angles > kDeepest)
      return errorAt(at) << "brackets nest more than " << kDeepest << " deep";
  }
  return success();
}
