#include "SizeFormula.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Input/Lexemes.h"
#include "ampc/Transforms/Input/Limits.h"
#include "ampc/Transforms/Input/SymbolicText.h"
#include "ampc/Transforms/Passes.h"
#include "mlir/Parser/Parser.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CheckedArithmetic.h"

#include <array>
#include <charconv>
#include <set>

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_SPECIALIZE
#include "ampc/Transforms/Passes.h.inc"

/// The offset of the first formula or string of formulas, or else of the end.
static size_t findSymbolic(StringRef text) {
  StringRef rest = text;
  while (!rest.empty() && !startsWithFormula(rest) && !rest.starts_with("$\""))
    rest = rest.drop_front(firstLexeme(rest).size());
  return text.size() - rest.size();
}

std::optional<std::string> wrapSymbolicText(StringRef source) {
  if (!source.contains('$') || findSymbolic(source) == source.size())
    return std::nullopt;
  std::string wrapped;
  llvm::raw_string_ostream out(wrapped);
  out << "module attributes {" << kSymbolicText << " = \"";
  llvm::printEscapedString(source, out);
  out << "\"} {}";
  return wrapped;
}

/// A float has every digit, and the decimal point that MLIR requires.
static std::string spell(SizeNumber number) {
  if (const int64_t *integer = std::get_if<int64_t>(&number))
    return std::to_string(*integer);
  std::array<char, 32> digits{};
  return {digits.data(),
          std::to_chars(digits.data(), &digits.back(), std::get<double>(number),
                        std::chars_format::scientific, 16)
              .ptr};
}

static SmallVector<int64_t> findFixedSizes(StringRef text) {
  std::set<int64_t> sizes;
  while (!(text = text.split("tensor<").second).empty()) {
    // Those that end at this dimension. Without repeats, they are few.
    std::set<int64_t> products;
    do {
      int64_t size = 0;
      if (startsWithFormula(text)) {
        text = text.drop_front(firstLexeme(text).size());
        products.clear();
      } else if (!text.consumeInteger(10, size)) {
        std::set<int64_t> longer{size};
        for (int64_t product : products)
          if (std::optional<int64_t> next = llvm::checkedMul(product, size))
            longer.insert(*next);
        products = std::move(longer);
        sizes.insert(products.begin(), products.end());
      }
    } while (text.consume_front("x"));
  }
  return {sizes.begin(), sizes.end()};
}

namespace {
/// Writes a text out with numbers for its formulas.
class Substitution {
public:
  Substitution(StringRef source, TextProblemHandler onProblem)
      : source(source), rest(source), onProblem(onProblem) {}

  FailureOr<SpecializedText> run(StringRef option) {
    if (failed(readSizes(option)))
      return failure();
    for (copy(findSymbolic(rest)); !rest.empty(); copy(findSymbolic(rest)))
      if (failed(replace()))
        return failure();
    for (auto [name, size] : sizes)
      if (!size.isUsed)
        return fail("the module has no size named \"" + name + "\". " +
                    listUsedSizes());
    return SpecializedText{std::move(output),
                           findFixedSizes(source),
                           {values.begin(), values.end()}};
  }

private:
  struct Size {
    int64_t value = 0;
    bool isUsed = false;
  };

  std::string listUsedSizes() const {
    SmallVector<StringRef> names;
    for (auto [name, size] : sizes)
      if (size.isUsed)
        names.push_back(name);
    llvm::sort(names);
    return names.empty() ? "All its shapes are fixed"
                         : "It has: " + llvm::join(names, ", ");
  }

  LogicalResult readSizes(StringRef option) {
    SmallVector<StringRef> entries;
    option.split(entries, ',', -1, /*KeepEmpty=*/false);
    for (StringRef entry : entries) {
      auto [name, digits] = entry.split('=');
      int64_t value = 0;
      if (digits.trim().getAsInteger(10, value) || value < 1)
        return fail("expected each of the sizes to be NAME=N, with N above "
                    "zero, found \"" +
                    entry + "\"");
      int64_t first = sizes.insert({name.trim(), {value}}).first->second.value;
      if (first != value)
        return fail("the size \"" + name.trim() + "\" is given as both " +
                    Twine(first) + " and " + Twine(value));
    }
    return success();
  }

  std::optional<int64_t> lookup(StringRef name) {
    auto *found = sizes.find(name);
    if (found == sizes.end())
      return std::nullopt;
    found->second.isUsed = true;
    return found->second.value;
  }

  void copy(size_t length) {
    output += rest.take_front(length);
    rest = rest.substr(length);
  }

  LogicalResult fail(const Twine &message,
                     std::optional<size_t> offset = std::nullopt) const {
    onProblem(offset, message);
    return failure();
  }

