// Lets a pass take a `Target` as an option.

#ifndef AMPC_SUPPORT_TARGETOPTION_H
#define AMPC_SUPPORT_TARGETOPTION_H

#include "ampc/ABI/Target.h"
#include "llvm/Support/CommandLine.h"

namespace ampc {
inline llvm::raw_ostream &operator<<(llvm::raw_ostream &out, Target target) {
  return out << target.name();
}
} // namespace ampc

template <>
class llvm::cl::parser<ampc::Target> : public basic_parser<ampc::Target> {
public:
  using basic_parser::basic_parser;

  /// Returns true on an error.
  static bool parse(Option &option, StringRef, StringRef text,
                    ampc::Target &target) {
    std::optional<ampc::Target> found = ampc::Target::parse(text);
    if (!found)
      return option.error("expected cpu, sm_80, sm_89 or sm_90, found \"" +
                          text + "\"");
    target = *found;
    return false;
  }

  void printOptionDiff(const Option &option, const ampc::Target &,
                       const OptVal &, size_t width) const {
    printOptionNoValue(option, width);
  }
};

#endif // AMPC_SUPPORT_TARGETOPTION_H
