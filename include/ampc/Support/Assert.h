// Checks the compiler's own invariants, in every build.
//
// `assert` would abort the host, and LLVM's headers need `NDEBUG` to match the
// LLVM that is linked. A failure here becomes an error of the one compilation,
// as FatalErrors.h explains.

#ifndef AMPC_SUPPORT_ASSERT_H
#define AMPC_SUPPORT_ASSERT_H

#include "llvm/ADT/Twine.h"
#include "llvm/Support/ErrorHandling.h"

namespace ampc {

inline void assertThat(bool holds, const char *invariant) {
  if (!holds)
    llvm::report_fatal_error(llvm::Twine("ampc has a bug: it expects that ") +
                                 invariant,
                             /*gen_crash_diag=*/false);
}

} // namespace ampc

#endif // AMPC_SUPPORT_ASSERT_H