  LogicalResult replace() {
    size_t place = source.size() - rest.size();
    auto find = [&](StringRef name) { return lookup(name); };
    if (rest.consume_front("$(")) {
      llvm::Expected<SizeNumber> number = consumeFormula(rest, find);
      if (!number)
        return fail(toString(number.takeError()), place);
      output += spell(*number);
      values.insert(std::visit([](auto any) { return float(any); }, *number));
      return success();
    }
    if (rest.consume_front("$require(")) {
      llvm::Expected<bool> holds = consumeComparison(rest, find);
      if (!holds)
        return fail(toString(holds.takeError()), place);
      if (!*holds)
        return fail("the sizes do not meet " +
                        source.drop_back(rest.size()).drop_front(place),
                    place);
      output += ' '; // Or its neighbours could join, as in `//`.
      return success();
    }
    if (rest.consume_front("$default("))
      return readDefault(place);
    rest = rest.drop_front();
    return replaceInString();
  }

  LogicalResult readDefault(size_t place) {
    size_t end = rest.find_first_of(")\n");
    auto [left, right] = rest.take_front(end).split('=');
    StringRef name = left.trim();
    int64_t value = 0;
    auto isInName = [](char c) { return llvm::isAlnum(c) || c == '_'; };
    if (!rest.substr(end).starts_with(")") || name.empty() ||
        !llvm::all_of(name, isInName) || right.trim().getAsInteger(10, value) ||
        value < 1)
      return fail("expected $default(NAME = N), with N above zero", place);
    sizes.insert({name, {value}}).first->second.isUsed = true;
    rest = rest.drop_front(end + 1);
    output += ' ';
    return success();
  }

  LogicalResult replaceInString() {
    do {
      if (!rest.starts_with("$("))
        copy(1);
      else if (failed(replace()))
        return failure();
      copy(findInString(rest, "\"$"));
    } while (rest.starts_with("$"));
    copy(1);
    return success();
  }

  StringRef source, rest;
  TextProblemHandler onProblem;
  llvm::MapVector<StringRef, Size> sizes;
  std::string output;
  std::set<float> values;
};

} // namespace

std::optional<SpecializedText> specializeText(StringRef source, StringRef sizes,
                                              TextProblemHandler onProblem) {
  return Substitution(source, onProblem).run(sizes);
}

static Location locate(StringRef source, std::optional<size_t> offset,
                       StringAttr file) {
  if (!offset)
    return UnknownLoc::get(file.getContext());
  StringRef before = source.take_front(*offset);
  size_t column = before.size() - (before.rfind('\n') + 1) + 1;
  return FileLineColLoc::get(file, before.count('\n') + 1, column);
}

OwningOpRef<ModuleOp> parseSymbolicText(ModuleOp carrier, StringRef sizes) {
  MLIRContext *context = carrier.getContext();
  auto text = carrier->getAttrOfType<StringAttr>(kSymbolicText);
  auto place = carrier.getLoc()->findInstanceOf<FileLineColLoc>();
  StringAttr file = place ? place.getFilename() : StringAttr::get(context);
  ScopedDiagnosticHandler showSizes(context, [&](Diagnostic &diagnostic) {
    if (!sizes.empty())
      diagnostic.attachNote(UnknownLoc::get(context)) << "with sizes=" << sizes;
    return failure();
  });

  StringRef source = text ? text.getValue() : "";
  std::optional<SpecializedText> specialized = specializeText(
      source, sizes, [&](std::optional<size_t> offset, const Twine &message) {
        emitError(locate(source, offset, file), message);
      });
  // The carrier's string hid this text from the check of the file.
  if (!specialized || failed(checkTextLimits(specialized->text, file)))
    return nullptr;
  auto parsed = parseSourceString<ModuleOp>(specialized->text, context, file);
  if (!parsed)
    return nullptr;
  (*parsed)->setAttr(names::kFixedSizes,
                     DenseI64ArrayAttr::get(context, specialized->fixedSizes));
  (*parsed)->setAttr(
      names::kVaryingNumbers,
      DenseF32ArrayAttr::get(context, specialized->valuesOfFormulas));
  return parsed;
}

namespace {
struct SpecializePass : impl::SpecializeBase<SpecializePass> {
  using SpecializeBase::SpecializeBase;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    // A module with no text is parsed too, as that refuses any `sizes`.
    OwningOpRef<ModuleOp> parsed = parseSymbolicText(module, sizes);
    if (!parsed)
      return signalPassFailure();
    if (!module->hasAttrOfType<StringAttr>(kSymbolicText))
      return markAllAnalysesPreserved();
    module->setLoc(parsed->getLoc());
    module->setAttrs((*parsed)->getAttrDictionary());
    module.getBodyRegion().takeBody(parsed->getBodyRegion());
  }
};
} // namespace
} // namespace ampc
