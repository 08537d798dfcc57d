#pragma once

#include "collectives/host_communicator.h"
#include "hosts/network.h"
#include "hosts/topology.h"

namespace stretto::detail {

// A group whose ranks are spread over several hosts: the group of this host's ranks, the network,
// and what is known of the other ranks. The local group's GroupState say whether it has failed.
class MultiHostGroup {
 public:
  // A stream's collectives. Only the holder of its queue changes it.
  struct Line {
    Channel* local = nullptr;
    std::uint64_t key = 0;
    bool named = false;
    record::Label label;
    std::atomic<std::uint64_t> calls = 0;
    std::uint64_t parts = 0;
  };

  // Blocks until this host's ranks have met.
  explicit MultiHostGroup(const Setup& setup);
  ~MultiHostGroup();
  MultiHostGroup(const MultiHostGroup&) = delete;
  MultiHostGroup& operator=(const MultiHostGroup&) = delete;

  Line& line_of(StreamId stream);

  bool is_local(int other) const { return topology.host_of(other) == host; }
  int global(int other) const { return other < 0 ? other : setup.global_ranks[other]; }
  std::vector<int> global(std::vector<int> ranks) const;
  Signature global(Signature signature) const {
    signature.root = global(signature.root);
    return signature;
  }
  // `host "a" (ranks 0-1)`.
  std::string name_of_host(int number) const;

  void send(int to, MatchKey key, const NetBuffer& buffer,
            const std::shared_ptr<Outbox>& outbox = {}) const;
  std::optional<NetBuffer> take(int from, MatchKey key) const;
  // The senders are ranks of this group.
  std::deque<Network::Message> take_mail() const;

  // How a rank went, if nothing more will come from it. kRunning means that it has left the group.
  std::optional<ExitState> fate_of(int other) const;

  // Fails the group on all hosts unless it has failed already, and returns the first cause.
  Error fail(const Error& cause);
  void close();

  // Asks a rank how many calls it has started on a line. The answer comes on kAnswer, under the
  // number that this returns, and has a sentence about the rank after the count.
  std::uint64_t ask(const std::vector<int>& ranks, std::uint64_t line);

  const Setup setup;
  Runtime& runtime;
  Network& network;
  const int rank;
  const int size;
  const Topology topology;
  const int host;
  // Drawn before the ranks meet, so that a failed attempt uses one up on every host.
  const std::uint64_t group_key;
  const std::shared_ptr<HostCommunicator> local;
  GroupState& members;
  // Both are set before the program's first call.
  bool set_up = false;
  bool loose_dtypes = false;

 private:
  void hear(const Network::Message& notice);
  void tell_remote_ranks(ControlMessage notice, const NetBuffer& buffer) const;

  std::map<int, int> rank_at_;  // By address.
  std::vector<std::atomic<bool>> closed_;
  std::atomic<bool> told_ = false;  // The other hosts know that it has failed, or is closed here.
  std::atomic<std::uint64_t> questions_ = 0;
  std::mutex mutex_;
  std::map<std::uint64_t, Line> lines_;
};

// Of the ranks at these addresses.
Topology topology_of(const Setup& setup);

}  // namespace stretto::detail
