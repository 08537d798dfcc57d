#pragma once

#include <bitset>
#include <cstddef>
#include <filesystem>

#include "stretto/export.h"

namespace stretto::detail {

// What this process may use. Plain data, so that peers can read it.
struct STRETTO_API Machine {
  std::bitset<1024> cpus;  // The affinity mask.
  double quota_cpus = 0;   // The tightest cgroup CPU quota; 0 when there is none.
  std::size_t l2_bytes = 0;
  // Reading another core's cache is no faster than reading memory, as on Intel's server meshes.
  bool distant_cores = false;

  // `root` stands for "/".
  static Machine read(const std::filesystem::path& root = "/");
};

// The most memory that could still be had, given the machine and the cgroup limits.
STRETTO_API std::size_t obtainable_bytes(const std::filesystem::path& root = "/");

}  // namespace stretto::detail
