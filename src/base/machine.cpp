#include "base/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "base/numbers.h"

namespace stretto::detail {
namespace {

namespace fs = std::filesystem;

// The folders of this process's cgroups and of their ancestors, in cgroup v1 and v2. A container
// sees its own cgroup at the top, whatever path it is told.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream list(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(list, id, ':') &&
                                          std::getline(list, controllers, ':') &&
                                          std::getline(list, path);) {
    const bool v2 = controllers.empty();
    if (!v2 && ("," + controllers + ",").find("," + controller + ",") == std::string::npos)
      continue;
    folders.push_back(root / "sys/fs/cgroup" / (v2 ? "" : controller));
    for (const fs::path& part : fs::path(path).relative_path()) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

// The number that the file starts with, or that follows the word `key` in it.
std::optional<double> number_in(const fs::path& file, const std::string& key = "") {
  std::ifstream in(file);
  for (std::string word; word != key && in >> word;) {
  }
  double number = 0;
  return in >> number ? std::optional(number) : std::nullopt;
}

double quota_in(const fs::path& folder) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    quota = number_in(folder / "cpu.cfs_quota_us").value_or(0);
    period = number_in(folder / "cpu.cfs_period_us").value_or(0);
  }
  return quota > 0 && period > 0 ? quota / period : 0;
}

}  // namespace

Machine Machine::read(const fs::path& root) {
  Machine machine;
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  for (std::size_t cpu = 0; cpu < machine.cpus.size(); ++cpu) {
    machine.cpus[cpu] = !known || CPU_ISSET(cpu, &allowed);
  }
  for (const fs::path& folder : cgroup_folders(root, "cpu")) {
    const double quota = quota_in(folder);
    if (quota > 0 && (machine.quota_cpus == 0 || quota < machine.quota_cpus)) {
      machine.quota_cpus = quota;
    }
  }
  const double l2_kib =
      number_in(root / "sys/devices/system/cpu/cpu0/cache/index2/size").value_or(0);
  machine.l2_bytes = l2_kib > 0 ? static_cast<std::size_t>(l2_kib) * kKiB : kMiB;
#if defined(__x86_64__)
  machine.distant_cores = __builtin_cpu_is("intel") != 0 && machine.l2_bytes >= kMiB;
#endif
  return machine;
}

std::size_t obtainable_bytes(const fs::path& root) {
  const fs::path meminfo = root / "proc/meminfo";
  const double swap = number_in(meminfo, "SwapFree:").value_or(0) * kKiB;
  double bytes = number_in(meminfo, "MemAvailable:").value_or(1e15) * kKiB;
  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    const auto stat = [&](const char* key) {
      return number_in(folder / "memory.stat", key).value_or(0);
    };
    // The file cache can be reclaimed, so it does not count as used.
    if (const auto limit = number_in(folder / "memory.max")) {
      bytes = std::min(bytes, *limit - stat("anon") - stat("shmem"));
    } else if (const auto v1_limit = number_in(folder / "memory.limit_in_bytes")) {
      bytes = std::min(bytes, *v1_limit - stat("total_rss") - stat("total_shmem"));
    }
  }
  return static_cast<std::size_t>(std::max(bytes, 0.0) + swap);
}

}  // namespace stretto::detail
