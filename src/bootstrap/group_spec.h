#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shm/liveness.h"
#include "stretto/group.h"
#include "transport/net/two_sided.h"

namespace stretto::detail {

class Runtime;
struct Tuning;

// What a rank asks for when it joins a group.
struct GroupSpec {
  int rank = 0;
  int size = 0;
  GroupOptions options = {};
  std::vector<int> global_ranks = {};  // Empty means 0, 1, 2 and so on.
  // For a set-up through a store: the numeric address or the interface from which this rank reaches
  // other hosts, or empty if that is not known. It is given the address of such a host, if any.
  std::function<std::string(const std::string& peer)> own_network_address = {};
  // For a set-up through a store: what the launcher knows of a rank that no other has met yet.
  std::function<ExitState(int rank)> state_at_launcher = {};
  // False if the group has an engine of its own, which only STRETTO_NETWORK=ucx overrides.
  bool prefers_ucx = true;
  std::string bundled_ucx = {};  // The file of a UCX to load if the system has none.
  bool takes_cuda = false;       // Whether this rank can take the group's calls on a GPU.
  // Tests give each rank a runtime of its own. The default is the process's.
  std::function<Runtime&()> runtime = {};
  // Tests shrink the thresholds, alike on all ranks. The set-up then measures none. Subgroups
  // inherit it.
  void (*adjust_tuning)(Tuning& tuning, int size) = nullptr;
};

// Gives every rank's value to every rank. All ranks call it, and it blocks.
using AllGather = std::function<std::vector<std::string>(const std::string& own)>;

// Connects all ranks of a group that spans hosts and does not use UCX. `key` is new, and the same
// on all ranks. The message of an Error from it starts with "could not".
using Connect =
    std::function<std::unique_ptr<TwoSided>(const std::string& key, const AllGather& all_gather)>;

}  // namespace stretto::detail
