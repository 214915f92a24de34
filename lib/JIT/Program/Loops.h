// From two iterations of a loop's commands to the loop that repeats them.

#ifndef AMPC_LIB_JIT_PROGRAM_LOOPS_H
#define AMPC_LIB_JIT_PROGRAM_LOOPS_H

#include "ampc/ABI/Program.h"

namespace ampc {

/// The loop whose addresses go on moving as they do from its first iteration to
/// its second. Nothing if a command is of a kind that a loop cannot hold.
std::optional<runtime::Loop>
repeatIterations(int64_t count, const std::vector<runtime::Command> &first,
                 const std::vector<runtime::Command> &second);

} // namespace ampc

#endif // AMPC_LIB_JIT_PROGRAM_LOOPS_H
