// The matrix ops that are widened because they failed in 16 bits.

#ifndef AMPC_ABI_REPAIRS_H
#define AMPC_ABI_REPAIRS_H

#include <compare>
#include <map>
#include <string>
#include <string_view>

namespace ampc {

/// Each includes the one before it.
enum class Repair { None, WidenResult, Widen };

/// The pipeline option that makes the repair, which is also its stored name.
constexpr const char *nameOf(Repair repair) {
  return repair == Repair::Widen         ? "widen"
         : repair == Repair::WidenResult ? "widen-result"
                                         : "";
}

/// Gives `None` for any other name.
constexpr Repair repairNamed(std::string_view name) {
  for (Repair repair : {Repair::Widen, Repair::WidenResult})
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
  /// Whether the op has that repair, or a wider one.
  bool covers(const std::string &op, Repair repair) const {
    auto found = byOp.find(op);
    return repair <= (found == byOp.end() ? Repair::None : found->second);
  }
  /// Returns whether the op is now wider than it was.
  bool add(const std::string &op, Repair repair) {
    if (covers(op, repair))
      return false;
    byOp[op] = repair;
    return true;
  }
  void add(const Repairs &others) {
    for (const auto &[op, repair] : others)
      add(op, repair);
  }

  using Map = std::map<std::string, Repair>;
  Map::const_iterator begin() const { return byOp.begin(); }
  Map::const_iterator end() const { return byOp.end(); }
  auto operator<=>(const Repairs &) const = default;

private:
  Map byOp;
};

} // namespace ampc

#endif // AMPC_ABI_REPAIRS_H
