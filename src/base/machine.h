#pragma once

// What this machine offers to this process: its CPUs and their topology, and its memory. The C++
// and the Python code both learn these here. In every function `root` stands for "/", so that tests
// can supply their own /proc and /sys.

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <set>
#include <vector>

#include "stretto/export.h"

namespace stretto::detail {

// The CPUs that this process may use. It is plain data, so peers can read it in shared memory.
struct STRETTO_API Machine {
  std::bitset<1024> cpus;          // The affinity mask.
  double quota_cpus = 0;           // The tightest cgroup CPU quota; 0 when there is none.
  std::uint64_t quota_cgroup = 0;  // Equal for the processes that share that quota.
  std::size_t l2_bytes = 0;
  // True if reading another core's cache is no faster than reading memory, as on Intel's server
  // processors.
  bool distant_cores = false;

  static Machine read(const std::filesystem::path& root = "/");
};

// Divides `cpus` by NUMA node, leaving out the nodes that have none of them. The nodes are sorted
// by their lowest CPU. Where the kernel lists no nodes, all of `cpus` are one node.
STRETTO_API std::vector<std::set<int>> numa_nodes(const std::set<int>& cpus,
                                                  const std::filesystem::path& root = "/");

// Counts the physical cores that `cpus` lie on. The hardware threads of one core count once.
STRETTO_API int count_cores(const std::set<int>& cpus, const std::filesystem::path& root = "/");

// The most memory that this process could still get, given the machine's and its cgroups' limits.
STRETTO_API std::size_t obtainable_bytes(const std::filesystem::path& root = "/");

}  // namespace stretto::detail
