#pragma once

// What this machine offers to this process: its CPUs and their topology, and its memory. The C++
// and the Python code both learn these here. In every function `root` stands for "/", so that tests
// can supply their own /proc and /sys.

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <limits>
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

  static Machine read(const std::filesystem::path& root = "/");
};

// The sizes from which zero-copy and cross-memory attach are faster than staging through shared
// memory. The set-up of a group measures them.
struct Crossovers {
  static constexpr std::size_t kNever = std::numeric_limits<std::size_t>::max();

  bool are_measured = false;
  std::size_t zero_copy = 0;          // The bytes of a segment. Zero keeps the derived threshold.
  std::size_t cross_memory = kNever;  // The bytes of a rank's segments together.
};
// A group of two stages differently (see Channel), so a process keeps one measurement for such
// groups, and one for all larger ones.
struct KnownCrossovers {
  Crossovers& of_group(std::size_t size) { return size == 2 ? of_pairs : of_larger_groups; }

  Crossovers of_pairs;
  Crossovers of_larger_groups;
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
