// Machine code that outlasts the process. The cache only saves time, so a file
// that cannot be read or written, or is damaged, counts as absent.

#ifndef AMPC_CODEGEN_DISKCACHE_H
#define AMPC_CODEGEN_DISKCACHE_H

#include "Common/MachineCode.h"

namespace ampc::codegen {

class DiskCache {
public:
  /// Uses the folder that AMPC_CACHE_DIR names, or else the user's cache
  /// folder.
  DiskCache();

  /// `key` must describe all that the code depends on, except the build of
  /// ampc.
  std::optional<MachineCode> find(llvm::StringRef key) const;
  void store(llvm::StringRef key, const MachineCode &code) const;
  /// Removes files that are old or too many, unless that was done lately.
  void prune() const;

private:
  std::string pathOf(llvm::StringRef key) const;

  /// Empty if the cache is off.
  llvm::SmallString<0> folder;
};

/// A hash of the text, as 32 hexadecimal digits.
std::string digestOf(llvm::StringRef text);

} // namespace ampc::codegen

#endif // AMPC_CODEGEN_DISKCACHE_H
