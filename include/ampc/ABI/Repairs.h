// The matrix ops that are widened or rescaled because they failed in 16 bits
// or in 8.

#ifndef AMPC_ABI_REPAIRS_H
#define AMPC_ABI_REPAIRS_H

#include <array>
#include <charconv>
#include <compare>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace ampc {

/// Each widening includes the one before it. `Scale` stands apart: it gives the
/// op's gradients a power of two on top of the loss scale.
enum class Repair { None, RowScales, NoFp8, WidenResult, Widen, Scale };

inline constexpr std::array kRepairs{Repair::RowScales, Repair::NoFp8,
                                     Repair::WidenResult, Repair::Widen,
                                     Repair::Scale};

/// The pipeline option that makes the repair, which is also its stored name.
constexpr const char *nameOf(Repair repair) {
  constexpr std::array kNames{"",      "row-scales", "no-fp8", "widen-result",
                              "widen", "scale"};
  return kNames.at(size_t(repair));
}

/// Gives `None` for any other name.
constexpr Repair repairNamed(std::string_view name) {
  for (Repair repair : kRepairs)
    if (name == nameOf(repair))
      return repair;
  return Repair::None;
}

/// Whether the text has the form of a matrix op's name, such as "head.0#1".
constexpr bool isMatrixOpName(std::string_view name) {
  constexpr std::string_view kAllowed = "abcdefghijklmnopqrstuvwxyz"
                                        "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
                                        "0123456789_.%#";
  return name.find('#') != name.npos &&
         name.find_first_not_of(kAllowed) == name.npos;
}

class Repairs {
public:
  /// Both that power of two and its inverse are normal f32 numbers.
  static constexpr int kMostExponent = 120;

  /// A repair as it is stored, and as the pipeline option KIND=SUBJECT. The
  /// subject is an op's name, and for a scale also its exponent: "head#0:20".
  struct Entry {
    std::string subject;
    Repair kind;
  };

  /// Whether the op has that widening, or a wider one.
  bool covers(const std::string &op, Repair widening) const {
    auto found = widenings.find(op);
    return widening <=
           (found == widenings.end() ? Repair::None : found->second);
  }
  /// Returns whether the op is now wider than it was.
  bool widen(const std::string &op, Repair widening) {
    if (covers(op, widening))
      return false;
    widenings[op] = widening;
    return true;
  }

  int exponentOf(const std::string &op, int otherwise = 0) const {
    auto found = exponents.find(op);
    return found == exponents.end() ? otherwise : found->second;
  }
  /// A zero is kept, as it may have to replace a program's own exponent.
  void scale(const std::string &op, int exponent) { exponents[op] = exponent; }

  /// Returns false, and adds nothing, if the entry is malformed.
  bool add(const Entry &entry) {
    bool isScale = entry.kind == Repair::Scale;
    std::string op =
        entry.subject.substr(0, isScale ? entry.subject.find(':') : SIZE_MAX);
    if (entry.kind == Repair::None || !isMatrixOpName(op) ||
        (isScale && op == entry.subject))
      return false;
    if (!isScale) {
      widen(op, entry.kind);
      return true;
    }
    const char *end = entry.subject.data() + entry.subject.size();
    unsigned exponent = 0;
    auto parsed = std::from_chars(&entry.subject[op.size() + 1], end, exponent);
    if (parsed.ec != std::errc() || parsed.ptr != end ||
        exponent > kMostExponent)
      return false;
    scale(op, int(exponent));
    return true;
  }
  /// Where both scale an op, `later` holds.
  void add(const Repairs &later) {
    for (const auto &[op, widening] : later.widenings)
      widen(op, widening);
    for (const auto &[op, exponent] : later.exponents)
      scale(op, exponent);
  }

  std::vector<Entry> entries() const {
    std::vector<Entry> all;
    all.reserve(widenings.size() + exponents.size());
    for (const auto &[op, widening] : widenings)
      all.push_back({op, widening});
    for (const auto &[op, exponent] : exponents)
      all.push_back({op + ":" + std::to_string(exponent), Repair::Scale});
    return all;
  }

  auto operator<=>(const Repairs &) const = default;

private:
  std::map<std::string, Repair> widenings;
  std::map<std::string, int> exponents;
};

} // namespace ampc

#endif // AMPC_ABI_REPAIRS_H
