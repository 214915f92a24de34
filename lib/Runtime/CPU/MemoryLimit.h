// How much memory this process may have.

#ifndef AMPC_RUNTIME_CPU_MEMORYLIMIT_H
#define AMPC_RUNTIME_CPU_MEMORYLIMIT_H

#include <filesystem>

namespace ampc::runtime::cpu {

/// Lowers a machine's bytes of memory and swap to the limits of the process's
/// control groups, and returns their sum. `root` holds `proc` and `sys`.
size_t limitByControlGroups(size_t memory, size_t swap,
                            const std::filesystem::path &root);

/// The bytes of memory and swap that this process may use now, on this machine.
size_t usableMemory();

/// How many more of them it could take now.
size_t availableMemory();

} // namespace ampc::runtime::cpu

#endif // AMPC_RUNTIME_CPU_MEMORYLIMIT_H
