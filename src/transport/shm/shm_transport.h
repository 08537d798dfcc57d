#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "kernels/parallel.h"
#include "transport/shm/shm_peers.h"
#include "transport/transport.h"

namespace stretto::detail {

class Channel;

// Moves a group's bytes among its ranks on this host: collectives through Channels, and packets
// through rings. In a group that spans hosts, the channels serve this host's part of a collective.
class ShmTransport final : public Transport {
 public:
  // The pairing of `peers` must be complete.
  ShmTransport(Runtime& runtime, GroupState& group, ShmPeers& peers, const Tuning& tuning);
  ~ShmTransport() override;
  ShmTransport(const ShmTransport&) = delete;
  ShmTransport& operator=(const ShmTransport&) = delete;

  Runtime& runtime() const { return runtime_; }
  GroupState& group() const { return group_; }
  ShmPeers& peers() const { return peers_; }
  const Tuning& tuning() const { return tuning_; }
  // Only for the set-up, which may raise `zero_copy` and change `cross_memory` between its calls.
  Tuning& tuning_in_set_up() { return tuning_; }
  const ParallelKernels& kernels() const { return kernels_; }

  // Opens the stream's channel on first use. Any thread may call it.
  Channel& channel_of(StreamId stream);

  bool reaches(int rank) const override { return group_.is_local(rank); }
  std::unique_ptr<Link> open_link(int rank, const Tuning& tuning) override;
  void wake_on_packet(Sleepers who) override { peers_.own().wake_on_packet.set(who); }

 private:
  Runtime& runtime_;
  GroupState& group_;
  ShmPeers& peers_;
  Tuning tuning_;
  ParallelKernels kernels_;

  std::mutex mutex_;
  std::map<StreamId, std::unique_ptr<Channel>> channels_;
};

}  // namespace stretto::detail
