#include "MemoryLimit.h"

#include <algorithm>
#include <fstream>
#include <optional>
#include <sys/sysinfo.h>

namespace ampc::runtime::cpu {

using std::filesystem::path;

/// Lowers `bytes` to the limit in `file` of the control group and of each of
/// its ancestors. A container may see only its own group, at the mount itself,
/// while `group` is that group's path on the host.
static void lower(size_t &bytes, const path &mount, const path &group,
                  const char *file) {
  path folder = mount;
  for (const path &name : group) {
    folder /= name.relative_path();
    // With no limit, the file is missing or says `max`.
    if (size_t limit = 0; std::ifstream(folder / file) >> limit)
      bytes = std::min(bytes, limit);
  }
}

size_t limitByControlGroups(size_t memory, size_t swap, const path &root) {
  size_t both = SIZE_MAX;
  path mount = root / "sys/fs/cgroup";
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, group;
       std::getline(groups, id, ':') &&
       std::getline(groups, controllers, ':') && std::getline(groups, group);) {
    if (controllers.empty()) { // Version 2.
      lower(memory, mount, group, "memory.max");
      lower(swap, mount, group, "memory.swap.max");
    } else if (("," + controllers + ",").find(",memory,") !=
               std::string::npos) {
      lower(memory, mount / "memory", group, "memory.limit_in_bytes");
      lower(both, mount / "memory", group, "memory.memsw.limit_in_bytes");
    }
  }
  return std::min(memory + swap, both);
}

size_t usableMemory() {
  struct sysinfo machine{};
  if (sysinfo(&machine) != 0)
    return SIZE_MAX;
  return limitByControlGroups(machine.totalram * machine.mem_unit,
                              machine.totalswap * machine.mem_unit, "/");
}

/// From a line such as `MemAvailable: 123 kB`.
static std::optional<size_t> readBytes(const char *file, std::string_view key) {
  std::ifstream lines(file);
  for (std::string word; lines >> word;)
    if (size_t kibibytes = 0; word == key && lines >> kibibytes)
      return kibibytes << 10;
  return std::nullopt;
}

size_t availableMemory() {
  // A group's own usage counts the page cache, which gives way.
  size_t limit = usableMemory();
  limit -=
      std::min(limit, readBytes("/proc/self/status", "RssAnon:").value_or(0));
  std::optional<size_t> memory = readBytes("/proc/meminfo", "MemAvailable:");
  size_t swap = readBytes("/proc/meminfo", "SwapFree:").value_or(0);
  return memory ? std::min(limit, *memory + swap) : limit;
}

} // namespace ampc::runtime::cpu
