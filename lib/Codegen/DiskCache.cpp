#include "DiskCache.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/BLAKE3.h"
#include "llvm/Support/CachePruning.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Process.h"

#include <link.h>
#include <unistd.h>

using namespace llvm;

// The linker's name for the start of this library.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" __attribute__((visibility("hidden"))) const ElfW(Ehdr) __ehdr_start;

namespace ampc::codegen {

std::string digestOf(StringRef text) {
  return toHex(BLAKE3::hash<16>(arrayRefFromStringRef(text)));
}

/// The library's notes, among which is the hash that the linker took of it.
static std::string identifyBuild() {
  const auto *start = reinterpret_cast<const char *>(&__ehdr_start);
  const auto *headers =
      reinterpret_cast<const ElfW(Phdr) *>(start + __ehdr_start.e_phoff);
  std::string notes;
  for (const ElfW(Phdr) &header : ArrayRef(headers, __ehdr_start.e_phnum))
    if (header.p_type == PT_NOTE)
      notes.append(start + header.p_vaddr, header.p_filesz);
  return notes;
}

DiskCache::DiskCache() {
  if (std::optional<std::string> given = sys::Process::GetEnv("AMPC_CACHE_DIR"))
    folder = *given;
  else if (sys::path::cache_directory(folder))
    sys::path::append(folder, "ampc");
  // Ignore a folder that others can write to: they could run code in this
  // process through it.
  if (sys::fs::file_status status;
      !folder.empty() && !sys::fs::status(folder, status) &&
      (status.getUser() != geteuid() ||
       (status.permissions() & sys::fs::others_write)))
    folder.clear();
}

std::string DiskCache::pathOf(StringRef key) const {
  static const std::string build = identifyBuild();
  // LLVM prunes only files with this prefix.
  return (folder + "/llvmcache-" + digestOf(build + key.str())).str();
}

// A file starts with three lines: the digest of all that follows, the symbol,
// and the facts. Then comes the code.

std::optional<MachineCode> DiskCache::find(StringRef key) const {
  if (folder.empty())
    return std::nullopt;
  auto file = MemoryBuffer::getFile(pathOf(key));
  if (!file)
    return std::nullopt;
  auto [digest, content] = (*file)->getBuffer().split('\n');
  if (digest != digestOf(content))
    return std::nullopt;
  auto [symbol, rest] = content.split('\n');
  auto [facts, text] = rest.split('\n');
  MachineCode code{symbol.str(), {}, text.str()};
  for (StringRef fact : split(facts, ' '))
    fact.getAsInteger(10, code.facts.emplace_back());
  return code;
}

void DiskCache::store(StringRef key, const MachineCode &code) const {
  if (folder.empty() ||
      sys::fs::create_directories(folder, true, sys::fs::owner_all))
    return;
  std::string content;
  raw_string_ostream stream(content);
  stream << code.symbol << '\n';
  interleave(code.facts, stream, " ");
  stream << '\n' << code.text;

  // Writes a file and renames it. LLVM's TempFile would install signal handlers
  // in the host's process.
  std::string path = pathOf(key);
  SmallString<0> partial;
  int descriptor = 0;
  if (sys::fs::createUniqueFile(path + "-%%%%%%%%", descriptor, partial))
    return;
  raw_fd_ostream file(descriptor, /*shouldClose=*/true);
  file << digestOf(content) << '\n' << content;
  file.close();
  if (file.has_error() || sys::fs::rename(partial, path))
    std::ignore = sys::fs::remove(partial);
  file.clear_error();
}

void DiskCache::prune() const {
  CachePruningPolicy policy;
  policy.Expiration = std::chrono::days(30);
  // Limiting the cache to a percentage of the disk would make LLVM query the
  // free space, and end the process if that failed.
  policy.MaxSizePercentageOfAvailableSpace = 0;
  policy.MaxSizeFiles = 20000;
  pruneCache(folder, policy);
}

} // namespace ampc::codegen
