#include "SizeFormula.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CheckedArithmetic.h"
#include "llvm/Support/SaveAndRestore.h"

#include <cmath>
#include <compare>

using namespace llvm;
using namespace ampc;

static double toReal(SizeNumber number) {
  return std::visit([](auto value) { return double(value); }, number);
}

static std::partial_ordering order(SizeNumber a, SizeNumber b) {
  return a.index() == b.index() ? a <=> b : toReal(a) <=> toReal(b);
}

static std::optional<int64_t> integerPower(int64_t base, int64_t exponent) {
  if (exponent == 0)
    return 1;
  std::optional<int64_t> root = integerPower(base, exponent / 2);
  std::optional<int64_t> square = root ? checkedMul(*root, *root) : root;
  return square && exponent % 2 != 0 ? checkedMul(*square, base) : square;
}

namespace {
/// Recursive descent. After a problem every rule returns a dummy, and only the
/// first problem is kept.
class Evaluator {
public:
  Evaluator(StringRef &text, SizeLookup lookup) : text(text), lookup(lookup) {}

  SizeNumber sum() {
    SizeNumber value = product();
    while (std::optional<StringRef> op = acceptAny({"+", "-"}))
      value = apply(*op, value, product());
    return value;
  }

  bool comparison() {
    SizeNumber left = sum();
    std::optional<StringRef> op = acceptAny({"==", "!=", "<=", ">=", "<", ">"});
    if (!op)
      fail("expected one of ==, !=, <, <=, > and >=");
    std::partial_ordering found = order(left, sum());
    if (!op || *op == "!=")
      return std::is_neq(found);
    if (std::is_eq(found))
      return op->ends_with("=");
    return op->starts_with(std::is_lt(found) ? "<" : ">");
  }

  template <typename T>
  Expected<T> finish(T value) {
    close();
    if (!problem.empty())
      return createStringError(problem);
    return value;
  }

private:
  SizeNumber fail(const Twine &message) {
    if (problem.empty())
      problem = message.str();
    return 1;
  }

  std::optional<StringRef> acceptAny(ArrayRef<StringRef> tokens) {
    text = text.ltrim(" \t");
    for (StringRef token : tokens)
      if (problem.empty() && text.consume_front(token))
        return token;
    return std::nullopt;
  }
  bool accept(StringRef token) { return acceptAny(token).has_value(); }

  void close() {
    if (!accept(")"))
      fail("expected an operator or ')' in a formula of sizes");
  }

  SizeNumber checked(std::optional<int64_t> value) {
    return value ? SizeNumber(*value) : fail("a formula of sizes overflows");
  }
  SizeNumber finite(double value) {
    return std::isfinite(value) ? SizeNumber(value)
                                : fail("a formula of sizes is not finite");
  }
  SizeNumber whole(double value) {
    return std::abs(value) < 0x1p63 ? SizeNumber(int64_t(value))
                                    : checked(std::nullopt);
  }

  SizeNumber applyToIntegers(StringRef op, int64_t a, int64_t b) {
    if (op == "+" || op == "-")
      return checked(op == "+" ? checkedAdd(a, b) : checkedSub(a, b));
    if (op == "*" || op == "**")
      return checked(op == "*" ? checkedMul(a, b) : integerPower(a, b));
    if (b == -1) // The hardware traps on the lowest integer over this.
      return op == "%" ? SizeNumber(0) : checked(checkedMul(a, b));
    bool roundedUp = a % b != 0 && (a < 0) != (b < 0);
    return op == "%" ? (a % b) + (roundedUp ? b : 0)
                     : (a / b) - int64_t(roundedUp);
  }

  SizeNumber apply(StringRef op, SizeNumber a, SizeNumber b) {
    double x = toReal(a), y = toReal(b);
    if (y == 0 && (op.starts_with("/") || op == "%"))
      return fail("a formula of sizes divides by zero");
    const int64_t *left = std::get_if<int64_t>(&a);
    const int64_t *right = std::get_if<int64_t>(&b);
    if (left && right && op != "/" && (op != "**" || y >= 0))
      return applyToIntegers(op, *left, *right);
    if (op == "+" || op == "-")
      return finite(op == "+" ? x + y : x - y);
    if (op == "*" || op == "/")
      return finite(op == "*" ? x * y : x / y);
    if (op == "**")
      return finite(std::pow(x, y));
    return fail("expected integers on both sides of " + op);
  }

  SizeNumber product() {
    SizeNumber value = factor();
    while (std::optional<StringRef> op = acceptAny({"*", "//", "/", "%"}))
      value = apply(*op, value, factor());
    return value;
  }

  SizeNumber factor() {
    constexpr int kDeepest = 200;
    SaveAndRestore nested(depth, depth + 1);
    if (depth > kDeepest)
      return fail("a formula of sizes is nested too deeply");
    if (accept("-"))
      return apply("*", -1, factor());
    SizeNumber base = atom();
    return accept("**") ? apply("**", base, factor()) : base;
  }

  StringRef takeWord() {
    StringRef word =
        text.take_while([](char c) { return isAlnum(c) || c == '_'; });
    text = text.drop_front(word.size());
    return word;
  }

  SizeNumber literal() {
    StringRef start = text;
    takeWord();
    if (text.consume_front("."))
      takeWord();
    if (start.drop_back(text.size()).ends_with("e") &&
        (text.consume_front("-") || text.consume_front("+")))
      takeWord();
    StringRef spelling = start.drop_back(text.size());
    if (int64_t integer = 0; all_of(spelling, isDigit))
      return spelling.getAsInteger(10, integer) ? checked(std::nullopt)
                                                : SizeNumber(integer);
    double real = 0;
    return spelling.getAsDouble(real)
               ? fail("expected a number, found " + spelling)
               : finite(real);
  }

  SizeNumber call(StringRef name) {
    SizeNumber value = sum();
    if (name == "min" || name == "max") {
      while (accept(","))
        if (SizeNumber next = sum();
            std::is_lt(order(next, value)) == (name == "min"))
          value = next;
      return value;
    }
    double x = toReal(value);
    if (name == "float" || name == "sqrt")
      return finite(name == "sqrt" ? std::sqrt(x) : x);
    if (name != "floor" && name != "ceil")
      return fail("expected one of min, max, floor, ceil, float and sqrt, "
                  "found " +
                  name);
    if (std::holds_alternative<int64_t>(value))
      return value;
    return whole(name == "floor" ? std::floor(x) : std::ceil(x));
  }

  SizeNumber atom() {
    if (!text.empty() && isDigit(text.front()))
      return literal();
    StringRef name = takeWord();
    if (accept("(")) {
      SizeNumber value = name.empty() ? sum() : call(name);
      close();
      return value;
    }
    if (name.empty())
      return fail("expected a size or a number in a formula of sizes");
    if (std::optional<int64_t> size = lookup(name))
      return *size;
    return fail("the size \"" + name +
                "\" has no value: add it to the options, as in sizes=" + name +
                "=8, or write $default(" + name + " = 8) before its first use");
  }

  StringRef &text;
  SizeLookup lookup;
  std::string problem;
  int depth = 0;
};
} // namespace

Expected<SizeNumber> ampc::consumeFormula(StringRef &text, SizeLookup lookup) {
  Evaluator evaluator(text, lookup);
  return evaluator.finish(evaluator.sum());
}

Expected<bool> ampc::consumeComparison(StringRef &text, SizeLookup lookup) {
  Evaluator evaluator(text, lookup);
  return evaluator.finish(evaluator.comparison());
}
