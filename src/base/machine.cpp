#include "base/machine.h"

#include <sched.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>
#include <system_error>
#include <utility>

#include "base/numbers.h"

namespace stretto::detail {
namespace {

namespace fs = std::filesystem;

// The folders of this process's cgroups and of their ancestors, in cgroup v1 and v2. The top folder
// is included because a container sees its own cgroup there, whatever path /proc gives.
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
  std::string word;
  while (word != key) {
    if (!(in >> word)) return std::nullopt;
  }
  double number = 0;
  return in >> number ? std::optional(number) : std::nullopt;
}

// Reads the kernel's format for a set of CPUs, such as "0-3,8". A missing file gives no CPUs.
std::set<int> cpu_list_in(const fs::path& file) {
  std::set<int> cpus;
  std::ifstream in(file);
  for (int first = 0; in >> first;) {
    int last = first;
    if (in.get() == '-') {
      in >> last;
      in.ignore();  // The comma.
    }
    for (int cpu = first; cpu <= last; ++cpu) cpus.insert(cpu);
  }
  return cpus;
}

// One cgroup's CPU quota, in CPUs; 0 if it has none.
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
      // Each container sees its cgroup at the same path, but under the kernel's own inode number.
      struct stat status = {};
      if (stat(folder.c_str(), &status) == 0) machine.quota_cgroup = status.st_ino;
    }
  }
  // sysconf(_SC_LEVEL2_CACHE_SIZE) is of no use here, because it reports nothing on Arm.
  const double l2_kib =
      number_in(root / "sys/devices/system/cpu/cpu0/cache/index2/size").value_or(0);
  machine.l2_bytes = l2_kib > 0 ? static_cast<std::size_t>(l2_kib) * kKiB : kMiB;
  return machine;
}

std::vector<std::set<int>> numa_nodes(const std::set<int>& cpus, const fs::path& root) {
  std::vector<std::set<int>> nodes;
  std::error_code no_such_folder;
  for (const auto& entry :
       fs::directory_iterator(root / "sys/devices/system/node", no_such_folder)) {
    std::set<int> node = cpu_list_in(entry.path() / "cpulist");
    std::erase_if(node, [&](int cpu) { return !cpus.contains(cpu); });
    if (!node.empty()) nodes.push_back(std::move(node));
  }
  if (nodes.empty()) return {cpus};
  std::ranges::sort(nodes, {}, [](const std::set<int>& node) { return *node.begin(); });
  return nodes;
}

int count_cores(const std::set<int>& cpus, const fs::path& root) {
  std::set<int> cores;  // Each core is known by its lowest hardware thread.
  for (const int cpu : cpus) {
    const fs::path folder = root / "sys/devices/system/cpu" / ("cpu" + std::to_string(cpu));
    const std::set<int> siblings = cpu_list_in(folder / "topology/thread_siblings_list");
    cores.insert(siblings.empty() ? cpu : *siblings.begin());
  }
  return static_cast<int>(cores.size());
}

std::size_t obtainable_bytes(const fs::path& root) {
  const fs::path meminfo = root / "proc/meminfo";
  double swap = number_in(meminfo, "SwapFree:").value_or(0) * kKiB;
  double memory = number_in(meminfo, "MemAvailable:").value_or(1e15) * kKiB;
  double both = memory + swap;
  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    const auto used = [&](const char* key) {
      return number_in(folder / "memory.stat", key).value_or(0);
    };
    // The file cache can be reclaimed, so it does not count as used.
    if (const auto limit = number_in(folder / "memory.max")) {
      memory = std::min(memory, *limit - used("anon") - used("shmem"));
    }
    if (const auto limit = number_in(folder / "memory.swap.max")) {
      swap = std::min(swap, *limit - number_in(folder / "memory.swap.current").value_or(0));
    }
    // Version 1 has one limit for memory, and one for memory and swap together.
    const double resident = used("total_rss") + used("total_shmem");
    if (const auto limit = number_in(folder / "memory.limit_in_bytes")) {
      memory = std::min(memory, *limit - resident);
      if (number_in(folder / "memory.swappiness") == 0) swap = 0;
    }
    if (const auto limit = number_in(folder / "memory.memsw.limit_in_bytes")) {
      both = std::min(both, *limit - resident - used("total_swap"));
    }
  }
  both = std::min(both, std::max(memory, 0.0) + std::max(swap, 0.0));
  return static_cast<std::size_t>(std::max(both, 0.0));
}

}  // namespace stretto::detail
